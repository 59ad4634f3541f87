"""A gather whose gradient is a sum that must be in order, because determinism is on."""

import functools
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from xlaops._accelerate.match import Bound, JaxOp, Match
from xlaops._accelerate.pattern import Pattern
from xlaops._choice.method import Rule
from xlaops._core.arrays import kind_of
from xlaops._core.derivatives import linear_map
from xlaops._core.settings import is_op_determinism_enabled
from xlaops._indexing.of_jax import Indexing, unreadable
from xlaops._jaxpr.dataflow import Dataflow


def _with_ordered_gradient(original: JaxOp, indexing: Indexing, operand: Any, indices: Any) -> jax.Array:
    def read(operand: jax.Array) -> jax.Array:
        return original(operand, indices, fill_value=0)

    values = linear_map(read, read, functools.partial(indexing.summed, indices), operand)
    fill = dict(original.params)["fill_value"]
    if indexing.mode != "drop" or fill == 0:
        return values
    inside = original(lax.full_like(operand, True, bool), indices, fill_value=False)
    return lax.select(inside, values, lax.full_like(values, fill))


def _find(flow: Dataflow, eqn: JaxprEqn) -> Match | str | None:
    is_summed = kind_of(eqn.invars[0].aval.dtype) in ("float", "complex") and not eqn.params["unique_indices"]
    if not (is_summed and is_op_determinism_enabled()):
        return None
    if reason := unreadable(eqn):
        return reason
    indexing, original = Indexing.of(eqn), JaxOp.of(eqn)
    ours = Bound(_with_ordered_gradient, (original, indexing))
    return Match(indexing.site(eqn), original, ours, "its gradient is in order", racy=True)


_NO_GAIN = [Rule("XLA's own is as fast, and its gradient is in order", lambda *_: True)]
PATTERN = Pattern("gather", "JAX's gather of floats, with determinism on", _find, cpu=_NO_GAIN)
