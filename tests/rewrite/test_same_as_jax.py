"""Random programs give JAX's own values and derivatives, wherever `accelerate` stands."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import settings
from jax import lax

import xlaops
from tests.rewrite import programs
from tests.support import assert_all_close, slow_unless

pytestmark = pytest.mark.usefixtures("everything_rewritten")
SEEDS = [slow_unless(seed < 2, seed) for seed in range(settings().max_examples)]


def pattern(like, seed):
    return jnp.asarray(programs.values(np.random.default_rng(seed), like.shape))


def gradient(f):
    def pulled(x):
        y, pull = jax.vjp(f, x)
        return y, pull(pattern(y, 1))[0]

    return pulled


def tangent(f):
    return lambda x: jax.jvp(f, (x,), (pattern(x, 2),))


def slope(f):
    return jax.grad(lambda x: (f(x) ** 2).sum())


DERIVATIVES = {
    "value": lambda f: f,
    "gradient": gradient,
    "tangent": tangent,
    "forward over reverse": lambda f: tangent(slope(f)),
    "reverse over reverse": lambda f: gradient(slope(f)),
}


NO_DERIVATIVE = "with window dilation|does not work for lax.while_loop|to a custom_vjp function"
NOT_OURS = "the input is dilated", "there is nothing to pool"


def is_rewritten(f, x):
    """Tells whether `accelerate` changes a step, or meets one that we have no way to run."""
    rows = xlaops.methods.explain(xlaops.accelerate(f), x)
    return any(row.method == "rewritten" or row.reason in NOT_OURS for row in rows)


def assert_same(program, x, derivatives=DERIVATIVES, atol=1e-6):
    """Compares the derivatives that JAX has, or failing that the value. `atol` is a share of the largest."""
    compared = []
    for name in derivatives:
        derive = DERIVATIVES[name]
        try:
            expected = jax.jit(derive(program))(x)
        except (NotImplementedError, TypeError, ValueError) as error:
            assert name != "value" and re.search(NO_DERIVATIVE, str(error))
            continue
        compared.append(derive)
        for ours in derive(xlaops.accelerate(program)), xlaops.accelerate(derive(program)):
            for got, want in zip(*map(jax.tree.leaves, (jax.jit(ours)(x), expected)), strict=True):
                scale = np.abs(np.nan_to_num(want, posinf=0, neginf=0)).max(initial=1)
                assert_all_close(got, want, rtol=1e-5, atol=atol * scale, msg=name)
    if compared:
        assert any(is_rewritten(derive(program), x) for derive in compared)
    else:
        assert_same(program, x, ["value"])


@pytest.mark.crossing(5, 10)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("step", programs.STEPS, ids=lambda step: step.__name__)
def test_one_step(step, seed):
    assert_same(*programs.drawn(seed, step))


@pytest.mark.crossing(1, 4)
@pytest.mark.parametrize("seed", SEEDS)
def test_nested_steps(seed):
    rng = np.random.default_rng(seed)
    steps = [programs.pick(rng, *programs.STEPS) for _ in range(2)]
    assert_same(*programs.drawn(seed, *steps, nestings=list(programs.NESTINGS)), ["gradient", "tangent"])


@pytest.fixture
def _a_gpus_rules():
    """It must come before `everything_rewritten`, whose preference it would otherwise end."""
    with xlaops.config.op_determinism(), xlaops.methods.force("gpu"):
        yield


@pytest.mark.crossing(2, 10)
@pytest.mark.usefixtures("_a_gpus_rules")
@pytest.mark.parametrize("seed", SEEDS[1:])
@pytest.mark.parametrize("step", programs.STEPS, ids=lambda step: step.__name__)
def test_by_a_gpus_rules_with_determinism_on(step, seed):
    assert_same(*programs.drawn(1000 + seed, step), ["gradient", "reverse over reverse"])


@pytest.mark.crossing(4, 8)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("step", [programs.window, programs.scatter], ids=lambda step: step.__name__)
def test_infinities(step, seed):
    program, x = programs.drawn(2000 + seed, step)
    x = jnp.where(x > 1, np.inf, x) if seed % 2 else jnp.where(x < 2, -np.inf, x)
    assert_same(program, x, ["value"] if jnp.isnan(program(x)).any() else ["value", "gradient", "tangent"])


@pytest.mark.crossing(2, 7)
@pytest.mark.parametrize("seed", SEEDS[1:7])
@pytest.mark.parametrize("step", programs.STEPS, ids=lambda step: step.__name__)
def test_in_shard_map(step, seed):
    program, x = programs.drawn(3000 + seed, step)
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    mapped = jax.shard_map(
        lambda x: program(x[0])[None], mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")
    )
    with xlaops.config.op_determinism(bool(seed % 2)):
        assert_same(mapped, jnp.stack([x, -x]), ["gradient", "tangent"])


@pytest.mark.crossing(5)
@pytest.mark.parametrize("nesting", programs.NESTINGS)
def test_it_looks_inside(nesting):
    def pool(x):
        return lax.reduce_window(x, -np.inf, lax.max, (3,), (2,), "SAME")

    program, x = programs.NESTINGS[nesting](pool), pattern(np.zeros(11), 0)
    assert_same(program, x, ["value", "gradient"])
    for derive in [lambda f: f] if nesting == "while_loop" else [lambda f: f, gradient]:
        for ours in derive(xlaops.accelerate(program)), xlaops.accelerate(derive(program)):
            text = jax.jit(ours).lower(x).compile().as_text()
            assert "reduce-window(" not in text
        assert "reduce-window(" in jax.jit(derive(program)).lower(x).compile().as_text()


@pytest.mark.parametrize("determinism", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_linear_program_can_still_be_transposed(seed, determinism):
    rng = np.random.default_rng(seed)
    senders, receivers = (programs.maybe_traced(rng, programs.ids(rng, 40, 6, "drop")) for _ in "ab")
    x = programs.values(rng, (6, 8))

    def linear(x):
        sums = jax.ops.segment_sum(x[senders()] * 2, receivers(), 6)
        return lax.reduce_window(sums, 0.0, lax.add, (3, 2), (1, 2), "SAME").at[senders()[:6]].add(x[:, :4])

    with xlaops.config.op_determinism() if determinism else contextlib.nullcontext():
        assert is_rewritten(linear, x)
        got, want = (jax.linear_transpose(f, x)(x[:, 4:]) for f in (xlaops.accelerate(linear), linear))
    assert_all_close(got, want)
