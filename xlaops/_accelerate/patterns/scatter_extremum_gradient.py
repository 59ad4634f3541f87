"""The gradient that JAX has already written out for a scatter minimum or maximum.

JAX works out each update's share of a tie beside that update, from three gathers and two divisions. The share
is the same for a whole slot, so it can be worked out in the table, and gathered once.
"""

import dataclasses

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from xlaops._accelerate.match import Bound, JaxOp, Match
from xlaops._accelerate.pattern import SHARDED, SMALL, Pattern
from xlaops._choice.method import Rule
from xlaops._core.meshes import vary_together
from xlaops._indexing.of_jax import Indexing, unreadable
from xlaops._jaxpr.dataflow import Dataflow, Term


def _shared_out(read_grad: JaxOp, read: JaxOp, in_table: bool, *arrays: jax.Array) -> jax.Array:
    """Takes the result's gradient, the indices, which updates won, the operand, the result and the ties."""
    grad, indices, won, *tables = vary_together(*arrays)
    operand, best, ties = tables if in_table else (read(x, indices) for x in tables)
    ties = lax.select(operand == best, ties + 1, ties)
    if in_table:  # Nothing ties for a NaN.
        return read_grad(grad / lax.max(ties, lax.full_like(ties, 1)), indices) * won.astype(grad.dtype)
    return read_grad(grad, indices) * lax.select(won, 1 / ties, lax.full_like(ties, 0))


def _parts(share: Term) -> tuple[Term, Term, Term] | None:
    """Finds the gathers of the operand, the result and the ties in `1 / (ties + (operand == result))`."""
    match share:
        case Term(
            "select_n",
            (
                Term("eq", (Term("gather") as operand, Term("gather") as best)),
                Term("div", (Term(number=1), Term("gather", (Term("scatter-add"), _)) as ties)),
                Term("div", (Term(number=1), Term("add", (again, Term(number=1))))),
            ),
        ) if again == ties and best.operands[0].name in ("scatter-min", "scatter-max"):
            return operand, best, ties
    return None


def _find(flow: Dataflow, eqn: JaxprEqn) -> Match | None:
    """Reads a product, if it is the gradient of the updates."""
    match Term(flow, eqn.outvars[0]):
        case Term("mul", (Term("gather") as grad, Term("select_n", (won, Term(number=0), share)))) if (
            parts := _parts(share)
        ):
            gathers = [flow.producer(term.atom) for term in (grad, *parts)]
        case _:
            return None
    reads = [read for read in gathers if read and not unreadable(read)]
    layouts = {(dataclasses.replace(Indexing.of(x), mode=""), id(x.invars[1])) for x in reads}
    if len(reads) < len(gathers) or len(layouts) > 1 or reads[0].params["fill_value"] not in (0, None):
        return None
    original, ours = (Bound(_shared_out, (*map(JaxOp.of, reads[:2]), in_table)) for in_table in (False, True))
    return Match(
        Indexing.of(reads[0]).site(reads[0]),
        original,
        ours,
        "ties are shared out once for each slot",
        name="scatter_extremum_gradient",
        operands=[*reads[0].invars, won.atom, *(read.invars[0] for read in reads[1:])],
    )


_NO_GAIN = (SHARDED, SMALL, Rule("fewer updates than slots", lambda m, _: m.site.updates < m.site.slots))
PATTERN = Pattern(
    "scatter_extremum_gradient", "JAX's gradient of a scatter minimum or maximum", _find, cpu=_NO_GAIN
)
