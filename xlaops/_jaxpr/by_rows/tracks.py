"""The list of what is safe: for each primitive, the dimensions along which it keeps rows apart.

A primitive or a dimension that is not listed here counts as mixing rows.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

Dims = tuple[int | None, ...]


class Track(NamedTuple):
    """A dimension of each operand and result, such that a result's row is made from the operands' same row.

    An operand with None is the same for every row. A result with None is a *total*: it combines all the rows,
    and a row that holds `NEUTRAL[primitive]` adds nothing to it.
    """

    operands: Dims
    results: Dims


SUMS = ("reduce_sum", "dot_general", "conv_general_dilated", "scatter-add")
NEUTRAL = dict.fromkeys(SUMS, 0) | {"reduce_and": 1, "reduce_or": 0, "reduce_max": 0}  # Of magnitudes only.

_ELEMENTWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi digamma div eq eq_to
    erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag
    integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul mulhi name ne
    neg nextafter not one_minus_square or polygamma population_count pow pvary real reduce_precision
    regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical
    sign sin sinh sinpi sqrt square stage stop_gradient sub tan tanh tanpi xor zeta
"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())


def _shape(atom: Any) -> tuple[int, ...]:
    return atom.aval.shape


def _others(rank: int, dims: Any) -> list[int]:
    return [dim for dim in range(rank) if dim not in (dims if isinstance(dims, Sequence) else [dims])]


def _elementwise(eqn: JaxprEqn) -> Iterator[Track]:
    for dim, size in enumerate(_shape(eqn.outvars[0])):
        yield Track(tuple(dim if _shape(x)[dim : dim + 1] == (size,) else None for x in eqn.invars), (dim,))


def _in_place(changed: Callable[[JaxprEqn], Any]) -> Callable[[JaxprEqn], Iterator[Track]]:
    """For a primitive that keeps the order of its dimensions, and works along those that `changed` gives."""

    def tracks(eqn: JaxprEqn) -> Iterator[Track]:
        for dim in _others(len(_shape(eqn.outvars[0])), changed(eqn)):
            yield Track(tuple(dim if _shape(x) else None for x in eqn.invars), (dim,) * len(eqn.outvars))

    return tracks


def _along(parameter: str) -> Callable[[JaxprEqn], Iterator[Track]]:
    return _in_place(lambda eqn: eqn.params[parameter])


def _resized(eqn: JaxprEqn) -> list[int]:
    """For slices, which take the whole of a dimension if they keep its size."""
    shapes = [_shape(x) for x in (*eqn.invars, *eqn.outvars) if _shape(x)]
    return [dim for dim, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]


def _padded(eqn: JaxprEqn) -> list[int]:
    return [dim for dim, config in enumerate(eqn.params["padding_config"]) if any(config)]


def _windowed(eqn: JaxprEqn) -> list[int]:
    params = eqn.params
    steps = [params[key] for key in ("window_dimensions", "window_strides", "base_dilation") if key in params]
    return [dim for dim, ends in enumerate(params["padding"]) if any(ends) or any(x[dim] != 1 for x in steps)]


def _bitcast(eqn: JaxprEqn) -> Iterator[Track]:
    for dim in range(min(len(_shape(x)) for x in (*eqn.invars, *eqn.outvars))):
        yield Track((dim,), (dim,))


def _dropping(parameter: str) -> Callable[[JaxprEqn], Iterator[Track]]:
    def tracks(eqn: JaxprEqn) -> Iterator[Track]:
        for new, old in enumerate(_others(len(_shape(eqn.invars[0])), eqn.params[parameter])):
            yield Track((old,), (new,) * len(eqn.outvars))
        if eqn.primitive.name in NEUTRAL:
            yield from (Track((int(dim),), (None,)) for dim in eqn.params[parameter])

    return tracks


def _stack(eqn: JaxprEqn) -> Iterator[Track]:
    for old, new in enumerate(_others(len(_shape(eqn.outvars[0])), eqn.params["axis"])):
        yield Track((old,) * len(eqn.invars), (new,))


def _transpose(eqn: JaxprEqn) -> Iterator[Track]:
    for new, old in enumerate(eqn.params["permutation"]):
        yield Track((int(old),), (new,))


def _broadcast(eqn: JaxprEqn) -> Iterator[Track]:
    old = {int(new): dim for dim, new in enumerate(eqn.params["broadcast_dimensions"])}
    for new, size in enumerate(_shape(eqn.outvars[0])):
        yield Track((old[new] if new in old and _shape(eqn.invars[0])[old[new]] == size else None,), (new,))


def _iota(eqn: JaxprEqn) -> Iterator[Track]:
    for dim in _others(len(_shape(eqn.outvars[0])), eqn.params["dimension"]):
        yield Track((), (dim,))


def _reshape(eqn: JaxprEqn) -> Iterator[Track]:
    """A dimension may take in later ones, and then holds a run of elements for each row."""
    before, after = _shape(eqn.invars[0]), _shape(eqn.outvars[0])
    order = eqn.params["dimensions"] or range(len(before))
    for place, old in enumerate(order):
        for new in range(len(after)):
            if math.prod(before[dim] for dim in order[:place]) == math.prod(after[:new]):
                yield Track((int(old),), (new,))


def _dot(eqn: JaxprEqn) -> Iterator[Track]:
    summed, batched = ([list(map(int, x)) for x in pair] for pair in eqn.params["dimension_numbers"])
    left, right = (_others(len(_shape(x)), summed[i] + batched[i]) for i, x in enumerate(eqn.invars))
    kept: list[Dims] = [*zip(*batched, strict=True), *((d, None) for d in left), *((None, d) for d in right)]
    yield from (Track(dims, (new,)) for new, dims in enumerate(kept))
    yield from (Track(dims, (None,)) for dims in zip(*summed, strict=True))


def _convolution(eqn: JaxprEqn) -> Iterator[Track]:
    left, right, result = eqn.params["dimension_numbers"]
    if eqn.params["batch_group_count"] == 1:
        yield Track((left[0], None), (result[0],))
    if eqn.params["feature_group_count"] == 1:
        yield Track((left[1], right[1]), (None,))


def _indexed(eqn: JaxprEqn, values: Any) -> Iterator[tuple[int | None, int | None, int]]:
    """Yields dimensions of the operand, the indices and the values that run together."""
    offsets, collapsed, indexed, batched, batched_indices = eqn.params["dimension_numbers"]
    shape, partner = _shape(eqn.invars[0]), dict(zip(batched_indices, batched, strict=True))
    for place, dim in enumerate(_others(len(_shape(values)), offsets)):
        yield partner.get(place), place, dim
    for own, dim in zip(_others(len(shape), (*collapsed, *batched)), offsets, strict=True):
        if own not in indexed and shape[own] == _shape(values)[dim]:
            yield own, None, dim


def _gather(eqn: JaxprEqn) -> Iterator[Track]:
    for own, place, dim in _indexed(eqn, eqn.outvars[0]):
        yield Track((own, place), (dim,))


def _scatter(eqn: JaxprEqn) -> Iterator[Track]:
    for own, place, dim in _indexed(eqn, eqn.invars[2]):
        if own is not None or eqn.primitive.name in NEUTRAL:
            yield Track((own, place, dim), (own,))


_RULES: dict[str, Callable[[JaxprEqn], Iterator[Track]]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "split"), _along("axis")),
    **dict.fromkeys(("sort", "concatenate"), _along("dimension")),
    **dict.fromkeys(("slice", "dynamic_slice", "dynamic_update_slice", "tile"), _in_place(_resized)),
    **{f"reduce_window_{how}": _in_place(_windowed) for how in ("sum", "min", "max")},
    **dict.fromkeys(("select_and_scatter_add", "select_and_gather_add"), _in_place(_windowed)),
    **{f"reduce_{how}": _dropping("axes") for how in ("sum", "prod", "min", "max", "and", "or", "xor")},
    **dict.fromkeys(("argmin", "argmax"), _dropping("axes")),
    **{f"scatter{how}": _scatter for how in ("", "-add", "-sub", "-mul", "-min", "-max")},
    "rev": _along("dimensions"),
    "top_k": _along("axis"),
    "pad": _in_place(_padded),
    "bitcast_convert_type": _bitcast,
    "squeeze": _dropping("dimensions"),
    "unstack": _dropping("axis"),
    "stack": _stack,
    "transpose": _transpose,
    "broadcast_in_dim": _broadcast,
    "iota": _iota,
    "reshape": _reshape,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "gather": _gather,
}


def is_listed(eqn: JaxprEqn) -> bool:
    """Tells whether anything is known of an equation's dimensions."""
    return eqn.primitive.name in _RULES and not eqn.effects


def tracks_of(eqn: JaxprEqn, count: int) -> Iterator[Track]:
    """Yields the tracks that can hold `count` rows."""
    for track in _RULES[eqn.primitive.name](eqn) if is_listed(eqn) else ():
        dims = zip((*eqn.invars, *eqn.outvars), (*track.operands, *track.results), strict=True)
        if all(_shape(atom)[dim] % count == 0 for atom, dim in dims if dim is not None):
            yield track


def for_fewer_rows(eqn: JaxprEqn, track: Track, count: int, fewer: int) -> JaxprEqn:
    """Returns the equation for `fewer` rows than `count` in a track, which are all on every device."""
    params, own, result = dict(eqn.params), next(iter(track.operands), None), track.results[0]
    if eqn.primitive.name == "gather" and track.operands[1] is not None:
        own = None  # Each index has its own row of the operand, and reads a slice of one.
    for key, dim in {"shape": result, "new_sizes": result, "limit_indices": own, "slice_sizes": own}.items():
        if key in params and dim is not None:
            params[key] = tuple(n // count * fewer if i == dim else n for i, n in enumerate(params[key]))
    for key in ("sharding", "out_sharding"):
        if (sharding := params.get(key)) is not None and result is not None:
            spec = [None if i == result else axes for i, axes in enumerate(sharding.spec)]
            params[key] = sharding.update(spec=spec)
    return eqn.replace(params=params)


def for_padding(eqn: JaxprEqn, track: Track) -> JaxprEqn:
    """Returns the equation without its promises about indices that come from the rows."""
    if "unique_indices" not in eqn.params or track.operands[1] is None:
        return eqn
    return eqn.replace(params=eqn.params | {"unique_indices": False, "indices_are_sorted": False})
