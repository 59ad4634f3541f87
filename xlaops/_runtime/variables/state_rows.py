"""The `xlaops.state` scatters of whole rows."""

from xlaops._core.arrays import ArrayLike
from xlaops._core.ops import op
from xlaops._runtime.variables.variable import Variable, scatter_into


@op
def scatter_update(
    ref: Variable,
    indices: ArrayLike,
    updates: ArrayLike,
    use_locking: bool = True,
    name: str | None = None,
    *,
    bad_indices_policy: str = "",
) -> Variable:
    """Overwrites rows of a Variable; the last duplicate wins.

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
        >>> xlaops.state.scatter_update(xlaops.Variable([8, 8, 8]), [0, 2], [2, 6]).numpy().tolist()
        [2, 8, 6]
    """
    return scatter_into(ref, "update", indices, updates, bad_indices_policy, nd=False)


@op
def scatter_add(
    ref: Variable,
    indices: ArrayLike,
    updates: ArrayLike,
    use_locking: bool = False,
    name: str | None = None,
    *,
    bad_indices_policy: str = "",
) -> Variable:
    """Adds to rows of a Variable.

    The rest is as in `scatter_update`.

    Examples:
        >>> import xlaops
        >>> xlaops.state.scatter_add(xlaops.Variable([8, 8, 8]), [0, 2], [2, 6]).numpy().tolist()
        [10, 8, 14]
    """
    return scatter_into(ref, "add", indices, updates, bad_indices_policy, nd=False)


@op
def scatter_sub(
    ref: Variable,
    indices: ArrayLike,
    updates: ArrayLike,
    use_locking: bool = False,
    name: str | None = None,
    *,
    bad_indices_policy: str = "",
) -> Variable:
    """Subtracts from rows of a Variable.

    The rest is as in `scatter_update`.

    Examples:
        >>> import xlaops
        >>> xlaops.state.scatter_sub(xlaops.Variable([8, 8, 8]), [0, 2], [2, 6]).numpy().tolist()
        [6, 8, 2]
    """
    return scatter_into(ref, "sub", indices, updates, bad_indices_policy, nd=False)


@op
def scatter_mul(
    ref: Variable,
    indices: ArrayLike,
    updates: ArrayLike,
    use_locking: bool = False,
    name: str | None = None,
    *,
    bad_indices_policy: str = "",
) -> Variable:
    """Multiplies rows of a Variable.

    The rest is as in `scatter_update`.

    Examples:
        >>> import xlaops
        >>> xlaops.state.scatter_mul(xlaops.Variable([8, 8, 8]), [0, 2], [2, 6]).numpy().tolist()
        [16, 8, 48]
    """
    return scatter_into(ref, "mul", indices, updates, bad_indices_policy, nd=False)


@op
def scatter_div(
    ref: Variable,
    indices: ArrayLike,
    updates: ArrayLike,
    use_locking: bool = False,
    name: str | None = None,
    *,
    bad_indices_policy: str = "",
) -> Variable:
    """Divides rows of a Variable; integers truncate toward zero.

    The rest is as in `scatter_update`.

    Examples:
        >>> import xlaops
        >>> xlaops.state.scatter_div(xlaops.Variable([8, 8, 8]), [0, 2], [2, 6]).numpy().tolist()
        [4, 8, 1]
    """
    return scatter_into(ref, "div", indices, updates, bad_indices_policy, nd=False)


@op
def scatter_min(
    ref: Variable,
    indices: ArrayLike,
    updates: ArrayLike,
    use_locking: bool = False,
    name: str | None = None,
    *,
    bad_indices_policy: str = "",
) -> Variable:
    """Lowers rows of a Variable to the updates.

    The rest is as in `scatter_update`.

    Examples:
        >>> import xlaops
        >>> xlaops.state.scatter_min(xlaops.Variable([8, 8, 8]), [0, 2], [2, 6]).numpy().tolist()
        [2, 8, 6]
    """
    return scatter_into(ref, "min", indices, updates, bad_indices_policy, nd=False)


@op
def scatter_max(
    ref: Variable,
    indices: ArrayLike,
    updates: ArrayLike,
    use_locking: bool = False,
    name: str | None = None,
    *,
    bad_indices_policy: str = "",
) -> Variable:
    """Raises rows of a Variable to the updates.

    The rest is as in `scatter_update`.

    Examples:
        >>> import xlaops
        >>> xlaops.state.scatter_max(xlaops.Variable([8, 8, 8]), [0, 2], [2, 9]).numpy().tolist()
        [8, 8, 9]
    """
    return scatter_into(ref, "max", indices, updates, bad_indices_policy, nd=False)
