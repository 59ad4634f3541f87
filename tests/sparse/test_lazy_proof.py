"""Under `sparse.lazy`, the touched rows never pass for the table: a step is the dense one, or refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

from tests.rows.functions import draw
from tests.support import SEEDS, assert_all_close
from xlaops import IndexedSlices, sparse
from xlaops.errors import InvalidArgumentError

RNG = np.random.default_rng(0)
PARAMS = {"table": RNG.standard_normal((9, 4), np.float32), "dense": RNG.standard_normal((4, 4), np.float32)}
IDS, TOUCHED = np.array([7, 2, -1, 7, 1]), np.isin(np.arange(9), [1, 2, 7])[:, None]
SGD = optax.sgd(1.0)


@pytest.fixture(autouse=True)
def _standard_promotion():
    with jax.numpy_dtype_promotion("standard"):  # Optax needs it.
        yield


def of_table(change):
    """Returns a transformation that applies `change(gradient, table, dense)` to the table's gradient."""
    return optax.stateless(lambda g, p: g | {"table": change(g["table"], p["table"], p["dense"])})


def assert_steps_as_dense(*parts, steps=2):
    """The dense steps have zeros in the other rows, of the gradient and of each part's update."""
    optimiser, masked = sparse.lazy(optax.chain(*parts)), of_table(lambda g, *_: jnp.where(TOUCHED, g, 0))
    dense = optax.chain(*(x for part in parts for x in (part, masked)))
    got, want, ours, theirs = PARAMS, PARAMS, optimiser.init(PARAMS), dense.init(PARAMS)
    update, rng = jax.jit(dense.update), np.random.default_rng(1)
    for _ in range(steps):
        rows, other = rng.standard_normal((5, 4), np.float32), rng.standard_normal((4, 4), np.float32)
        got, ours = optimiser.step(got, {"table": IndexedSlices(rows, IDS), "dense": other}, ours)
        summed = (np.arange(9)[:, None] == IDS).astype(np.float32) @ rows
        changes, theirs = update({"table": summed, "dense": other}, theirs, want)
        want = jax.tree.map(np.add, want, changes)
    assert_all_close(got, want, rtol=1e-4, atol=1e-5)
    assert (got["table"] == PARAMS["table"])[~TOUCHED[:, 0]].all()


def refusal(transformation):
    optimiser = sparse.lazy(transformation)
    gradients = PARAMS | {"table": IndexedSlices(PARAMS["table"][:5], IDS)}
    with pytest.raises(InvalidArgumentError, match="cannot work by rows") as caught:
        optimiser.step(PARAMS, gradients, optimiser.init(PARAMS))
    return str(caught.value)


OPTIMISERS = [
    *("adabelief", "adadelta", "adagrad", "adam", "adamax", "adamaxw", "adamw", "adan", "amsgrad", "lion"),
    *("nadam", "nadamw", "noisy_sgd", "novograd", "optimistic_gradient_descent", "radam", "rmsprop", "rprop"),
    *("sign_sgd", "yogi", "acprop", "ademamix", "adopt", "cocob", "schedule_free_adamw", "schedule_free_sgd"),
]


@pytest.mark.crossing(5)
@pytest.mark.parametrize("name", OPTIMISERS)
def test_optaxs_optimisers(name):
    build = getattr(optax, name, None) or getattr(contrib, name)
    assert_steps_as_dense(build(learning_rate=0.1, **({"key": 0} if name == "noisy_sgd" else {})))


WHOLE_TABLE_MATTERS = {
    "a mask by size": [optax.add_decayed_weights(0.5, lambda p: jax.tree.map(lambda x: x.size > 30, p)), SGD],
    "a rate for each row": [of_table(lambda g, *_: g * jnp.arange(len(g))[:, None] / len(g))],
    "a frozen row, by a mask": [of_table(lambda g, *_: jnp.where(jnp.arange(len(g))[:, None] == 1, 0, g))],
    "a mean": [optax.clip_by_block_rms(0.1), SGD],
    "noise, then a norm": [optax.add_noise(1.0, 0.0, 0), optax.clip_by_global_norm(1.0)],
    "a quotient of zeros, then a norm": [contrib.cocob(), optax.clip_by_global_norm(0.01)],
}


@pytest.mark.parametrize("name", WHOLE_TABLE_MATTERS)
def test_what_reads_the_shape_or_a_norm_of_updates(name):
    assert_steps_as_dense(*WHOLE_TABLE_MATTERS[name])


def test_the_spare_slots_of_duplicates_have_no_share_in_a_norm():
    optimiser = sparse.lazy(optax.chain(optax.add_noise(1.0, 0.0, 0), optax.clip_by_global_norm(1.0)))
    table, rows = jnp.zeros((200, 64)), IndexedSlices(jnp.zeros((100, 64)), np.full(100, 3))
    assert_all_close(jnp.linalg.norm(optimiser.step(table, rows, optimiser.init(table))[0][3]), 1, rtol=1e-5)


REFUSED = {
    "a frozen row": (of_table(lambda g, *_: g.at[0].set(0)), "scatter"),
    "lamb": (optax.lamb(0.1), "needs the rows of params['table']"),
    "lars": (optax.lars(0.1), "needs the rows of"),
    "adaptive_grad_clip": (optax.adaptive_grad_clip(0.1), "needs the rows of"),
    "sam": (contrib.sam(SGD, SGD), "later step"),
    "adafactor": (optax.adafactor(0.1), "needs the rows of"),
    "sm3": (optax.sm3(0.1), "multi_transform"),
    "MultiSteps": (optax.MultiSteps(SGD, 2), "later step"),
    "apply_every": (optax.apply_every(2), "later step"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_work_by_rows_is_refused(name):
    transformation, words = REFUSED[name]
    assert words in refusal(transformation)


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_transformations(seed):
    function, names = draw(np.random.default_rng(seed), mixing=seed % 3 == 0)
    transformation = of_table(lambda gradient, table, dense: function(gradient + table, dense))
    if seed % 3:
        assert_steps_as_dense(transformation, steps=1)
    else:
        assert "multi_transform" in refusal(transformation), names


def test_a_frozen_table_needs_no_memory():
    optimiser = sparse.lazy(optax.chain(optax.set_to_zero(), optax.clip_by_global_norm(1.0), optax.adam(0.1)))
    table, rows = jax.ShapeDtypeStruct((100_000, 4), np.float32), IndexedSlices(PARAMS["table"][:5], IDS)
    step = jax.jit(optimiser.step, donate_argnums=(0, 2))
    memory = step.lower(table, rows, jax.eval_shape(optimiser.init, table)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 100_000
