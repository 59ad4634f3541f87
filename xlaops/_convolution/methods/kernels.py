"""A dense convolution with channels last, put so that XLA's CPU compiler gives it a quick kernel.

It has two for 2D. YNNPACK's is the better one as a rule, and Eigen's runs whatever that one refuses.
"""

import jax
from jax import lax

from xlaops._choice.thresholds import CPU
from xlaops._compat.processor import SEVERAL_CORES
from xlaops._compat.versions import OLD_CPU_COMPILER
from xlaops._convolution.methods.direct import native, pads
from xlaops._convolution.plan import FILTER, INPUT, Plan
from xlaops._windows.geometry import Axis

# Before JAX 0.12, YNNPACK shares only one row of outputs among the cores, and only if it is larger than this.
_TASK_SIDE = 64  # Windows, and output channels.
_TASK_READS = 90_000  # Elements of those windows and of the filter.
_SHARED_PRODUCTS = 2**25  # With fewer, Eigen's threads do not repay their start.


def scaled(axis: Axis, count: int, *keys: str) -> Axis:
    """Multiplies an axis's stride, its padding and some other fields."""
    return axis._replace(**{key: getattr(axis, key) * count for key in ("stride", "before", *keys)})


def _has_short_loop(plan: Plan) -> bool:
    """YNNPACK's innermost loop is over the input channels. It is slowest for an odd number."""
    few = plan.ins < (CPU.long_row if plan.ins % 2 else CPU.vector)
    return few and plan.outs > CPU.long_row and plan.axes[1].dilation == 1


def _copies_windows(plan: Plan) -> bool:
    """Before JAX 0.12, YNNPACK first stores every window of an input that has no padding."""
    rows, unpadded = plan.axes[0], not any(any(pads(axis)) for axis in plan.axes)
    return OLD_CPU_COMPILER and unpadded and rows.taps > rows.stride


def _suits_eigen(plan: Plan) -> bool:
    sides = plan.axes[1].out, plan.outs
    one_core = max(sides) <= _TASK_SIDE or sum(sides) * plan.taps * plan.ins <= _TASK_READS
    large = plan.positions * plan.elements(FILTER) >= _SHARED_PRODUCTS
    full = min(plan.ins, plan.outs) >= CPU.long_row and max(plan.ins, plan.outs) > CPU.long_row
    return OLD_CPU_COMPILER and large and full and ((one_core and SEVERAL_CORES) or _copies_windows(plan))


def convolved(plan: Plan, x: jax.Array, w: jax.Array, reduced: bool = False) -> jax.Array:
    """As `native`, with the same terms in each output.

    If the result is `reduced`, YNNPACK may run all steps up to there on all cores, and store none.
    """
    if len(plan.axes) != 2 or plan.spacing > 1 or x.dtype.itemsize > 4:
        return native(plan, x, w)
    rows, columns = plan.axes
    if not reduced and _suits_eigen(plan):  # YNNPACK refuses holes between the rows. No tap falls in one.
        return native(plan._replace(axes=(scaled(rows, 2, "spacing", "dilation"), columns)), x, w)
    if _has_short_loop(plan):
        plan = plan._replace(ins=1, axes=(rows, scaled(columns, plan.ins, "size", "taps")))
        x, w = x.reshape(plan.shape(INPUT)), w.reshape(plan.shape(FILTER))
    if _copies_windows(plan) and plan.outs < CPU.long_row < plan.ins:
        # A spare row of windows needs padding, and with so few outputs it is cheap to drop.
        y = native(plan._replace(axes=(rows._replace(out=rows.out + 1), plan.axes[1])), x, w)
        return lax.slice_in_dim(y, 0, rows.out, 1, 1)
    return native(plan, x, w)
