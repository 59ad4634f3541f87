"""Overriding the rules for a block. The setting is part of `jax.jit`'s cache key."""

import difflib
import warnings
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax

from xlaops._choice.profile import Profile
from xlaops._choice.thresholds import PLATFORMS
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.ops import op
from xlaops._core.placement import present_device

CHOICES: dict[str, Any] = {}  # Each `Choice` adds itself.


class Forcing(NamedTuple):
    """What overrides the rules, strongest first.

    Attributes:
        named: Pairs of a choice and a method that must run.
        preferred: Such pairs for methods that run wherever they are correct.
        profile: Methods for particular calls.
        rules: "plain", or the platform whose rules all platforms follow.
        off: Pairs for methods that the rules must pass over.
    """

    named: frozenset[tuple[str, str]] = frozenset()
    preferred: frozenset[tuple[str, str]] = frozenset()
    profile: Profile | None = None
    rules: str | None = None
    off: frozenset[tuple[str, str]] = frozenset()


FORCING = jax.make_user_context(Forcing())


def family_of(choice: str) -> str:
    """Returns "accelerate" for "accelerate.pool". A family's name stands for all of its choices."""
    return choice.partition(".")[0]


def available() -> dict[str, tuple[str, ...]]:
    """Lists the steps and their methods. Names other than "plain" may come and go between releases.

    Returns:
        For the name of each choice, the names of its methods in the order that the rules try them. The last
        is always "plain".

    Examples:
        >>> import xlaops
        >>> xlaops.methods.available()["update"]
        ('sequential', 'loop', 'sorted', 'plain')
    """
    return {key: tuple(CHOICES[name].methods) for name in sorted(CHOICES) for key in (family_of(name), name)}


def _require_known(name: Any, kind: str, known: Collection[str]) -> None:
    if not isinstance(name, str) or name not in known:
        close = difflib.get_close_matches(str(name), known) or known
        raise InvalidArgumentError(
            f"{name!r} is not {kind}. Try one of {', '.join(map(repr, close))}; "
            "xlaops.methods.available() lists them all."
        )


def _merged(pairs: frozenset[tuple[str, str]], methods: Mapping[str, str]) -> frozenset[tuple[str, str]]:
    known = available()
    for choice, method in methods.items():
        _require_known(choice, "a choice", known)
        _require_known(method, f"a method of {choice!r}", known[choice])
    named = {name: methods[key] for name in CHOICES for key in (family_of(name), name) if key in methods}
    return frozenset((dict(pairs) | named).items())


def _warn_if_foreign(profile: Profile) -> None:
    here, known = (present_device().device_kind, jax.__version__), available()
    unknown = {
        f"{key[0]}={name}" for key, name in profile.methods.items() if name not in known.get(key[0], ())
    }
    if (profile.device_kind, profile.jax_version) != here:
        why = "was made on {} with JAX {}, but this is {} with JAX {}".format(
            profile.device_kind, profile.jax_version, *here
        )
    elif unknown:
        why = f"names methods that this xlaops lacks ({', '.join(sorted(unknown))})"
    else:
        return
    warnings.warn(f"This profile {why}. Results stay right, but may be slow: tune again.", stacklevel=6)


def prefer(methods: Mapping[str, str]) -> AbstractContextManager[Any]:
    """As `force`, but a call for which a method would be wrong follows the rules."""
    return FORCING(FORCING.value._replace(preferred=_merged(FORCING.value.preferred, methods)))


def without(choice: str, method: str) -> AbstractContextManager[Any]:
    """Returns a scope in which the rules pass over a method, to measure what it gains."""
    return FORCING(FORCING.value._replace(off=_merged(FORCING.value.off, {choice: method})))


@op
def force(what: Mapping[str, str] | Profile | str) -> AbstractContextManager[None]:
    """Returns a scope in which this thread's ops use other methods. Functions jitted earlier follow it.

    Args:
        what: A mapping from choices to methods, which adds to an enclosing scope. Or, in place of that scope,
            a `Profile`, "plain" for every choice's plain method, or "cpu", "gpu" or "tpu" for the rules of
            that platform, less any method that would be wrong on the device that runs.

    Returns:
        A context manager.

    Raises:
        InvalidArgumentError: A name is unknown. An op in the scope raises it too, if the mapping names a
            method that would be wrong for that call.

    Examples:
        >>> import xlaops
        >>> with xlaops.methods.force({"update": "sorted"}):
        ...     xlaops.tensor_scatter_nd_update([0, 0], [[1], [1]], [5, 6]).tolist()
        [0, 6]
    """
    if isinstance(what, Profile):
        _warn_if_foreign(what)
        return FORCING(Forcing(profile=what))
    if isinstance(what, Mapping):
        return FORCING(FORCING.value._replace(named=_merged(FORCING.value.named, what)))
    if isinstance(what, str) and what in ("plain", *PLATFORMS):
        return FORCING(Forcing(rules=what))
    raise InvalidArgumentError(
        f"what must be 'plain', 'cpu', 'gpu', 'tpu', a mapping such as {{'update': 'sorted'}} or a Profile, "
        f"but got {what!r}. Read a saved profile with Profile.load(path)."
    )
