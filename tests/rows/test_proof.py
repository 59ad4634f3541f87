"""What the proof accepts gives the same on some rows as on all, and what mixes rows is not accepted."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.rows.functions import APART, MIXING, draw
from tests.support import SEEDS, assert_all_close
from xlaops._jaxpr.by_rows.flow import Along, MixesRowsError, RowFlow
from xlaops._jaxpr.by_rows.replay import Replay, Selection

ROWS = Along(0, 0)


def on_some_rows(function, x, w, ids):
    """Padding holds NaN, which must stay where it is."""
    flow = RowFlow(jax.make_jaxpr(function)(x, w), {0: 0})
    rows = jnp.where((ids >= 0)[:, None], x[ids], np.nan)
    replay = Replay(
        flow, {0: rows, 1: w}, {0: Selection(ids, ids >= 0, lambda whole: jnp.asarray(whole)[ids])}
    )
    tasks = flow.tasks([ROWS])
    if any(task.is_total for task in tasks):
        raise MixesRowsError("A total needs all the rows.")
    replay.run(tasks)
    return replay.value(flow.outputs[0], ROWS)


def check(function, rng, count):
    x, w = rng.standard_normal((count, 4), np.float32), rng.standard_normal((4, 4), np.float32)
    ids = np.int32([count - 1, -1, 0, count // 2, -1, count - 1])
    got, want = jax.jit(lambda x, w, ids: (on_some_rows(function, x, w, ids), function(x, w)))(x, w, ids)
    assert_all_close(np.asarray(got)[ids >= 0], np.asarray(want)[ids[ids >= 0]], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", APART)
def test_a_step_that_keeps_rows_apart(name):
    check(APART[name], np.random.default_rng(0), 4 if len(name) % 2 else 7)  # 4 is also the width.


@pytest.mark.parametrize("count", [2, 4, 7])
@pytest.mark.parametrize("name", MIXING)
def test_a_step_that_mixes_rows(name, count):
    with pytest.raises(MixesRowsError):
        check(MIXING[name], np.random.default_rng(0), count)


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_functions(seed):
    rng = np.random.default_rng(seed)
    check(draw(rng, 5)[0], rng, rng.choice([2, 4, 8, 9]))
    with pytest.raises(MixesRowsError):
        check(draw(rng, 3, mixing=True)[0], rng, rng.choice([2, 4, 8, 9]))


def test_a_long_program_needs_no_deep_recursion():
    def function(x, w):
        scale = jnp.ones_like(x)
        for _ in range(1500):
            scale = jax.lax.neg(scale)
        return x * scale

    x = jax.ShapeDtypeStruct((9, 4), np.float32)
    assert len(RowFlow(jax.make_jaxpr(function)(x, x), {0: 0}).tasks([ROWS])) > 1500
