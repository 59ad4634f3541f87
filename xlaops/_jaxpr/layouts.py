"""Moving one dimension of an equation's arrays to the end, for the primitives that treat dimensions alike."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn, Var, primitives

from xlaops._jaxpr.by_rows.tracks import ELEMENTWISE, Dims
from xlaops._jaxpr.dataflow import Atom

# The primitives whose operands and results have the same dimensions, and the parameters that name those.
_WINDOWS = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
_IN_PLACE: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(ELEMENTWISE, ()),
    **{f"reduce_window_{how}": _WINDOWS for how in ("sum", "min", "max")},
    "select_and_scatter_add": _WINDOWS[:3],
    "slice": ("start_indices", "limit_indices", "strides"),
    "pad": ("padding_config",),
    "concatenate": ("dimension",),
    "split": ("axis",),
    "rev": ("dimensions",),
}
_DROPPING = {"squeeze": "dimensions", **{f"reduce_{how}": "axes" for how in ("sum", "min", "max")}}
# A parameter that a later JAX adds might name a dimension too.
_KNOWN = {key for keys in _IN_PLACE.values() for key in keys} | {
    *("axes", "permutation", "shape", "broadcast_dimensions", "new_sizes"),
    *("sizes", "select_prim", "sharding", "out_sharding"),
}


class Move(NamedTuple):
    """The dimension that goes last in each operand and result of an equation. With None, nothing moves."""

    operands: Dims
    results: Dims


def _order(atom: Atom, dim: int | None) -> list[int]:
    return sorted(range(atom.aval.ndim), key=lambda own: own == dim)


def in_place(eqn: JaxprEqn, dim: int) -> Move:
    """Moves the same dimension of every array that is not a scalar."""
    return Move(*(tuple(dim if x.aval.ndim else None for x in xs) for xs in (eqn.invars, eqn.outvars)))


def following(eqn: JaxprEqn, dim: int) -> Move | None:
    """Returns what follows from moving a dimension of an operand, if the equation allows that."""
    name, params = eqn.primitive.name, eqn.params
    if name not in ELEMENTWISE and not _KNOWN.issuperset(params):
        return None
    if name in _IN_PLACE:
        return in_place(eqn, dim)
    if name in _DROPPING:
        dropped = params[_DROPPING[name]]
        return Move((dim,), (None if dim in dropped else dim - sum(int(x) < dim for x in dropped),))
    if name == "transpose":
        return Move((dim,), (params["permutation"].index(dim),))
    if name == "broadcast_in_dim":
        return Move((dim,), (int(params["broadcast_dimensions"][dim]),))
    if name == "reshape" and params["dimensions"] is None:
        before, after = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
        for new, size in enumerate(after):
            if size == before[dim] and math.prod(after[:new]) == math.prod(before[:dim]):
                return Move((dim,), (new,))
    return None


def _params(eqn: JaxprEqn, move: Move) -> dict[str, Any]:
    name, params = eqn.primitive.name, eqn.params
    orders = list(map(_order, (*eqn.invars, *eqn.outvars), (*move.operands, *move.results)))
    old, new = max(orders[: len(eqn.invars)], key=len), orders[-1]

    def renamed(key: str) -> Any:
        if key in ("dimension", "axis"):
            return old.index(params[key])
        if key in ("dimensions", "axes"):
            return tuple(sorted(map(old.index, params[key])))
        return params[key] and tuple(params[key][dim] for dim in new)

    if name == "conv_general_dilated":
        specs = zip(orders, params["dimension_numbers"], strict=True)
        return {"dimension_numbers": lax.ConvDimensionNumbers(*(tuple(map(x.index, y)) for x, y in specs))}
    if name == "transpose":
        return {"permutation": tuple(old.index(params["permutation"][dim]) for dim in new)}
    if name == "broadcast_in_dim":
        dims = tuple(new.index(params["broadcast_dimensions"][dim]) for dim in old)
        return {"shape": renamed("shape"), "broadcast_dimensions": dims}
    keys = _IN_PLACE[name] if name in _IN_PLACE else [_DROPPING.get(name, "new_sizes")]
    return {key: renamed(key) for key in keys}


def _like(atom: Atom, order: Sequence[int]) -> Var:
    return Var(atom.aval.update(shape=tuple(atom.aval.shape[dim] for dim in order)))


def _transposition(x: Atom, order: Sequence[int], at: JaxprEqn) -> JaxprEqn:
    params = {"permutation": tuple(order)}
    return at.replace(primitive=primitives.transpose_p, params=params, invars=[x], outvars=[_like(x, order)])


def moved_last(x: Atom, dim: int, at: JaxprEqn) -> JaxprEqn:
    """Returns the equation that moves a value's dimension, written where `at` is."""
    return _transposition(x, _order(x, dim), at)


def moved_back(x: Atom, dim: int, at: JaxprEqn) -> JaxprEqn:
    """Undoes `moved_last`."""
    return _transposition(x, list(map(_order(x, dim).index, range(x.aval.ndim))), at)


def moved(eqn: JaxprEqn, move: Move, operands: Sequence[Atom]) -> JaxprEqn:
    """Returns an equation that takes moved operands and gives moved results. None may be sharded."""
    results = [_like(x, _order(x, dim)) for x, dim in zip(eqn.outvars, move.results, strict=True)]
    return eqn.replace(invars=list(operands), outvars=results, params=eqn.params | _params(eqn, move))
