"""One plan describes whatever `lax.conv_general_dilated` can."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.convolution.support import STEPS
from tests.support import SEEDS, slow_unless
from xlaops._choice.forcing import prefer
from xlaops._convolution.of_jax import Convolution


def drawn(rng):
    """Returns the arguments of a call, in any layout, with either kind of groups and negative padding."""
    rank, groups, by_batch = (
        int(rng.choice([2, 1, 2, 3, 0, 4])),
        int(rng.choice([1, 2, 3])),
        rng.random() < 0.4,
    )
    strides, spacings, dilations, taps = rng.choice([1, 1, 2, 3], (4, rank)).tolist()
    sizes = (7 + rng.integers(3, size=rank)).tolist()
    x = [2 * groups if by_batch else 2, 3 if by_batch else 3 * groups, *sizes]
    numbers = lax.ConvDimensionNumbers(*(tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)))
    dtype = rng.choice([np.float32, jnp.bfloat16])
    arrays = [
        np.moveaxis(rng.integers(-2, 3, shape), range(rank + 2), order).astype(dtype)
        for shape, order in zip((x, [2 * groups, 3, *taps]), numbers, strict=False)
    ]
    options = {"batch_group_count" if by_batch else "feature_group_count": groups}
    options |= {"window_strides": strides, "lhs_dilation": spacings, "rhs_dilation": dilations}
    options |= {"padding": [(int(a), int(b) + 2) for a, b in rng.integers(-2, 3, (rank, 2))]}
    return arrays, options | {"dimension_numbers": numbers, "preferred_element_type": np.float32}


@pytest.mark.crossing(4, 16)
@pytest.mark.parametrize(
    "methods", [("blocks", "overlap_add", "patches"), ("shifts",) * 3, ("native",) * 3], ids="-".join
)
@pytest.mark.parametrize("seed", [slow_unless(seed < 3, seed) for seed in SEEDS])
def test_value_and_gradients_are_jaxs(seed, methods, anywhere):
    arrays, options = drawn(rng := np.random.default_rng([seed, len(methods[0])]))
    theirs = lambda *arrays: lax.conv_general_dilated(*arrays, **options)  # noqa: E731
    (equation,) = jax.make_jaxpr(theirs)(*arrays).eqns
    cotangent = np.float32(rng.integers(-2, 3, equation.outvars[0].aval.shape))

    def step(op, *arrays):
        value, pull_back = jax.vjp(op, *arrays)
        return value, *pull_back(cotangent)

    with prefer(dict(zip(STEPS, methods, strict=True))):
        found = jax.jit(lambda *a: step(Convolution.of(equation), *a))(*arrays)
    # With so few channels, JAX 0.10 does not take the kernel that is wrong for negative padding.
    expected = jax.jit(lambda *a: step(theirs, *a))(*map(np.float32, arrays))
    for got, want, like in zip(found, expected, (cotangent, *arrays), strict=True):
        np.testing.assert_array_equal(got, want.astype(like.dtype), strict=True)


@pytest.mark.parametrize("method", ["native", "blocks"])
def test_negative_padding_with_many_channels(method):
    x, w = np.float32(np.arange(3 * 22 * 18).reshape(3, 22, 18) % 7), np.ones((4, 18, 2), np.float32)
    options = {"window_strides": [1], "padding": [(-1, 1)], "dimension_numbers": ("NWC", "WIO", "NWC")}
    (equation,) = jax.make_jaxpr(lambda x, w: lax.conv_general_dilated(x, w, **options))(x, w).eqns
    with prefer({STEPS[0]: method}):
        found = Convolution.of(equation)(jnp.asarray(x), jnp.asarray(w))
    sums = np.pad(x.sum(-1)[:, 1:], [(0, 0), (0, 1)])
    np.testing.assert_array_equal(found[..., 0], sum(sums[:, i : i + 19] for i in range(4)))
