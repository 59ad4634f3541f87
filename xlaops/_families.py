"""Public functions that differ in one word, such as `segment_sum` and `segment_max`, from one definition."""

import inspect
import types
from typing import Any


def member(definition: Any, pattern: str, word: str, *phrases: Any, **defaults: Any) -> Any:
    """Returns `definition` with `word` for its first argument, under the name that it makes of `pattern`.

    The name fills `{name}` in the docstring, and the `phrases` fill its numbered gaps. `defaults` replace
    those of the definition.
    """
    name, parameters = pattern.format(word), inspect.signature(definition).parameters.values()
    optional = (p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.default is not p.empty)
    own = tuple(defaults.get(p.name, p.default) for p in optional)
    function = types.FunctionType(definition.__code__, definition.__globals__, name, own)
    function.__qualname__, function.__kwdefaults__ = name, definition.__kwdefaults__
    function.__annotations__ = dict(list(definition.__annotations__.items())[1:])
    function.__doc__ = (definition.__doc__ or "").format(*phrases, name=name)
    return types.MethodType(function, word)
