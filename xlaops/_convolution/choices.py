"""The methods of the three steps: where each is correct, and where a platform prefers it."""

import math

from jax import lax

from xlaops._choice import needs, rules
from xlaops._choice.choice import Choice
from xlaops._choice.method import Method, Need, Rule, plain
from xlaops._choice.thresholds import CpuThresholds
from xlaops._compat.versions import OLD_CPU_COMPILER
from xlaops._convolution.methods import blocks, direct, patches, planes, products, shifts, taps, winograd
from xlaops._convolution.plan import FILTER, INPUT, OUTPUT, Plan, Site
from xlaops._core.limits import INT32_MAX, is_static
from xlaops._core.settings import is_op_determinism_enabled
from xlaops._windows.geometry import MAX_UNROLLED

_RESPELLED = (
    needs.STATIC,
    needs.UNSHARDED,
    Need("floats", lambda s, _: s.kind == "float"),
    Need(
        "under 2**31 elements in a sample",
        lambda s, _: max(map(s.plan._replace(batch=1).elements, (INPUT, OUTPUT))) <= INT32_MAX,
    ),
    Need(
        "a CPU, or determinism off", lambda _, platform: platform == "cpu" or not is_op_determinism_enabled()
    ),
)
_ONE_GROUP = Need("one group", lambda s, _: s.plan.groups == 1)
_TILES = (
    *_RESPELLED,
    _ONE_GROUP,
    Need("1 or 3 taps and a stride of 1 on each axis", lambda s, _: all(map(winograd.fits, s.plan.axes))),
    Need("a precision below HIGHEST", lambda s, _: s.plan.precision != lax.Precision.HIGHEST),
)
_ONE_CELL = (
    *_RESPELLED,
    _ONE_GROUP,
    Need("a filter of one cell, and no padding before the input", lambda s, _: products.fits(s.plan)),
)
_PLANES = Need("channels first, or one channel", lambda s, _: planes.fits(s.plan))
_NO_SPACING = Need("not transposed with a stride", lambda s, _: s.plan.spacing == 1)
_UNIT_STEPS = Need("strides of 1", lambda s, _: s.plan.spacing == s.plan.strides == 1)
_ONE_WAY = Need(
    "no stride beside a spacing",
    lambda s, _: s.plan.spacing == 1 or s.plan.strides == 1,
)
# cuDNN has no integer convolution. XLA leaves out its algorithms with atomics only under a flag for the whole
# program (`RequireDeterminism` in xla/backends/gpu/autotuner/cudnn.cc).
_LIBRARY = Need(
    "on a GPU, no integers and determinism off",
    lambda s, platform: platform != "gpu" or not (s.kind == "integer" or is_op_determinism_enabled()),
)
_SHORT_SUMS = Need("at most 2**17 windows", lambda s, _: s.plan.positions <= direct.MOST_EXCHANGED)
# For some shapes XLA's kernel adds term after term, and is wrong by 4% after four million.
_SHORTER_SUMS = Need(
    "on a CPU, integers or at most 2**13 windows",
    lambda s, platform: platform != "cpu" or s.kind == "integer" or (s.static and s.plan.positions <= 2**13),
)
_SHORT_SAMPLES = Need(
    "with few channels that come first, a short sample", lambda s, _: products.keeps_digits(s.plan)
)
_UNROLLED = Need(
    f"at most {MAX_UNROLLED} terms for each output", lambda s, _: s.plan.taps * s.plan.ins <= MAX_UNROLLED
)
_KNOWN_GROUPS = Need("a number of groups that is not symbolic", lambda s, _: is_static(s.plan.groups))
# XLA's CPU kernels multiply the zeros that they put between cells, and between groups in a filter's gradient.
_NO_HOLES = Need(
    "on a CPU, not transposed with a stride", lambda s, platform: platform != "cpu" or s.plan.spacing == 1
)
_NO_GROUPS = Need("on a CPU, one group", lambda s, platform: platform != "cpu" or s.plan.groups == 1)


def _is_large(plan: Plan, t: CpuThresholds) -> bool:
    return plan.positions * plan.elements(FILTER) >= t.products_to_respell


def _suits_product(s: Site, t: CpuThresholds) -> bool:
    """With channels first, each sample gets a copy of the filter."""
    plan, copies = s.plan, s.plan.batch * (s.plan.channels_first and s.plan.batch > 1)
    cells = products.elements_met(plan)
    return _is_large(plan, t) and (6 if OLD_CPU_COMPILER else 1.5) * copies * plan.elements(FILTER) <= cells


def _suits_shifts(s: Site, t: CpuThresholds) -> bool:
    plan = s.plan
    thin = plan.ins * plan.outs <= (t.vector if 1 in (plan.ins, plan.outs) else 4)
    return _is_large(plan, t) and thin and plan.groups >= t.vector and plan.taps <= t.shifted_taps


def _suits_planes(s: Site, t: CpuThresholds) -> bool:
    """Its rival gives few outputs a band, which has more zeros with each axis if there is one channel.

    Products of bfloat16 are quick enough to repay the band of several channels.
    """
    plan, last = s.plan, s.plan.axes[-1]
    thin = plan.outs <= t.vector and 1 < plan.ins <= t.vector
    banded = thin and last.stride == 1 and not products.is_narrow(s.dtype)
    most = t.plane_terms * 3 ** (len(plan.axes) - 1 if plan.ins == plan.outs == 1 else banded)
    few = plan.taps * plan.ins <= most or _suits_shifts(s, t)
    long = last.out >= t.shortest_plane_row * last.stride / 2
    return _is_large(plan, t) and few and last.stride <= 2 and long


def _suits_plane_sums(s: Site, t: CpuThresholds) -> bool:
    """Its loop has no vectors, so it beats two transpositions only with few products for each cell."""
    plan = s.plan
    thin = plan.ins == 1 and (plan.outs == 1 or plan.groups >= t.vector)
    few = plan.taps <= t.summed_taps * plan.strides
    return _is_large(plan, t) and thin and few and plan.axes[-1].out >= t.shortest_plane_row


def _suits_product_planes(s: Site, t: CpuThresholds) -> bool:
    """Its rival has more zeros in its band with each axis."""
    plan, rank = s.plan, len(s.plan.axes)
    few = plan.ins >= t.vector and plan.outs <= t.colour_channels and plan.taps > 1
    cheap = plan.taps * plan.outs <= t.product_planes * rank and (rank > 1 or plan.channels_first)
    long = plan.axes[-1].out >= t.shortest_plane_row
    return _is_large(plan, t) and few and cheap and long and planes.appetite_of_products(plan).is_modest(plan)


def _repays_tiles(share: float, fewest_taps: int) -> Rule:
    """A CPU multiplies bfloat16 at twice the speed, and Winograd's sums are not bfloat16."""
    return Rule(
        "channels and windows enough to repay the transforms, and not bfloat16",
        lambda s, t: (
            _is_large(s.plan, t)
            and s.plan.taps >= fewest_taps
            and s.plan.ins * s.plan.outs > t.untiled_pairs
            and not products.is_narrow(s.dtype)
            and winograd.share_of_time(s.plan, s.dtype) < share
        ),
    )


def _suits_exchange(s: Site, t: CpuThresholds) -> bool:
    """Its rival copies each tap of the narrower side, but shares the value's transpositions."""
    plan, (axis, *others) = s.plan, s.plan.axes
    narrow = min(plan.ins, plan.outs)
    if others or axis.stride > 1 or products.is_narrow(s.dtype) or not _is_large(plan, t):
        return False
    if narrow < t.long_row:
        return OLD_CPU_COMPILER and narrow > 1 and axis.taps < t.vector
    fills = plan.outs % t.long_row == 0 or axis.taps > 3
    slow_rival = OLD_CPU_COMPILER and (axis.taps > 3 or not plan.channels_first)
    return fills and (slow_rival or axis.taps * narrow >= t.exchanged_terms)


def _suits_overlap_add(s: Site, t: CpuThresholds) -> bool:
    plan = s.plan
    spread = [axis for axis in plan.axes if axis.spacing > 1]
    band = math.prod(-(-axis.extent // axis.spacing) * axis.spacing / axis.taps for axis in spread)
    wide = plan.outs >= t.long_row and plan.ins >= 2 * t.long_row
    return _is_large(plan, t) and band > 1.4 and wide and shifts.appetite_of_overlap_add(plan).is_modest(plan)


_LARGE = Rule("at least {products_to_respell} products", lambda s, t: _is_large(s.plan, t))
_SMALL_FILTER = Rule(
    "at least {products_to_respell} products, and with channels first a filter smaller than a sample",
    _suits_product,
)
_SMALL_GROUPS = Rule(
    "{vector} groups or more, with a few channels each and up to {shifted_taps} taps", _suits_shifts
)
_LONG_ROWS = Rule(
    "rows that are not short, with about {plane_terms} terms for each output (more if there are few outputs) "
    "or in small groups",
    _suits_planes,
)
_FEW_OUTPUTS = Rule(
    "{vector} inputs or more, up to {colour_channels} outputs, taps times outputs up to a few dozen for "
    "each axis, and rows of {shortest_plane_row} or more; in 1D, channels first",
    _suits_product_planes,
)
_FEW_TAPS = Rule(
    "depthwise, with rows of {shortest_plane_row} or more and up to {summed_taps} products for each cell",
    _suits_plane_sums,
)
_UNEQUAL = Rule(
    "a transposed convolution with many channels whose outputs have very unequal numbers of taps",
    _suits_overlap_add,
)
_SIGNALS = Rule(
    "1D with no stride or bfloat16 products, {long_row} channels or more, outputs in multiples of that or "
    "over 3 taps, and taps times channels at least {exchanged_terms}. Before JAX 0.12 that last limit is "
    "only for up to 3 taps with channels first, and 2 channels are enough for under {vector} taps",
    _suits_exchange,
)

_OF_VALUES = (
    Method("product", products.value, _ONE_CELL, cpu=_SMALL_FILTER),
    Method("product_planes", planes.of_products, (*_RESPELLED, _ONE_GROUP, _UNIT_STEPS), cpu=_FEW_OUTPUTS),
    Method("planes", planes.value, (*_RESPELLED, _PLANES, _NO_SPACING), cpu=_LONG_ROWS),
    Method("shifts", shifts.value, _RESPELLED, cpu=_SMALL_GROUPS),
    # Along one axis it saves no more than its transforms cost.
    Method("winograd", winograd.value, _TILES, cpu=_repays_tiles(0.7 if OLD_CPU_COMPILER else 0.85, 9)),
    Method("overlap_add", shifts.overlap_add, (*_RESPELLED, _ONE_GROUP), cpu=_UNEQUAL),
    Method("blocks", blocks.value, _RESPELLED, cpu=_LARGE),
    Method("native", direct.native, (_LIBRARY, _KNOWN_GROUPS, _NO_HOLES), everywhere=rules.ALWAYS),
    plain(taps.value),
)

CHOICES = {
    OUTPUT: Choice("convolution", "A convolution", Site.of, *_OF_VALUES),
    INPUT: Choice(
        "convolution_input_gradient",
        "A transposed convolution, or the gradient of a convolution's input",
        Site.of,
        *_OF_VALUES,
    ),
    FILTER: Choice(
        "convolution_filter_gradient",
        "The gradient of a convolution's filter",
        Site.of,
        Method("product", products.filter_gradient, (*_ONE_CELL, _SHORT_SAMPLES), cpu=_SMALL_FILTER),
        Method(
            "planes", planes.filter_gradient, (*_RESPELLED, _PLANES, _NO_SPACING, _UNROLLED), cpu=_FEW_TAPS
        ),
        Method("shifts", shifts.filter_gradient, _RESPELLED, cpu=_SMALL_GROUPS),
        Method(
            "exchange", direct.exchanged, (*_RESPELLED, _ONE_GROUP, _NO_SPACING, _SHORT_SUMS), cpu=_SIGNALS
        ),
        # Its rival copies more than that of a value does.
        Method(
            "winograd", winograd.filter_gradient, _TILES, cpu=_repays_tiles(0.8 if OLD_CPU_COMPILER else 1, 3)
        ),
        Method("patches", patches.filter_gradient, (*_RESPELLED, _ONE_WAY), cpu=_LARGE),
        Method(
            "native",
            direct.native_filter,
            (_LIBRARY, _KNOWN_GROUPS, _NO_HOLES, _NO_GROUPS, _SHORTER_SUMS),
            everywhere=rules.ALWAYS,
        ),
        plain(taps.filter_gradient),
    ),
}
