"""Calling a function as one compiled unit."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from xlaops._core.arguments import as_dtype
from xlaops._core.arrays import ArrayLike, DTypeLike, kind_of, strings_under_jit
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.ops import op
from xlaops._jaxpr.walking import written_refs
from xlaops._runtime.functions.compiled import call_in_scope, explained_refusals
from xlaops._runtime.functions.library_function import LibraryFunction, as_argument, as_list


def _arguments(args: Any, f: Any) -> list[Any]:
    if not callable(f):
        raise InvalidArgumentError(f"f must be callable, but got {f!r}. Look a name up with library[name].")
    if not isinstance(args, list | tuple):
        raise InvalidArgumentError(
            f"args must be a list or tuple of arguments, but got a {type(args).__name__}. Write [x] for one."
        )
    if isinstance(f, LibraryFunction):
        arrays = f.convert(args)
    else:
        arrays = [as_argument(x, f"args[{i}]") for i, x in enumerate(args)]
    if any(kind_of(x.dtype) == "string" for x in arrays):
        raise strings_under_jit()
    return arrays


def _check_results(f: Any, results: Sequence[Any], Tout: Any) -> None:
    found = [getattr(result, "dtype", type(result).__name__) for result in results]
    expected = [as_dtype(dtype, "Tout") for dtype in as_list(Tout)]
    if list(map(str, found)) != list(map(str, expected)):
        raise InvalidArgumentError(
            f"Tout is [{', '.join(map(str, expected))}], but {f!r} returns [{', '.join(map(str, found))}] "
            "for these arguments. Correct Tout, or leave it out."
        )


def _call(args: Any, f: Callable[..., Any], Tout: Any, *, stateful: bool) -> list[jax.Array]:
    call = call_in_scope(f, _arguments(args, f), {})
    with explained_refusals():
        if Tout is not None or not stateful:  # Checked before the call, so that a refusal changes nothing.
            jaxpr, shapes = call.trace()
            if Tout is not None:
                _check_results(f, as_list(shapes), Tout)
            if not stateful and written_refs(jaxpr):
                raise InvalidArgumentError(
                    f"{f!r} writes to a Variable, but this call must be free of side effects. Use "
                    "stateful_partitioned_call."
                )
        return as_list(call.run())


@op
def partitioned_call(
    args: Sequence[ArrayLike], f: Callable[..., Any], Tout: DTypeLike | Sequence[DTypeLike] | None = None
) -> list[jax.Array]:
    """Calls a function that has no side effects, as one compiled unit. Calls nest, and are differentiable.

    Args:
        args: A list of arguments.
        f: A function of a `FunctionLibrary`, or any callable. It may read Variables, but not write them.
        Tout: The dtypes that the results must have.

    Returns:
        A list of results, even if there is only one.

    Raises:
        InvalidArgumentError: If `f` writes a Variable, or its results do not fit `Tout`.

    Examples:
        >>> import xlaops
        >>> total, gap = xlaops.partitioned_call([5, 3], lambda x, y: (x + y, x - y), ["int32", "int32"])
        >>> total.tolist(), gap.tolist()
        (8, 2)
    """
    return _call(args, f, Tout, stateful=False)


@op
def stateful_partitioned_call(
    args: Sequence[ArrayLike], f: Callable[..., Any], Tout: DTypeLike | Sequence[DTypeLike] | None = None
) -> list[jax.Array]:
    """Like `partitioned_call`, but `f` may write Variables.

    Each write happens once for each call and in program order, under `jit` and `grad` too, and whether or
    not the results are used.

    Args:
        args: The arguments of `f`.
        f: The function.
        Tout: As in `partitioned_call`.

    Returns:
        The results of `f`, as `partitioned_call` gives them.

    Raises:
        InvalidArgumentError: If the results of `f` do not fit `Tout`.

    Examples:
        >>> import xlaops
        >>> total = xlaops.Variable(10)
        >>> xlaops.stateful_partitioned_call([5], total.assign_add)[0].tolist()
        15
    """
    return _call(args, f, Tout, stateful=True)
