"""The `xlaops.state` scatters, of whole rows and at index tuples."""

from xlaops._core.arrays import ArrayLike
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.ops import op_family
from xlaops._runtime.variables import access
from xlaops._runtime.variables.variable import Variable


def _scatter(
    mode: str, ref: Variable, indices: ArrayLike, updates: ArrayLike, policy: str, *, nd: bool
) -> Variable:
    if not isinstance(ref, Variable):
        raise InvalidArgumentError(
            f"ref must be an xlaops.Variable, but got {type(ref).__name__}. Arrays cannot be changed in "
            f"place; xlaops.tensor_scatter_nd_{mode} returns a new one."
        )
    access.scatter(ref._cell, mode, indices, updates, policy, nd)
    return ref


@op_family("scatter_{}")
def _rows(
    how: str,
    ref: Variable,
    indices: ArrayLike,
    updates: ArrayLike,
    use_locking: bool = False,
    name: str | None = None,
    *,
    bad_indices_policy: str = "",
) -> Variable:
    """{0} rows of a Variable.

    The last duplicate of an update wins, and a division of integers truncates toward zero.

    Args:
        ref: The Variable, which is changed in place and returned.
        indices: Row numbers, of any shape.
        updates: One row for each index, or one number for all.
        use_locking: Has no effect: writes always lock.
        name: A named scope for profiles.
        bad_indices_policy: As in `xlaops.scatter_nd`. A refused update changes nothing.

    Returns:
        `ref`, with its shape unchanged.

    Raises:
        InvalidArgumentError: If shapes or dtypes do not fit, or a known index is out of range.

    Examples:
        >>> import xlaops
        >>> v = xlaops.Variable([8, 8, 8])
        >>> xlaops.state.{name}(v, [0, 2], [2, 12]).numpy().tolist()
        {1}
    """
    return _scatter(how, ref, indices, updates, bad_indices_policy, nd=False)


scatter_update = _rows("update", "Overwrites", [2, 8, 12], use_locking=True)
scatter_add = _rows("add", "Adds to", [10, 8, 20])
scatter_sub = _rows("sub", "Subtracts from", [6, 8, -4])
scatter_mul = _rows("mul", "Multiplies", [16, 8, 96])
scatter_div = _rows("div", "Divides", [4, 8, 0])
scatter_min = _rows("min", "Takes minima in", [2, 8, 8])
scatter_max = _rows("max", "Takes maxima in", [8, 8, 12])


@op_family("scatter_nd_{}")
def _slots(
    how: str,
    ref: Variable,
    indices: ArrayLike,
    updates: ArrayLike,
    use_locking: bool = False,
    name: str | None = None,
    *,
    bad_indices_policy: str = "",
) -> Variable:
    """{0} slots of a Variable.

    The last duplicate of an update wins, and a division of integers truncates toward zero.

    Args:
        ref: The Variable, which is changed in place and returned.
        indices: Integers of shape `[..., K]` that name slots in the first K dimensions.
        updates: One slot of values for each index tuple.
        use_locking: Has no effect: writes always lock.
        name: A named scope for profiles.
        bad_indices_policy: As in `xlaops.scatter_nd`. A refused update changes nothing.

    Returns:
        `ref`, with its shape unchanged.

    Raises:
        InvalidArgumentError: If shapes or dtypes do not fit, or a known index is out of range.

    Examples:
        >>> import xlaops
        >>> v = xlaops.Variable([8, 8, 8])
        >>> xlaops.state.{name}(v, [[0], [2]], [2, 12]).numpy().tolist()
        {1}
    """
    return _scatter(how, ref, indices, updates, bad_indices_policy, nd=True)


scatter_nd_update = _slots("update", "Overwrites", [2, 8, 12], use_locking=True)
scatter_nd_add = _slots("add", "Adds to", [10, 8, 20])
scatter_nd_sub = _slots("sub", "Subtracts from", [6, 8, -4])
scatter_nd_mul = _slots("mul", "Multiplies", [16, 8, 96])
scatter_nd_div = _slots("div", "Divides", [4, 8, 0])
scatter_nd_min = _slots("min", "Takes minima in", [2, 8, 8])
scatter_nd_max = _slots("max", "Takes maxima in", [8, 8, 12])
