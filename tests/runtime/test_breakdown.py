"""`profiler.breakdown` names the steps that the user wrote. No test here depends on how long one takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xlaops
from tests.support import small_integers
from xlaops._tools.breakdown import _shared_out
from xlaops.profiler import breakdown

IMAGES, ROWS = small_integers((4, 32, 32, 16)), small_integers((4096, 64))
IDS = np.random.default_rng(0).integers(4096, size=20_000, dtype=np.int32)


def convolve(x, groups=1):
    w = x[0, :3, :3, None] * x[1, 0, : 16 // groups]
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), groups)


def pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def slope(f):
    return jax.grad(lambda x: (f(x) ** 2).sum())


def kinds(f, *args):
    return {row.kind for row in breakdown(f, *args)} - {"other"}


PROGRAMS = {
    "convolution": ("convolution", slope(convolve), IMAGES),
    "depthwise": ("convolution", slope(lambda x: convolve(x, 16)), IMAGES),
    "in a scan": (
        "convolution",
        lambda x: lax.scan(lambda x, _: (convolve(x), None), x, length=2)[0],
        IMAGES,
    ),
    "our convolution": (
        "convolution",
        slope(lambda x: xlaops.nn.conv2d(x, x[:3, :3, :16], 2, "SAME")),
        IMAGES,
    ),
    "pool": ("pool", slope(pool), IMAGES),
    "our pool": ("pool", slope(lambda x: xlaops.nn.max_pool(x, 3, 2, "SAME")), IMAGES),
    "product": ("matrix product", slope(lambda x: x.T @ x), ROWS),
    "scatter": ("scatter", lambda x, ids: jax.ops.segment_max(x, ids[:4096], 4096), ROWS, IDS),
    "our scatter": (
        "scatter",
        lambda x, ids: xlaops.math.unsorted_segment_max(x, ids[:4096], 4096),
        ROWS,
        IDS,
    ),
    "gather": ("gather", lambda x, ids: x[ids], ROWS, IDS),
    "our gather": ("gather", xlaops.gather, ROWS, IDS),
    "our lookup": ("gather", xlaops.nn.embedding_lookup, ROWS, IDS),
    "our update": ("scatter", lambda x, i: xlaops.tensor_scatter_nd_add(x, i[:4096, None], x), ROWS, IDS),
    "our average": ("pool", slope(lambda x: xlaops.nn.avg_pool(x, 3, 2, "SAME")), IMAGES),
    "our depthwise": (
        "convolution",
        slope(lambda x: xlaops.nn.depthwise_conv2d(x, x[0, :3, :3, :, None], [1] * 4, "SAME")),
        IMAGES,
    ),
    "sort": ("sort", jnp.sort, ROWS),
    "a running sum": (None, lambda x: jnp.cumsum(x, 0).sum(1), ROWS),
}


@pytest.mark.crossing(10)
@pytest.mark.parametrize("wrap", [lambda f: f, xlaops.accelerate], ids=["plain", "accelerated"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_kind_is_what_was_written(name, wrap):
    kind, f, *args = PROGRAMS[name]
    assert kinds(wrap(f), *args) == {kind} - {None}


def test_rows_are_sorted_sum_to_one_and_print_what_gains():
    rows = breakdown(lambda x, y, name: (convolve(x), jnp.sort(y)), IMAGES, ROWS, "static")
    assert [row.seconds for row in rows] == sorted((row.seconds for row in rows), reverse=True)
    assert sum(row.share for row in rows) == pytest.approx(1) and rows[-1].seconds > 0
    lines = {line.split()[0]: line for line in str(rows).splitlines()}
    assert "accelerate" in lines["kind"] and "yes" in lines["convolution"] and lines["sort"].endswith("no")


def test_steps_that_run_at_once_share_the_time():
    spans = [(0, 4, "pool"), (2, 8, "sort"), (10, 11, "pool")]
    assert _shared_out(spans) == {"pool": 4, "sort": 5}


def test_variables_and_donated_arguments_end_as_they_began():
    total, x = xlaops.Variable(np.zeros(64, np.float32)), jnp.asarray(ROWS)

    def step(x):
        total.assign_add((x.T @ x)[0])
        return x + 1

    assert kinds(jax.jit(step, donate_argnums=0), x) == {"matrix product"}
    assert not total.numpy().any() and (x == ROWS).all()


def test_what_a_step_stores_in_its_arguments_counts():
    def step(model):
        model["x"] = slope(lambda x: convolve(x, 16))(model["x"])

    model = {"x": IMAGES}
    assert kinds(step, model) == {"convolution"} and model["x"] is IMAGES
    rows = xlaops.methods.explain(xlaops.accelerate(step), model, platform="cpu")
    assert "convolution_filter_gradient" in [row.choice for row in rows]


def test_a_function_that_computes_nothing_says_so():
    rows = breakdown(lambda: None)
    assert rows == () and "No step ran" in str(rows)


def test_bad_calls():
    error = xlaops.errors.InvalidArgumentError
    with pytest.raises(error, match=r"breakdown.*fn"):
        breakdown(ROWS)
    with pytest.raises(error, match="real arrays"):
        breakdown(jnp.sort, jax.ShapeDtypeStruct((3,), np.float32))
    with pytest.raises(error, match="outside jit"):
        jax.jit(lambda x: breakdown(jnp.sort, x))(ROWS)
    with xlaops.profiler.trace(), pytest.raises(error, match=r"breakdown.*open trace"):
        breakdown(jnp.sort, ROWS)
