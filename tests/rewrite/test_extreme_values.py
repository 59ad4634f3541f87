"""Zeros, huge values, infinities, NaN and bad ids: what is finite in JAX is the same under `accelerate`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import settings
from jax import lax

import xlaops
from tests.rewrite import programs
from tests.rewrite.programs import pick
from tests.support import slow_unless
from xlaops import accelerate

pytestmark = pytest.mark.usefixtures("everything_rewritten")
SEEDS = [slow_unless(seed < 1, seed) for seed in range(settings().max_examples // 2)]
HUGE, TINY = 2.0**70, 2.0**-70  # Their squares are out of float32's range.
SENDERS, RECEIVERS = np.arange(12) % 3, np.arange(12) // 4


def extreme(rng, shape, *specials):
    """Powers of two. None is negative, so no sum cancels and the order of its terms does not matter."""
    x = 2.0 ** rng.integers(-1, 3, shape)
    return jnp.asarray(np.where(rng.random(shape) < 0.12, rng.choice(specials, shape), x), np.float32)


def scaled_chain(rng):
    """Up to three factors, each one number or one for each edge."""
    specials = pick(rng, (0, HUGE, TINY), (0, np.inf), (0, np.nan), (0, HUGE, TINY, np.inf, np.nan))
    modes, row = [pick(rng, *programs.MODES) for _ in "ab"], pick(rng, (8,), (2, 4))
    senders, receivers = (programs.maybe_traced(rng, programs.ids(rng, 24, 10, mode)) for mode in modes)
    ops = [pick(rng, jnp.multiply, lambda x, w: w * x, jnp.divide) for _ in range(rng.integers(1, 4))]
    factors = [extreme(rng, pick(rng, (), *[(24, *[1] * len(row))] * 3), *specials) for _ in ops]

    def program(table, *factors):
        rows = table.at[senders()].get(mode=modes[0], fill_value=1)
        for op, factor in zip(ops, factors, strict=True):
            rows = op(rows, factor)
        return jnp.zeros_like(table).at[receivers()].add(rows, mode=modes[1])

    return program, [extreme(rng, (10, *row), *specials), *factors]


def contest(rng):
    """Updates that overwrite or compete. A NaN is left where no id goes, since JAX may lose another."""
    how, mode = pick(rng, "set", "min", "max"), pick(rng, "drop", "promise_in_bounds")
    ids = programs.ids(rng, 8, 10, mode)
    untouched = ~np.isin(np.arange(10), np.where(ids < 0, ids + 10, ids))[:, None]
    table, updates = (extreme(rng, (n, 3), 0, HUGE, TINY, np.inf) for n in (10, 8))
    table = jnp.where(untouched & (rng.random(table.shape) < 0.5), np.nan, table)
    return lambda table, updates: getattr(table.at[ids], how)(updates, mode=mode), [table, updates]


def pool(rng):
    shape = [pick(rng, 3, 5, 8) for _ in range(2)]
    return programs.window(rng, shape, least=2), [extreme(rng, shape, 0, HUGE, TINY, np.inf)]


def _of_one(f, args, i):
    """Only one argument moves, so JAX leaves out the terms of the others."""
    return lambda x: f(*args[:i], x, *args[i + 1 :])


def _pattern(like):
    return (jnp.arange(like.size) % 3).reshape(like.shape).astype(like.dtype) + float(like.size == 1)


def grad(f, i):
    def pulled(*args):
        y, pull = jax.vjp(_of_one(f, args, i), args[i])
        return pull(_pattern(y))[0]

    return pulled


def jvp(f, i):
    return lambda *args: jax.jvp(_of_one(f, args, i), (args[i],), (_pattern(args[i]),))[1]


def vmap(f, i):
    return lambda *args: jax.vmap(_of_one(f, args, i))(jnp.stack([args[i], 2 * args[i]]))


def scan(f, i):
    return lambda *args: lax.map(_of_one(f, args, i), jnp.stack([args[i], 2 * args[i]]))


def assert_same_where_finite(got, want):
    finite = np.isfinite(want)
    np.testing.assert_allclose(np.asarray(got)[finite], np.asarray(want)[finite], rtol=1e-5, atol=1e-30)


def assert_same(got, want):
    assert_same_where_finite(got, want)
    np.testing.assert_array_equal(np.isfinite(got), np.isfinite(want))


def assert_rewritten(f, *args):
    rows = xlaops.methods.explain(f, *args)
    assert any(row.method == "rewritten" and row.op not in ("scatter_add", "gather") for row in rows)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("draw", [scaled_chain, contest, pool])
def test_random_programs(draw, seed):
    rng = np.random.default_rng(seed)
    program, args = draw(rng)
    assert "rewritten" in [row.method for row in xlaops.methods.explain(accelerate(program), *args)]
    assert_same(jax.jit(accelerate(program))(*args), jax.jit(program)(*args))
    for _ in range(2):
        steps = [pick(rng, grad, jvp), pick(rng, grad, jvp, vmap, scan), pick(rng, None, grad, vmap, scan)]
        steps = [(step, int(rng.integers(len(args)))) for step in rng.permutation(steps) if step]
        wrapped_at = pick(rng, 0, 0, *range(len(steps) + 1))
        ours = theirs = program
        for k, (step, i) in enumerate(steps):
            ours, theirs = step(accelerate(ours) if k == wrapped_at else ours, i), step(theirs, i)
        try:
            want = jax.jit(theirs)(*args)
        except NotImplementedError:  # JAX has no such derivative of a dilated window.
            assert draw is pool
            continue
        got = jax.jit(accelerate(ours) if wrapped_at == len(steps) else ours)(*args)
        # JAX's own derivative of a contest multiplies the losers by 0, and ours leaves them out.
        (assert_same if draw is scaled_chain else assert_same_where_finite)(got, want)


def chain(scale):
    return lambda x, *factors: jax.ops.segment_sum(scale(x[SENDERS], *factors), RECEIVERS, 3)


@pytest.mark.parametrize(
    ("scale", "row", "factors", "expected"),
    [
        (lambda x, w, v: x * w * v, 0, (1e20, 1e20), 0),
        (lambda x, w, v: x * w * v, 2.0**100, (TINY, TINY), 2.0**-38),
        (lambda x, w: x / w, 2.0**127, (2.0**127,), 4),
    ],
)
def test_factors_are_applied_in_turn(scale, row, factors, expected):
    args = jnp.full((3, 8), row, np.float32), *(jnp.full((12, 1), x, np.float32) for x in factors)
    assert_rewritten(jax.jit(accelerate(chain(scale))), *args)
    got = jax.jit(accelerate(chain(scale)))(*args)
    assert_same(got, jax.jit(chain(scale))(*args))
    assert row == 2.0**127 or (got == expected).all()


@pytest.mark.parametrize("outer", [grad, jvp])
@pytest.mark.parametrize("infinite", [0, 1])
def test_a_second_derivative_beside_an_infinity(outer, infinite):
    args, f = [jnp.ones((3, 8)), jnp.ones((12, 1))], chain(jnp.multiply)
    args[infinite] = args[infinite].at[0].set(np.inf)
    got, want = (jax.jit(outer(grad(g, 1 - infinite), infinite))(*args) for g in (accelerate(f), f))
    assert_rewritten(jax.jit(accelerate(f)), *args)
    assert np.isfinite(want).all()
    assert_same(got, want)


@pytest.mark.parametrize("how", ["min", "max"])
def test_a_nested_gradient_at_a_nan_that_no_id_names(how):
    def total(x):
        return getattr(x.at[np.array([0, 0])], how)(jnp.float32([2, 3])).sum()

    x = jnp.float32([1, np.nan])
    assert_rewritten(accelerate(total), x)
    assert jax.jit(jax.grad(lambda x: jax.value_and_grad(accelerate(total))(x)[0]))(x)[1] == 1
