"""Keeping the channels last from one convolution to the next, in a program that has them first.

A dense convolution needs them last. A *region* is a group of convolutions and the steps that join them. It is
transposed where values enter and leave it, if that is much less work than to transpose at each convolution.
"""

import collections
import itertools
from collections.abc import Callable, Iterator

from jax.extend.core import Jaxpr, JaxprEqn, Var

from xlaops._accelerate.opening import opened
from xlaops._choice.thresholds import CPU
from xlaops._convolution.of_jax import Convolution
from xlaops._convolution.plan import FILTER, INPUT, OUTPUT
from xlaops._core.limits import is_static
from xlaops._jaxpr import layouts
from xlaops._jaxpr.by_rows.tracks import ELEMENTWISE, Dims
from xlaops._jaxpr.calls import PLAIN_CALLS, body_of, high_primitive
from xlaops._jaxpr.dataflow import Atom, Dataflow
from xlaops._jaxpr.editing import Patch, patched
from xlaops._jaxpr.layouts import Move
from xlaops._jaxpr.walking import equations

Value = tuple[Var, int]  # With the dimension that has its channels.
Moves = dict[JaxprEqn, Move]
_ACTIVATION_STEPS = 32  # A custom derivative is judged by so many. A wrong guess costs only speed.
_SLOWER = 2  # XLA's transpositions take so many times as long as those that a convolution makes in pieces.


def _values(atoms: list[Atom] | list[Var], dims: Dims) -> Iterator[Value]:
    return ((x, dim) for x, dim in zip(atoms, dims, strict=True) if dim is not None and isinstance(x, Var))


def _is_activation(eqn: JaxprEqn) -> bool:
    """A custom derivative stays as it is, between transpositions that XLA cancels if it is element-wise."""
    if not (eqn.primitive.name.startswith("custom_") or high_primitive(eqn)) or not (body := body_of(eqn)):
        return False
    shapes = {x.aval.shape for x in (*eqn.invars, *eqn.outvars)} - {()}
    names = {x.primitive.name for x in itertools.islice(equations(body), _ACTIVATION_STEPS)}
    return len(shapes) == 1 and names - {*PLAIN_CALLS, "broadcast_in_dim"} <= ELEMENTWISE


def _is_plain(eqn: JaxprEqn) -> bool:
    avals = [x.aval for x in (*eqn.invars, *eqn.outvars)]
    return not eqn.effects and all(is_static(*x.shape) and not any(x.sharding.spec) for x in avals)


def _of_convolution(eqn: JaxprEqn) -> Move | None:
    step = Convolution.of(eqn)
    a, b, result = (order[1] for order in step.orders)
    if not step.plan.channels_first or step.batch_groups > 1:
        return None
    return Move((a, b), (None,)) if step.role == FILTER else Move((a, None), (result,))


def _moves(jaxpr: Jaxpr, is_rewritten: Callable[[JaxprEqn], bool]) -> Moves:
    """Follows the channels from each convolution for as long as the steps allow."""
    moves: Moves = {}
    channels: dict[Var, int] = {}
    for eqn in jaxpr.eqns:
        dim = next((channels[x] for x in eqn.invars if isinstance(x, Var) and x in channels), None)
        if eqn.primitive.name == "conv_general_dilated":
            move = _of_convolution(eqn) if is_rewritten(eqn) else None
        elif dim is not None:
            move = layouts.in_place(eqn, dim) if _is_activation(eqn) else layouts.following(eqn, dim)
        else:
            continue
        if move and _is_plain(eqn):
            moves[eqn] = move
            channels.update(_values(eqn.outvars, move.results))
    return moves


def _regions(moves: Moves) -> Iterator[Moves]:
    def values(eqn: JaxprEqn) -> list[Value]:
        return [*_values(eqn.invars, moves[eqn].operands), *_values(eqn.outvars, moves[eqn].results)]

    users, waiting = collections.defaultdict(list), dict(moves)
    for eqn in moves:
        for value in values(eqn):
            users[value].append(eqn)
    while waiting:
        region, found = {}, [next(iter(waiting))]
        while found:
            if (eqn := found.pop()) in waiting:
                region[eqn] = waiting.pop(eqn)
                found += [user for value in values(eqn) for user in users.pop(value, ())]
        yield region


def _spared(eqn: JaxprEqn) -> int:
    """Returns the elements that a step would transpose by itself. Thin and 1x1 convolutions need not."""
    if eqn.primitive.name != "conv_general_dilated":
        return 0
    plan = Convolution.of(eqn).plan
    transposes = plan.taps > 1 and min(plan.ins, plan.outs) >= CPU.vector
    return (plan.elements(INPUT) + plan.elements(OUTPUT)) * transposes


def _pays(flow: Dataflow, region: Moves) -> bool:
    def stored(x: Atom) -> int:
        while eqn := flow.producer(x, "broadcast_in_dim"):
            x = eqn.invars[0]
        return x.aval.size

    made = {value for eqn, move in region.items() for value in _values(eqn.outvars, move.results)}
    read = {value for eqn, move in region.items() for value in _values(eqn.invars, move.operands)}
    leaving = {value for value in made if any(reader not in region for reader in flow.readers(value[0]))}
    return _SLOWER * sum(stored(x) for x, _ in (read - made) | leaving) < sum(map(_spared, region))


def with_channels_last(jaxpr: Jaxpr, is_rewritten: Callable[[JaxprEqn], bool]) -> Jaxpr:
    """Returns a program with the same inputs and results, or `jaxpr` itself if no region gains."""
    convolutions = (eqn for eqn in jaxpr.eqns if eqn.primitive.name == "conv_general_dilated")
    if not any(is_rewritten(eqn) and _of_convolution(eqn) for eqn in convolutions):
        return jaxpr
    flow = Dataflow(flat := opened(jaxpr), None)
    regions = (region for region in _regions(_moves(flat, is_rewritten)) if _pays(flow, region))
    moves = {eqn: move for region in regions for eqn, move in region.items() if not _is_activation(eqn)}
    turned: dict[Value, Atom] = {}

    def patch(eqn: JaxprEqn) -> Patch | None:
        if (move := moves.get(eqn)) is None:
            return None
        eqns, operands = [], list(eqn.invars)
        for i, (x, dim) in enumerate(zip(eqn.invars, move.operands, strict=True)):
            if dim is None:
                continue
            if not isinstance(x, Var) or (x, dim) not in turned:
                eqns.append(layouts.moved_last(x, dim, eqn))
                turned.update(dict.fromkeys(_values([x], (dim,)), eqns[-1].outvars[0]))
            operands[i] = turned[x, dim] if isinstance(x, Var) else eqns[-1].outvars[0]
        eqns.append(step := layouts.moved(eqn, move, operands))
        replaced: dict[Var, Atom] = dict(zip(eqn.outvars, step.outvars, strict=True))
        for x, dim in _values(eqn.outvars, move.results):
            turned[x, dim] = replaced[x]
            eqns.append(layouts.moved_back(replaced[x], dim, eqn))
            replaced[x] = eqns[-1].outvars[0]
        return Patch(eqns, replaced)

    return patched(flat, patch) if moves else jaxpr
