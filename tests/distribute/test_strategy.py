"""Strategies on the four CPU devices of one process."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xlaops
from tests.distribute import regression
from tests.support import eager_and_jit
from xlaops import Variable, VariableAggregation, distribute, state
from xlaops.distribute import MirroredStrategy, OneDeviceStrategy, ReduceOp, get_replica_context
from xlaops.errors import InvalidArgumentError, UnimplementedError

CPUS = jax.devices("cpu")
STRATEGIES = {
    "default": distribute.get_strategy,
    "one": lambda: OneDeviceStrategy("CPU:2"),
    "every": MirroredStrategy,
}


@pytest.fixture(params=STRATEGIES)
def any_strategy(request):
    return STRATEGIES[request.param]()


@pytest.fixture
def strategy():
    return MirroredStrategy(CPUS)


def replica_id():
    return get_replica_context().replica_id_in_sync_group


def lists(values):
    return [x.tolist() for x in values]


def test_map_then_reduce(any_strategy):
    with any_strategy.scope():
        doubled = any_strategy.map([jnp.array(i) for i in range(10)], lambda x, y: x * y, 2)
        for how in (VariableAggregation.SUM, ReduceOp.SUM, "sum", "Sum"):
            assert any_strategy.reduce(how, doubled).tolist() == 90
    assert any_strategy.reduce("mean", doubled).tolist() == 9
    assert lists(any_strategy.unwrap(doubled)) == list(range(0, 20, 2))


@pytest.mark.parametrize("how", ["max", VariableAggregation.NONE, None])
def test_an_unknown_reduction_lists_the_choices(strategy, how):
    with pytest.raises(InvalidArgumentError, match="'SUM', 'MEAN', 'ONLY_FIRST_REPLICA'"):
        strategy.reduce(how, 1.0)


@eager_and_jit
def test_training_matches_one_device_step_for_step(any_strategy, wrap):
    data = regression.batches([8] * 7 + [6])
    trainer = regression.Trainer(any_strategy)
    step = wrap(trainer.step)
    with any_strategy.scope():
        losses = [float(step(batch)) for batch in any_strategy.experimental_distribute_dataset(data)]
    expected, weights = regression.by_hand(data)
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    np.testing.assert_allclose(trainer.weights(), weights, rtol=1e-5)
    assert losses[-1] < losses[0] / 4


def test_reads_before_and_after_an_update_are_ordered_under_jit(strategy):
    with strategy.scope():
        variable = Variable(1.0)

    @jax.jit
    def step():
        before = strategy.read_var(variable)
        total = strategy.reduce("sum", strategy.run(lambda: variable * 2), destinations=variable)
        strategy.unwrap(strategy.update(variable, Variable.assign_add, total))
        return before, strategy.read_var(variable)

    assert [lists(step()), lists(step())] == [[1, 9], [9, 81]]


def test_devices():
    pair = MirroredStrategy(["/cpu:3", CPUS[1]])
    ids = pair.experimental_local_results(pair.run(replica_id))
    assert [(int(x), x.device) for x in ids] == [(0, CPUS[3]), (1, CPUS[1])]
    assert OneDeviceStrategy("/device:CPU:2").run(jnp.add, (1, 2)).device == CPUS[2]
    for bad, words in [
        ([], "one or more"),
        (["CPU:0", "/cpu:0"], "different"),
        (["TPU:9"], "no device"),
        ("CPU:0", "list"),
    ]:
        with pytest.raises(InvalidArgumentError, match=words):
            MirroredStrategy(bad)


def test_the_current_strategy_and_replica(strategy):
    default = distribute.get_strategy()
    assert get_replica_context().num_replicas_in_sync == 1
    with strategy.scope(), strategy.scope():
        assert (distribute.get_strategy(), get_replica_context()) == (strategy, None)
        with pytest.raises(InvalidArgumentError, match="another strategy"):
            MirroredStrategy().scope()
    assert distribute.get_strategy() is default
    assert lists(strategy.run(lambda: distribute.get_strategy().num_replicas_in_sync).values) == [4] * 4


def test_collectives(strategy):
    def step(scale, *, label):
        context, own = get_replica_context(), jnp.stack([replica_id(), 10]) * scale
        sums = context.all_reduce(ReduceOp.SUM, {label: own})
        first = context.all_reduce("only_first_replica", own == 0)
        return own, sums, context.all_reduce("mean", own), first, context.all_gather(own[None], axis=1)

    own, *shared = strategy.run(step, (2,), {"label": "a"})
    for sums, mean, first, gathered in strategy.unwrap(shared):
        assert lists([sums["a"], mean, first]) == [[12, 80], [3, 20], [True, False]]
        assert gathered.tolist() == [[0, 20, 2, 20, 4, 20, 6, 20]]
    assert strategy.gather(own, 0).tolist() == [0, 20, 2, 20, 4, 20, 6, 20]
    assert lists(strategy.reduce(how, own, axis=-1) for how in ("sum", "mean")) == [92, 11.5]
    assert strategy.reduce("only_first_replica", own, destinations="CPU:3").devices() == {CPUS[3]}
    assert lists(strategy.unwrap(strategy.broadcast([1, 2]))) == [[1, 2]] * 4


def test_each_replica_gets_its_own_gradient(strategy):
    with strategy.scope():
        variable = Variable(3.0)

    def step(argument):
        x = replica_id().astype(np.float32)
        slope = jax.grad(lambda w: w * w * x)
        return slope(variable.value()), slope(argument), slope(3.0)

    gradients = strategy.run(step, (jnp.float32(3),))
    assert [lists(g.values) for g in gradients] == [[0, 6, 12, 18]] * 3
    assert lists(strategy.reduce("sum", gradients)) == [36] * 3


def test_gradients_through_run(strategy):
    with strategy.scope():
        variable = Variable(3.0)

    def total(scale):
        return strategy.reduce(
            "sum", strategy.run(lambda s: variable * s * replica_id().astype(s.dtype), (scale,))
        )

    assert float(jax.grad(total)(jnp.float32(2))) == 18
    assert float(state.value_and_grad(total, variable)(jnp.float32(2))[1]) == 12


def test_sparse_gradients_reduce_to_slices(strategy):
    with strategy.scope():
        table = Variable([1.0, 2.0, 3.0])

    def step(ids):
        rows = state.Lookup(table, ids)
        gradient = state.value_and_grad(lambda: (rows * rows).sum(), rows)()[1]
        return gradient, get_replica_context().all_reduce("mean", gradient).to_dense()

    (ids,) = strategy.experimental_distribute_dataset([np.array([2, 0, 2])])
    gradient, mean = strategy.run(step, (ids,))
    np.testing.assert_allclose(mean.values, [[2 / 3, 0, 4]] * 3, rtol=1e-6)
    assert table.scatter_sub(strategy.reduce("sum", gradient)).numpy().tolist() == [-1, 2, -9]


@pytest.mark.parametrize("size", [0, 1, 3, 6, 7, 8])
def test_every_example_of_an_uneven_batch_counts_once(strategy, size):
    x = np.arange(1.0, size + 1)
    with strategy.scope():
        total = Variable(0.0, aggregation="sum")

    def step(batch):
        total.assign_add(batch["x"].sum())
        return (
            batch["x"],
            xlaops.nn.compute_average_loss(batch["x"]),
            get_replica_context().all_gather(batch["x"], 0),
        )

    (batch,) = strategy.experimental_distribute_dataset(iter([{"x": x}]))
    same, loss, gathered = strategy.run(step, (batch,))
    assert strategy.gather(same, 0).tolist() == gathered.values[0].tolist() == x.tolist()
    assert float(total) == float(strategy.reduce("sum", same, 0)) == x.sum()
    assert float(strategy.reduce("sum", loss)) == pytest.approx(x.mean() if size else 0, rel=1e-6)


def test_a_dataset_can_be_iterated_again_and_takes_jax_arrays(strategy):
    dataset = strategy.experimental_distribute_dataset([[jnp.arange(4), np.arange(4) * 2]])
    for _ in range(2):
        assert [lists(pair) for pair in strategy.unwrap(next(iter(dataset)))] == [
            [[i], [2 * i]] for i in range(4)
        ]


def test_compute_average_loss():
    loss = xlaops.nn.compute_average_loss
    assert float(loss([[1.0, 2.0], [3.0, 4.0]], [2, 0])) == 3
    assert float(loss([1.0, 2.0], [[2.0], [1.0]], 8)) == 0.5
    assert float(loss(np.ones(1000, jnp.bfloat16))) == 1
    assert float(jax.jit(loss)(jnp.ones(2), None, 0)) == 0
    for arguments in [([1],), ([1.0], [1, 2]), ([1.0], None, -1), ([1.0], None, 1.5), (1.0,)]:
        with pytest.raises(InvalidArgumentError, match="compute_average_loss"):
            loss(*arguments)


def test_a_mirrored_scatter_outside_run_reaches_every_copy():
    pair = MirroredStrategy(["CPU:0", "CPU:1"])
    with pair.scope():
        variable = Variable([1, 6])
    variable.scatter_max(xlaops.IndexedSlices([4, 2], [0, 1]))
    assert lists(pair.unwrap(variable)) == [[4, 6], [4, 6]]


@pytest.mark.parametrize(
    ("aggregation", "assigned", "scattered"),
    [("SUM", 6, [4, 6]), ("MEAN", 1.5, [1, 1.5]), ("ONLY_FIRST_REPLICA", 0, [1, 0])],
)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_writes_inside_run_combine(strategy, aggregation, assigned, scattered, dtype):
    with strategy.scope():
        scalar, table = (Variable(x, dtype=dtype, aggregation=aggregation) for x in (9.0, [0.0, 0.0]))

    def step():
        x = (replica_id() + 1).astype(dtype)
        state.scatter_add(table, replica_id() % 2, x)
        return scalar.assign(x).assign_sub(1.0)

    assert lists(strategy.run(step).values) == lists(strategy.unwrap(scalar)) == [assigned] * 4
    assert lists(strategy.unwrap(table)) == [scattered] * 4


def test_writes_from_inner_jits_and_loops(strategy):
    with strategy.scope():
        count = Variable(0, aggregation="sum")
    bump = jax.jit(lambda v=count: v.assign_add(1, read_value=False))
    bump()

    def closing_over():
        lax.fori_loop(0, 2, lambda i, _: bump(), None)

    def step(variable):
        bump(variable)

    strategy.run(closing_over)
    jax.jit(lambda: strategy.run(closing_over))()
    strategy.run(step, (count,))
    jax.jit(lambda v: strategy.run(step, (v,)))(count)
    bump()
    assert lists(strategy.unwrap(count)) == [26] * 4


def test_run_takes_random_keys_and_works_with_jit_disabled(strategy):
    with strategy.scope():
        steps = Variable(0, aggregation="only_first_replica")

    def step(key):
        steps.assign_add(1)
        return jax.random.key_data(key)

    with jax.disable_jit():
        assert lists(strategy.run(step, (jax.random.key(5),)).values) == [[0, 5]] * 4
    assert int(steps) == 1


def test_one_device_needs_no_aggregation():
    one = OneDeviceStrategy("CPU:1")
    with one.scope():
        variable = Variable([1, 2])
    assert one.run(lambda: state.scatter_max(variable, [0], 5)).tolist() == [5, 2]


@pytest.mark.parametrize(
    ("aggregation", "write", "words"),
    [
        ("NONE", lambda v: v.assign_add([1, 1]), "aggregation NONE"),
        ("NONE", lambda v: state.scatter_add(v, [0], 1), "aggregation NONE"),
        ("MEAN", lambda v: v.assign([1, 1]), "cannot hold a MEAN"),
        ("SUM", lambda v: state.scatter_max(v, [0], 9), "all_gather the indices"),
        ("SUM", lambda v: Variable(1), r"in scope\(\)"),
        ("SUM", lambda v: distribute.get_strategy().reduce("sum", 1), "all_reduce"),
        ("SUM", lambda v: 1 // 0, "by zero"),
    ],
)
def test_an_exception_reaches_the_caller_and_changes_nothing(strategy, aggregation, write, words):
    with strategy.scope():
        earlier, variable = Variable(0, aggregation="sum"), Variable([1, 2], aggregation=aggregation)
    with pytest.raises((xlaops.errors.OpError, ZeroDivisionError), match=words):
        strategy.run(lambda: (earlier.assign_add(1), write(variable)))
    assert (int(earlier), variable.numpy().tolist(), get_replica_context().num_replicas_in_sync) == (
        0,
        [1, 2],
        1,
    )


def test_a_failure_while_running_changes_nothing(strategy):
    with strategy.scope():
        steps, table = (
            Variable(0, aggregation="only_first_replica"),
            Variable([0, 0, 0, 0], aggregation="sum"),
        )

    def step(offset):
        steps.assign_add(1)
        state.scatter_add(table, replica_id() + offset, 1, bad_indices_policy="ERROR")

    with pytest.raises(InvalidArgumentError, match=r"= 4 is not in \[0, 4\)"):
        strategy.run(step, (1,))
    assert (int(steps), table.numpy().tolist()) == (0, [0] * 4)
    strategy.run(step, (0,))
    assert (int(steps), table.numpy().tolist()) == (1, [1] * 4)


def test_one_replica_failing_an_op_does_not_strand_the_others(strategy):
    def step():
        row = xlaops.gather([1, 2, 3], replica_id(), bad_indices_policy="ERROR")
        return get_replica_context().all_reduce("sum", row)

    with pytest.raises(InvalidArgumentError, match=r"gather: indices = 3 is not in \[0, 3\)"):
        strategy.run(step)


def test_repeated_runs_are_one_program_compiled_once(strategy, caplog):
    with strategy.scope():
        total = Variable(0.0, aggregation="sum")
    traces = []

    def step(x, rate, variable):
        traces.append(x)
        variable.assign_add(x.sum() * rate)

    first, *rest = strategy.experimental_distribute_dataset(np.ones((3, 8), np.float32))
    with jax.log_compiles():
        strategy.run(step, (first, 1.0, total))
        assert "Compiling jit(run_replicas)" in caplog.text
        caplog.clear()
        for rate, batch in enumerate(rest, 2):
            strategy.run(step, (batch, float(rate), total))
        assert "Compiling" not in caplog.text
    assert (len(traces), float(total)) == (1, 48)


def test_scatters_inside_run_are_in_place(strategy):
    with strategy.scope():
        table = Variable(np.zeros((50_000, 4), np.float32), aggregation="sum")

    def step():
        state.scatter_add(table, replica_id(), table.sparse_read(replica_id()) + 1)

    assert jax.jit(lambda: strategy.run(step)).lower().compile().memory_analysis().temp_size_in_bytes < 10_000


def test_misuse(strategy):
    outside, ids = Variable(1.0), strategy.run(replica_id)
    with strategy.scope():
        inside = Variable(0, aggregation="sum")
    for misuse, words in [
        (lambda: strategy.run(lambda: outside + 1), r"inside `with strategy\.scope"),
        (lambda: strategy.run(jnp.sum, jnp.ones(2)), r"args=\(x,\)"),
        (lambda: strategy.reduce("sum", 1.0), "could count once"),
        (lambda: strategy.reduce("sum", ids, axis=0), "rank 0"),
        (lambda: strategy.update(inside, Variable.assign, ids), "would diverge"),
        (lambda: strategy.read_var(1.0), "must be an xlaops.Variable"),
        (lambda: MirroredStrategy(["CPU:0", "CPU:1"]).run(jnp.sum, (ids,)), "2 replicas"),
        (lambda: strategy.map([[1, 2], [3]], jnp.sum), "same structure"),
        (lambda: strategy.map([np.ones(1), np.ones(2)], jnp.sum), "agree in shape"),
        (
            lambda: list(strategy.experimental_distribute_dataset([(np.ones(4), np.ones(8))])),
            "first dimension",
        ),
        (lambda: np.asarray(ids), r"reduce\(\) or gather"),
    ]:
        with pytest.raises(InvalidArgumentError, match=words):
            misuse()
    with (
        jax.set_mesh(jax.make_mesh((4,), ("x",), devices=CPUS)),
        pytest.raises(InvalidArgumentError, match="mesh of its own"),
    ):
        strategy.run(replica_id)
    with pytest.raises(UnimplementedError, match="cannot write"):
        strategy.map([1, 2], inside.assign_add)
