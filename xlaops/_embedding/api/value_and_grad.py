"""`sparse.value_and_grad`: gradients that hold only the rows that a function reads."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from xlaops._choice.choice import noted
from xlaops._core.arguments import as_flag, require_callable
from xlaops._core.arrays import is_our_variable, is_variable, kind_of
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import show
from xlaops._core.meshes import varying_over, whole_beside
from xlaops._core.ops import OP_SCOPE, op
from xlaops._embedding.row_reads import Parameter, Reader
from xlaops._indexing.add.lookup import MARKING_READS
from xlaops._jaxpr.tracing import traced


def _as_parameter(name: str, leaf: Any) -> jax.Array:
    dtype = getattr(leaf, "dtype", type(leaf) if isinstance(leaf, float | complex) else None)
    if is_variable(leaf) or dtype is None or not jax.dtypes.issubdtype(dtype, jnp.inexact):
        found = type(leaf).__name__ if is_variable(leaf) or dtype is None else f"an array of {dtype}"
        cure = (
            "Use state.value_and_grad for Variables."
            if is_variable(leaf)
            else "Set it aside first, as with eqx.partition(model, eqx.is_inexact_array) or nnx.split."
        )
        raise InvalidArgumentError(
            f"sparse.value_and_grad: params{name} must be an array of floats, but is {found}. {cure}"
        )
    return jnp.asarray(leaf)


def _check_result(result: Any, has_aux: bool) -> Any:
    """Returns the value, which is then the first leaf, and the rest."""
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise InvalidArgumentError(
            "sparse.value_and_grad: with has_aux, fn must return (value, aux), but gave "
            f"{type(result).__name__}."
        )
    value, aux = result if has_aux else (result, None)
    found = jax.typeof(value) if hasattr(value, "dtype") or isinstance(value, float) else None
    if found is None or found.shape or kind_of(found.dtype) != "float":
        raise InvalidArgumentError(
            "sparse.value_and_grad: fn must return one float, but gave "
            f"{type(value).__name__ if found is None else found.str_short()}. Take its sum or mean, or pass "
            "has_aux=True to return more."
        )
    return jnp.asarray(value), aux


def _survey(program: Any, leaves: Sequence[jax.Array], wanted: Sequence[bool]) -> Reader:
    """Finds how each leaf is read, and runs nothing."""
    reader = Reader()

    def run() -> None:
        results = reader.run(
            program, [Parameter(i, x) if x.ndim else x for i, x in enumerate(leaves)], wanted
        )
        for result in itertools.compress(results, wanted):
            reader.array(result, "the result")
        reader.ids.clear()  # They are tracers, which must end here.

    jax.eval_shape(run)
    return reader


def _zero(aval: Any) -> jax.Array:
    """In `shard_map`, the gradient of a zero that the devices shared would be the sum of theirs."""
    return varying_over(aval.manual_axis_type.varying, jnp.zeros(aval.shape, aval.dtype))


def _differentiated(
    program: Any, leaves: Sequence[jax.Array], rebuild: Any, wanted: Sequence[bool], survey: Reader
) -> Any:
    reads = [read for read in survey.reads if read.leaf not in survey.gradients.whole]
    tables = {read.leaf for read in reads}

    def run(dense: dict[int, jax.Array], zeros: list[jax.Array]) -> Any:
        reader = Reader(zeros)
        operands = [dense[i] if i in dense else Parameter(i, x) for i, x in enumerate(leaves)]
        results = [reader.array(x, None) for x in reader.run(program, operands, wanted)]
        return rebuild(results)[0], (results, reader.ids)

    dense = {i: x for i, x in enumerate(leaves) if i not in tables}
    zeros = [whole_beside(leaves[read.leaf], _zero(read.zero)) for read in reads]
    (gradients, rows), (results, ids) = jax.grad(run, (0, 1), has_aux=True)(dense, zeros)
    for read, *found in zip(reads, ids, rows, strict=True):
        survey.gradients.add(read.leaf, *found)
    return rebuild(results), gradients | {i: survey.gradients.joined(i, leaves[i]) for i in tables}


def _explained(name: str, leaf: jax.Array, gradient: Any, user: str | None) -> Any:
    site = f"params{name} {leaf.dtype}{show(leaf.shape)}"
    with jax.named_scope(OP_SCOPE + "value_and_grad"):
        if user:
            return noted("table_gradient", site, "dense", f"it is also used whole, by {user}", gradient)
        return gradient._with_values(
            noted("table_gradient", site, "rows", "only rows are read", gradient.values)
        )


@op
def value_and_grad(fn: Callable[..., Any], has_aux: bool = False) -> Callable[..., Any]:
    """Returns `jax.value_and_grad(fn)`, in which a leaf that is read only by rows gets an `IndexedSlices`.

    `table[ids]`, `jnp.take`, the embeddings of other libraries and our gathers and bags all read rows,
    through `jit`, `vmap`, `checkpoint` and casts. Any other leaf gets its dense gradient, and
    `methods.explain` says why.

    Args:
        fn: `fn(params, *args, **kwargs)` gives one float. `params` is a pytree of float arrays, and `jax.jit`
            must be able to trace what depends on them.
        has_aux: Whether `fn` gives `(value, aux)` instead.

    Returns:
        A function of the same arguments that gives `(value, gradients)`, or `((value, aux), gradients)`.

    Raises:
        InvalidArgumentError: When that is called, if a leaf or the value is not made of floats.

    Examples:
        >>> import jax.numpy as jnp, xlaops
        >>> def loss(table, ids):
        ...     return (table[ids] ** 2).sum()
        >>> _, rows = xlaops.sparse.value_and_grad(loss)(jnp.arange(1000.0), jnp.array([3, -1]))
        >>> rows.indices.tolist(), rows.values.tolist()
        ([3, 999], [6.0, 1998.0])
    """
    require_callable(fn, "fn")
    has_aux = as_flag(has_aux, "has_aux")

    @functools.wraps(fn, updated=())
    def differentiated(params: Any, /, *args: Any, **kwargs: Any) -> Any:
        named, structure = jax.tree.flatten_with_path(params, is_leaf=is_our_variable)
        names = [jax.tree_util.keystr(path) for path, _ in named]
        leaves = [_as_parameter(name, leaf) for name, (_, leaf) in zip(names, named, strict=True)]

        def call(*leaves: jax.Array) -> Any:
            return _check_result(fn(jax.tree.unflatten(structure, leaves), *args, **kwargs), has_aux)

        with MARKING_READS(True):
            program, rebuild = traced(call, *leaves)
        # The value comes first. A table that only `aux` reads whole needs no dense gradient.
        wanted = [i == 0 for i in range(len(program.out_avals))]
        survey = _survey(program, leaves, wanted)
        (value, aux), found = _differentiated(program, leaves, rebuild, wanted, survey)
        for i in {read.leaf for read in survey.reads}:
            found[i] = _explained(names[i], leaves[i], found[i], survey.gradients.whole.get(i))
        gradients = jax.tree.unflatten(structure, [found[i] for i in range(len(leaves))])
        return (value, aux) if has_aux else value, gradients

    return differentiated
