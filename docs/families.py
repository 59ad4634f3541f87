"""Shows the ops of a family in the API reference. They get their signatures and docs at import."""

import inspect
from typing import Any

import griffe


def _parameter(own: inspect.Parameter) -> griffe.Parameter:
    default = None if own.default is own.empty else repr(own.default)
    return griffe.Parameter(own.name, kind=griffe.ParameterKind[own.kind.name.lower()], default=default)


class Families(griffe.Extension):
    """Replaces each assignment of such an op by the function that it makes."""

    def on_attribute_instance(self, *, attr: griffe.Attribute, agent: Any, **_: Any) -> None:
        if attr.name.startswith("_") or not isinstance(attr.value, griffe.ExprCall):
            return
        if not str(attr.value.function).startswith("_") or agent.current.is_function:
            return
        if inspect.isfunction(op := griffe.dynamic_import(attr.path)) and op.__name__ == attr.name:
            parameters = griffe.Parameters(*map(_parameter, inspect.signature(op).parameters.values()))
            docs = griffe.Docstring(
                op.__doc__, parser=agent.docstring_parser, parser_options=agent.docstring_options
            )
            function = griffe.Function(attr.name, parameters=parameters, docstring=docs, lineno=attr.lineno)
            attr.parent.set_member(attr.name, function)
