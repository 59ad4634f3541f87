"""What `accelerate` rewrites by default, what it leaves alone, and how it treats arguments."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.extend.core import Primitive

import xlaops
from tests.support import assert_all_close, put, small_integers
from xlaops import accelerate
from xlaops._accelerate import patterns, table, windows
from xlaops._choice.forcing import CHOICES, without
from xlaops._choice.thresholds import CPU, THRESHOLDS

IMAGES, ROWS = small_integers((4, 32, 32, 16)), small_integers((500, 64))
SENDERS, RECEIVERS = np.random.default_rng(0).integers(500, size=(2, 40_000), dtype=np.int32)


def max_pool(x, size=3):
    lowest = -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else np.array(jnp.iinfo(x.dtype).min, x.dtype)
    return lax.reduce_window(x, lowest, lax.max, (1, size, size, 1), (1, 2, 2, 1), "SAME")


def sum_pool(x):
    return lax.reduce_window(x, 0.0, lax.add, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def messages(x, senders=SENDERS, receivers=RECEIVERS):
    return jax.ops.segment_sum(x[senders] * 0.5, receivers, len(x))


def maxima(x, ids=RECEIVERS):
    return jax.ops.segment_max(jnp.tile(x, (80, 1)), ids, len(x))


def scored(x, senders=SENDERS):
    return x[senders] @ x[:64, :2]


def differences(x, senders=SENDERS, receivers=RECEIVERS):
    senders, receivers = (jnp.tile(ids, 4) for ids in (senders, receivers))
    return jax.ops.segment_sum(abs(x[senders] - x[receivers]), receivers, len(x))


def blurred(x):
    return lax.conv_general_dilated(
        x, np.ones((3, 3, 1, 16), np.float32), (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 16
    )


def slope(f):
    return jax.grad(lambda x, *rest: (f(x, *rest).astype(np.float32) ** 2).sum())


def decisions(f, *args, platform="cpu"):
    rows = xlaops.methods.explain(accelerate(f), *args, platform=platform)
    return [row for row in rows if row.choice == "accelerate"]


def rewritten(f, *args, **options):
    return {row.op for row in decisions(f, *args, **options) if row.method == "rewritten"}


STEPS = {
    "convolution": (blurred, IMAGES),
    "reduce_window_max": (max_pool, IMAGES),
    "reduce_window_sum": (sum_pool, IMAGES),
    "select_and_scatter_add": (slope(max_pool), IMAGES),
    "window_sum_gradient": (slope(sum_pool), IMAGES),
    "gather_scatter_add": (messages, ROWS),
    "gather_scatter_add, traced": (messages, ROWS, SENDERS, RECEIVERS),
    "product_at_nodes": (scored, ROWS, SENDERS),
    "messages": (differences, ROWS, SENDERS, RECEIVERS),
    "scatter_max": (maxima, ROWS),
    "scatter_extremum_gradient": (slope(maxima), ROWS, RECEIVERS),
    "scatter": (lambda x: x.at[RECEIVERS].set(x[RECEIVERS] + 1), ROWS),
}


@pytest.fixture(autouse=True)
def _the_thresholds_of_the_newest_jax(monkeypatch):
    monkeypatch.setitem(THRESHOLDS, "cpu", dataclasses.replace(CPU, elements_to_fuse=2**20))


@pytest.mark.parametrize("name", STEPS)
def test_large_steps_are_rewritten_by_default(name):
    f, *args = STEPS[name]
    assert name.partition(",")[0] in rewritten(f, *args)
    assert_all_close(jax.jit(accelerate(f))(*args), jax.jit(f)(*args), rtol=1e-5)


# The steps whose sums, or whose gradient's, a GPU may add in any order.
RACY = {
    "convolution": set(),
    "reduce_window_max": {"reduce_window_max"},
    "reduce_window_sum": set(),
    "select_and_scatter_add": {"reduce_window_max", "select_and_scatter_add"},
    "window_sum_gradient": set(),
    "gather_scatter_add": {"gather_scatter_add"},
    "gather_scatter_add, traced": {"gather_scatter_add"},
    "product_at_nodes": {"gather"},
    "messages": {"gather", "scatter_add"},
    "scatter_max": {"scatter_max"},
    "scatter_extremum_gradient": {"gather", "scatter_add", "scatter_max"},
    "scatter": {"gather", "scatter"},
}


@pytest.mark.parametrize("name", STEPS)
def test_a_gpu_gets_only_what_determinism_needs(name):
    f, *args = STEPS[name]
    assert not rewritten(f, *args, platform="gpu")
    with xlaops.config.op_determinism():
        assert rewritten(f, *args, platform="gpu") == RACY[name]


# For each pattern, the op that it finds in a program that has all of them.
OPS = {
    "convolution": "convolution",
    "pool": "reduce_window_max",
    "pool_gradient": "select_and_scatter_add",
    "window_sum_gradient": "window_sum_gradient",
    "gather_scatter_add": "gather_scatter_add",
    "at_nodes": "product_at_nodes",
    "messages": "messages",
    "scatter": "scatter_max",
    "scatter_extremum_gradient": "scatter_extremum_gradient",
    "gather": "gather",
}


def everything(images, rows, ids):
    pools = slope(max_pool)(images), slope(sum_pool)(images)
    return blurred(images), pools, messages(rows), slope(maxima)(rows, ids), scored(rows), differences(rows)


class TestEachPatternByItself:
    @staticmethod
    def found():
        return rewritten(everything, IMAGES, ROWS, RECEIVERS) & {*OPS.values()}

    def test_all_are_tried_here(self):
        assert {f"accelerate.{x}" for x in OPS} == {
            x for x in xlaops.methods.available() if "accelerate." in x
        }

    @pytest.mark.parametrize("pattern", OPS)
    def test_forced(self, pattern):
        methods = {f"accelerate.{pattern}": "rewritten", "accelerate": "left_alone"}
        with xlaops.methods.force(methods), xlaops.config.op_determinism(pattern == "gather"):
            assert self.found() == {OPS[pattern]}

    @pytest.mark.parametrize("pattern", sorted(OPS.keys() - {"gather"}))
    def test_ablated(self, pattern):
        with without(f"accelerate.{pattern}", "rewritten"):
            assert self.found() == {*OPS.values()} - {OPS[pattern], "gather"}

    def test_tuned(self):
        x = IMAGES[:1, :4, :4, :1]
        profile = xlaops.methods.tune(accelerate(slope(max_pool)), x)
        assert {"accelerate.pool", "accelerate.pool_gradient"} <= {choice for choice, _ in profile.methods}

    @pytest.mark.parametrize(
        ("choice", "expected"),
        [
            ("accelerate.pool", {"select_and_scatter_add"}),
            ("accelerate", set()),
        ],  # As stored profiles have it.
    )
    def test_named_by_a_profile(self, choice, expected):
        calls = {(choice, row.shapes): "left_alone" for row in decisions(slope(max_pool), IMAGES)}
        with xlaops.methods.force(
            xlaops.methods.Profile(calls, jax.devices()[0].device_kind, jax.__version__)
        ):
            assert rewritten(slope(max_pool), IMAGES) == expected


NEW_PATTERN = """
from jax import lax

from xlaops._accelerate.match import Match
from xlaops._accelerate.pattern import Pattern
from xlaops._choice.method import Rule


def _apart(x):
    return lax.sin(x), lax.cos(x)


def _together(x):
    turned = lax.exp(lax.complex(lax.full_like(x, 0), x))
    return turned.imag, turned.real


def _find(flow, eqn):
    later = [x for x in flow.readers(eqn.invars[0]) if x and x.primitive.name == "cos"]
    if later:
        results = [*eqn.outvars, *later[0].outvars]
        return Match(eqn.invars[0].aval, _apart, _together, "one exponential", results=results)


PATTERN = Pattern("turn", "A sine and a cosine", _find, gpu=[Rule("a few", lambda m, _: m.site.size < 4)])
"""


def test_a_new_pattern_is_one_file_and_one_entry(tmp_path, monkeypatch):
    """This one has two results, and pays only on a GPU."""
    (tmp_path / "turn.py").write_text(NEW_PATTERN)
    monkeypatch.setattr(patterns, "__path__", [*patterns.__path__, str(tmp_path)])
    monkeypatch.setitem(CHOICES, "accelerate.turn", None)
    monkeypatch.setitem(table.PATTERNS, "sin", table.by_primitive({"turn": ["sin"]})["sin"])

    def f(x):
        return 2 * lax.sin(x) + lax.cos(x)

    x = jnp.arange(4.0)
    assert [rewritten(f, x, platform=key) for key in ("cpu", "gpu", "tpu")] == [set(), {"sin"}, set()]
    assert [row.reason for row in decisions(f, x[:3], platform="gpu")] == ["a few"]
    with xlaops.methods.force("gpu"):
        for wrap in (lambda f: f, slope):
            assert_all_close(jax.jit(wrap(accelerate(f)))(x), wrap(f)(x), atol=1e-5)
        assert "exponential" in jax.jit(accelerate(f)).lower(x).as_text()
        assert "cos" not in [eqn.primitive.name for eqn in jax.make_jaxpr(accelerate(f))(x).eqns]


@pytest.mark.parametrize(
    ("f", "x", "words"),
    [
        (max_pool, IMAGES[:1, :4, :4], "elements"),
        (lambda x: x.at[RECEIVERS].add(jnp.ones((40_000, 64))), ROWS, "sums no gathered rows"),
        (lambda x: x.at[RECEIVERS].apply(jnp.sin), ROWS, "applies a function"),
        (lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 1), (1, 1), "VALID", (2, 1)), ROWS, "dilated"),
    ],
)
def test_it_says_why_a_step_is_left_alone(f, x, words):
    (row,) = decisions(f, x)
    assert row.method == "left_alone" and words in row.reason
    assert str(jax.make_jaxpr(accelerate(f))(x)).count("xlaops") == 0


def test_an_unknown_parameter_passes_through(monkeypatch):
    monkeypatch.setattr(windows, "_PARAMS", windows._PARAMS[1:])
    (row,) = decisions(max_pool, IMAGES)
    assert row.method == "left_alone" and "window_dimensions" in row.reason
    assert_all_close(accelerate(max_pool)(IMAGES), max_pool(IMAGES))


def test_an_unknown_primitive_passes_through():
    double = Primitive("double")
    double.def_impl(lambda x, *, program: 2 * x)
    double.def_abstract_eval(lambda x, *, program: x)
    program = jax.make_jaxpr(max_pool)(IMAGES)
    assert_all_close(
        accelerate(lambda x: max_pool(double.bind(x, program=program)))(jnp.asarray(IMAGES)),
        max_pool(2 * IMAGES),
    )


@pytest.mark.usefixtures("everything_rewritten")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8", "uint32"])
def test_other_dtypes(dtype):
    x = jnp.asarray(IMAGES[:1, :6, :6], dtype)
    for f in [max_pool, *[slope(max_pool)] * ("float" in dtype)]:
        got, want = jax.jit(accelerate(f))(x), f(x)
        assert "reduce_window_max" in rewritten(f, x)
        assert got.dtype == want.dtype and (got == want).all()


@pytest.mark.parametrize(("f", "x"), [(max_pool, IMAGES), (maxima, ROWS), (messages, ROWS)])
def test_nan_is_kept(f, x):
    x = np.where(np.arange(x.size).reshape(x.shape) % 997 == 0, np.nan, x).astype(np.float32)
    touched = f(np.isnan(x).astype(np.float32) + jnp.zeros(())) > 0
    assert touched.any() and (jnp.isnan(jax.jit(accelerate(f))(x)) == touched).all()


def test_other_arguments_and_results_are_static():
    def f(x, *, name, size, key):
        return {
            "name": name.upper(),
            "pooled": max_pool(x, size),
            "key": jax.random.fold_in(key, 1),
            "no": None,
        }

    options = {"name": "a", "size": 5, "key": jax.random.key(0)}
    got, want = accelerate(f)(jnp.asarray(IMAGES), **options), f(IMAGES, **options)
    assert (got["name"], got["no"]) == ("A", None) and got["key"] == want["key"]
    assert_all_close(got["pooled"], want["pooled"])


def test_checkify_still_sees_a_step_that_an_inner_call_does_not_use():
    def f(x, i):
        return max_pool(jax.jit(lambda x, i: (x[i], 2 * x)[1])(x, i))

    error, _ = checkify.checkify(accelerate(f), checkify.index_checks)(jnp.asarray(IMAGES), 9)
    assert "out-of-bounds" in error.get() and rewritten(f, IMAGES, np.int32(9))


def test_it_changes_nothing_outside():
    jitted = jax.jit(max_pool)
    jax.jit(accelerate(jitted))(IMAGES)
    assert "stablehlo.reduce_window" in jitted.lower(IMAGES).as_text()


def test_a_variable_is_written_once():
    count = xlaops.Variable(0)

    def step(x):
        count.assign_add(1)
        return max_pool(x)

    for call in (accelerate(step), jax.jit(accelerate(step)), accelerate(jax.jit(step))):
        assert_all_close(call(jnp.asarray(IMAGES)), max_pool(IMAGES))
    assert count.numpy() == 3


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("f", [max_pool, slope(max_pool), slope(sum_pool)])
def test_on_several_devices(f, kind):
    mesh = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices()[:2])
    x, mapped = (
        put(mesh, IMAGES, jax.P("x")),
        jax.shard_map(f, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")),
    )
    assert rewritten(mapped, x)
    for call in (
        accelerate(mapped),
        jax.shard_map(accelerate(f), mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")),
    ):
        assert_all_close(jax.jit(call)(x), f(IMAGES))
    with jax.set_mesh(mesh):
        assert_all_close(jax.jit(accelerate(f))(x), f(IMAGES))


@pytest.mark.usefixtures("everything_rewritten")
def test_a_rewritten_step_keeps_its_split_on_an_explicit_mesh():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[:2])
    x = put(mesh, IMAGES, jax.P("x"))
    with jax.set_mesh(mesh):
        assert rewritten(max_pool, x)
        got = jax.jit(accelerate(max_pool))(x)
    assert got.sharding.spec[0] == "x"
    assert_all_close(got, max_pool(IMAGES))


def test_what_is_not_callable_is_refused():
    with pytest.raises(xlaops.errors.InvalidArgumentError, match=r"accelerate.*fn"):
        accelerate(3)


class TestFlaxNnx:
    @pytest.fixture
    def nnx(self):
        return pytest.importorskip("flax.nnx", exc_type=ImportError)

    @pytest.mark.parametrize("where", ["eager", "inside jit", "outside jit"])
    def test_changes_are_carried_out(self, nnx, where):
        def step(model, x):
            return max_pool(model(x)), model

        def network():
            rngs = nnx.Rngs(0)
            return nnx.Sequential(nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

        fast = {"eager": accelerate(step), "inside jit": nnx.jit(accelerate(step))}.get(where)
        fast, ours, theirs = fast or accelerate(nnx.jit(step)), network(), network()
        for _ in range(2):
            got, returned = fast(ours, jnp.asarray(IMAGES))
            assert returned is ours
            assert_all_close(got, step(theirs, IMAGES)[0], rtol=1e-4, atol=1e-5)
        assert_all_close(ours.layers[0].mean[...], theirs.layers[0].mean[...], rtol=1e-5)

    def test_a_new_attribute_is_refused(self, nnx):
        model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        with pytest.raises(xlaops.errors.InvalidArgumentError, match="attribute"):
            accelerate(lambda model: setattr(model, "extra", nnx.Param(jnp.ones(1))))(model)
        assert not hasattr(model, "extra")
