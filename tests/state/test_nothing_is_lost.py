"""Interrupts, refusals and failures leave Variables whole, and what JAX itself loses is shown beside them."""

import contextlib
import inspect
import os
import signal
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xlaops
from xlaops import IndexedSlices, Variable, nn, sparse, state
from xlaops.errors import InvalidArgumentError, UnimplementedError

STORING = "xlaops._runtime.variables", "xlaops._runtime.functions.program"
JAX_STORING = "ExecuteReplicated.__call__"
IDS, BAD = np.int32([[0, 2]]), np.int32([[0, 7]])


@contextlib.contextmanager
def handled(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def interrupted_at(event, step, number=signal.SIGINT):
    """Sends a real signal at the n-th return from a function. Tells whether `step` had that many."""
    left = event

    def count(frame, kind, _):
        nonlocal left
        code = frame.f_code
        watched = frame.f_globals["__name__"].startswith(STORING) or code.co_qualname == JAX_STORING
        closed = code.co_flags & inspect.CO_GENERATOR  # Python drops an exception in one that it closes.
        if kind.endswith("return") and watched and not closed:
            left -= 1
            if left < 0:
                sys.setprofile(None)
                signal.raise_signal(number)

    with handled(number, signal.default_int_handler):
        try:
            sys.setprofile(count)
            step()
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)
    assert left >= 0, "The signal was swallowed."
    return False


class Counting(nn.rnn_cell.RNNCell):
    state_size = output_size = 1

    def __init__(self, *counters):
        self.counters = counters

    def __call__(self, inputs, state):
        for counter in self.counters:
            counter.assign_add(1.0)
        return inputs, state


def counters(route):
    """Returns a step, and Variables that it always leaves equal."""
    strategy = xlaops.distribute.MirroredStrategy()
    with strategy.scope() if route == "strategy" else contextlib.nullcontext():
        pair = [Variable(0.0, aggregation="only_first_replica") for _ in range(2)]

    def bump(pair=pair):
        for counter in pair:
            counter.assign_add(1.0)

    if route == "optimiser":
        adagrad, one = sparse.Adagrad(Variable([0.0]), 1), IndexedSlices([1.0], [0])
        return lambda: adagrad.apply(one), [adagrad.step, adagrad.accumulator]
    if route == "in a ref":
        jax.tree.leaves(pair)
    compiled, cell, x = xlaops.function(bump), Counting(*pair), jnp.ones((1, 1, 1))
    steps = {
        "eager": (lambda: pair[0].assign_add(1.0), pair[:1]),
        "in a ref": (lambda: pair[0].assign_add(1.0), pair[:1]),
        "tree": (lambda: state.assign(pair, [pair[0] + 1] * 2), pair),
        "gradient": (state.value_and_grad(lambda: pair[0].assign_add(1.0) * 2, pair[0]), pair[:1]),
        "closure": (compiled, pair),
        "argument": (lambda: compiled(pair), pair),
        "call": (lambda: xlaops.stateful_partitioned_call([], bump), pair),
        "rnn": (lambda: nn.dynamic_rnn(cell, x, dtype="float32"), pair),
        "strategy": (lambda: strategy.run(bump), pair),
    }
    return steps[route]


ROUTES = [
    "eager",
    "in a ref",
    "tree",
    "gradient",
    "optimiser",
    "closure",
    "argument",
    "call",
    "rnn",
    "strategy",
]


@pytest.mark.parametrize(
    ("route", "number"), [*((route, signal.SIGINT) for route in ROUTES), ("closure", signal.SIGTERM)]
)
def test_a_signal_at_any_moment_leaves_a_whole_step_or_none(route, number):
    step, variables = counters(route)
    step()
    event, before = 0, 1
    while interrupted_at(event, step, number):
        (now,) = {v.numpy().item() for v in variables}
        assert now in (before, before + 1)
        event, before = event + 1, now
    assert event > 10 and before > 1


def test_ctrl_c_from_outside_during_a_long_write():
    table, ones = Variable(np.zeros(2**20, np.float32)), jnp.ones(2**20)
    step = xlaops.function(lambda ones: table.assign_add(ones).ndim)
    step(ones)
    with handled(signal.SIGINT, signal.default_int_handler):
        for attempt in range(10):
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.003 + attempt / 3000, os.kill, (os.getpid(), signal.SIGINT)).start()
                while True:
                    step(ones) if attempt % 2 else table.assign_add(ones)
            assert np.ptp(table.numpy()) == 0
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_tracing_can_be_interrupted():
    reached = []
    with handled(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        xlaops.function(lambda: (signal.raise_signal(signal.SIGINT), reached.append(1)))()
    assert not reached


def training(how):
    adam, steps = sparse.Adam(Variable(np.ones((4, 2), np.float32)), 0.1), Variable(0)

    def step(ids, adam=adam):
        steps.assign_add(1)
        if how == "prints":
            jax.debug.print("a step")
        adam.apply(IndexedSlices(1.0, np.int32([3])))

        def loss():
            return nn.embedding_bag(adam.table, ids, sparse_gradient=True, bad_indices_policy="ERROR").sum()

        value, gradient = state.value_and_grad(loss, adam.table)()
        adam.apply(gradient)
        return value

    return step, adam, steps


@pytest.mark.parametrize("how", ["closure", "argument", "scan", "prints"])
def test_a_refused_call_changes_nothing(how, capfd):
    step, adam, steps = training(how)
    in_a_scan = xlaops.function(lambda ids: jax.lax.map(step, jnp.stack([IDS, ids])))
    compiled = in_a_scan if how == "scan" else xlaops.function(step)
    extra = [adam] * (how == "argument")
    for done in (1, 2):
        compiled(IDS, *extra)
        before = jax.device_get(state.read((adam, steps)))
        with pytest.raises(InvalidArgumentError, match=r"embedding_bag: ids\[0,1\] = 7 is out") as raised:
            compiled(BAD, *extra)
        jax.tree.map(np.testing.assert_array_equal, state.read((adam, steps)), before)
        assert int(adam.step) == 2 * int(steps) == 2 * done * (1 + (how == "scan"))
    assert isinstance(raised.value, jax.errors.JaxRuntimeError)
    jax.effects_barrier()
    assert capfd.readouterr().out.count("a step") == 4 * (how == "prints")


def test_a_check_of_what_the_call_has_written_and_a_ref_of_the_users():
    position, calls = Variable(0), jax.new_ref(jnp.zeros(()))

    @xlaops.function
    def step(count):
        if count:
            calls[...] += 1
        return xlaops.gather([5, 6, 7], position.assign_add(1), bad_indices_policy="ERROR")

    assert [int(step(count)) for count in (False, True)] == [6, 7] and calls[...] == 1
    with pytest.raises(InvalidArgumentError, match="= 3 is not in"):
        step(False)
    assert int(position) == 2


def test_a_checked_step_does_not_copy_the_table():
    table = Variable(np.zeros((1000, 8), np.float32))
    step = xlaops.function(lambda ids: state.scatter_add(table, ids, 1.0, bad_indices_policy="ERROR").ndim)
    step(IDS)
    address = table._cell.array().unsafe_buffer_pointer()
    step(IDS)
    assert table._cell.array().unsafe_buffer_pointer() == address and table.numpy().sum() == 32


@pytest.mark.parametrize("route", ["own", "before", "after", "argument", "cached"])
def test_a_plain_jit_may_not_check_beside_a_variable(route):
    table = Variable([1.0, 2.0, 3.0])
    check = jax.jit(lambda ids: xlaops.gather([1, 2, 3], ids, bad_indices_policy="ERROR"))
    read = jax.jit(table.value)
    steps = {
        "own": lambda ids: state.scatter_add(table, ids, 1, bad_indices_policy="ERROR").ndim,
        "before": lambda ids: (table.value(), check(ids)),
        "after": lambda ids: (check(ids), table.value()),
        "argument": lambda ids, passed: (check(ids), passed.value()),
        "cached": lambda ids: (check(ids), read()),
    }
    check(IDS), read()
    args = [BAD, table] if route == "argument" else [BAD]
    with pytest.raises(UnimplementedError, match=r"xlaops\.function"):
        jax.jit(steps[route])(*args)
    with pytest.raises(InvalidArgumentError, match="is not in"):
        xlaops.function(steps[route])(*args)
    assert table.numpy().tolist() == [1, 2, 3]


def too_large(x):
    """Needs 2**48 bytes, which no machine can address."""
    return jnp.broadcast_to(x.sum(), (2**23, 2**23))


def out_of_memory(call):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"RESOURCE_EXHAUSTED|Out of memory"):
        jax.block_until_ready(call())


@pytest.mark.parametrize("route", ["closure", "argument", "call", "strategy", "gradient"])
def test_a_variable_that_is_only_read_outlives_running_out_of_memory(route):
    strategy = xlaops.distribute.OneDeviceStrategy("/cpu:0")
    with strategy.scope():
        weights = Variable([1.0, 2.0])
    step = xlaops.function(lambda w=weights: too_large(w.value()))
    calls = {
        "closure": step,
        "argument": lambda: step(weights),
        "call": lambda: xlaops.partitioned_call([weights], lambda w: too_large(w.value())),
        "strategy": lambda: strategy.run(lambda: too_large(weights.value())),
        "gradient": lambda: jax.vjp(xlaops.function(lambda x: too_large(x * weights)), 1.0)[0],
    }
    out_of_memory(calls[route])
    assert weights.assign_add([1, 1]).numpy().tolist() == [2, 3]


@pytest.mark.parametrize("write", [Variable.assign, Variable.assign_add, xlaops.function(Variable.assign)])
def test_the_result_of_a_failed_computation_is_never_written(write):
    weights, slow = Variable(1.0), jnp.ones((500, 500))
    out_of_memory(lambda: write(weights, jax.jit(lambda x: (x.sum(), too_large(x @ x)))(slow)[0]))
    assert float(weights) == 1


def refuse(*_):
    raise ValueError("refused")


@pytest.mark.parametrize("cause", ["callback", "NaN"])
def test_a_function_that_raises_while_it_runs_changes_nothing(cause):
    total = Variable(1.0)

    @xlaops.function
    def step(x):
        total.assign_add(1)
        if cause == "NaN":
            return jnp.sqrt(x)
        return jax.pure_callback(lambda x: refuse() if x < 0 else x, x, x)

    with jax.debug_nans(cause == "NaN"):
        with pytest.raises(Exception, match=r"invalid value \(nan\)" if cause == "NaN" else "refused"):
            step(np.float32(-1))
        assert (float(total), step(np.float32(1)), float(total)) == (1, 1, 2)


def test_jax_loses_a_ref_that_a_failing_jit_only_reads():
    ref, weights = jax.new_ref(jnp.ones(2)), Variable([1.0, 2.0], name="w")
    step = jax.jit(lambda: too_large(ref[...]))
    out_of_memory(step)
    with pytest.raises((RuntimeError, ValueError)):
        ref[...].block_until_ready()
    double = jax.jit(lambda: weights * 2)
    double()
    out_of_memory(jax.jit(lambda: too_large(weights.value())))
    with pytest.raises(UnimplementedError, match=r"'w' is lost.*assign"):
        weights.numpy()
    weights.assign([3, 4])
    assert double().tolist() == [6, 8]


def test_jax_loses_a_ref_to_ctrl_c():
    def is_lost(event):
        ref = jax.new_ref(jnp.ones(2))
        step(ref)
        interrupted_at(event, lambda: step(ref))
        try:
            ref[...].block_until_ready()
        except (RuntimeError, ValueError):
            return True

    step = jax.jit(lambda ref: jax.ref.addupdate(ref, ..., jnp.ones(2)))
    assert any(map(is_lost, range(100)))


def test_jax_loses_what_a_program_updates_in_place_if_memory_runs_out():
    result = []
    step = jax.jit(lambda x: (x + 1, too_large(x)), donate_argnums=0)
    old = jnp.ones(2)
    out_of_memory(lambda: result.extend(step(old)) or result)
    for x in (old, *result):
        with pytest.raises((RuntimeError, ValueError)):
            np.asarray(x)


class Lazy:
    made = None

    def __init__(self, make, use):
        self.make, self.use = make, use

    def step(self):
        self.made = self.make() if self.made is None else self.made
        self.use(self.made)


def test_a_variable_that_a_function_makes_and_keeps_is_refused():
    step = xlaops.function(Lazy(lambda: Variable(0, name="n"), lambda n: n.assign_add(1)).step)
    for _ in range(2):
        with pytest.raises(UnimplementedError, match="'n' is made inside"):
            step()
    scratch = xlaops.function(lambda x: Variable(x).assign_add(x))
    assert [int(scratch(np.int32(2))) for _ in range(2)] == [4, 4]


@pytest.mark.parametrize("jit", [jax.jit, xlaops.function])
def test_an_optimiser_of_a_lasting_table_cannot_be_made_in_a_trace(jit):
    table, one = Variable([0.0]), IndexedSlices([1.0], [0])
    lazy = Lazy(lambda: sparse.Adagrad(table, 1), lambda adagrad: adagrad.apply(one))
    for call in (jit(lazy.step), lambda: jit(lambda t: sparse.Adam(t, 1).apply(one))(table)):
        with pytest.raises(UnimplementedError, match="start afresh"):
            call()
    for _ in range(4):
        lazy.step()
    assert table.numpy() == pytest.approx(-2.784, abs=1e-3)


@pytest.mark.parametrize(
    "inner",
    [
        lambda f: jax.jit(f)(),
        lambda f: xlaops.function(f)(),
        lambda f: jax.checkpoint(f)(),
        lambda f: jax.lax.cond(True, f, f),
        lambda f: jax.lax.fori_loop(0, 2, lambda *_: f(), 0.0),
        lambda f: jax.lax.while_loop(lambda x: x < 1, lambda _: f(), 0.0),
    ],
)
def test_a_scratch_variable_is_not_mistaken_for_a_kept_one(inner):
    @xlaops.function
    def step(x):
        scratch = Variable(x)
        return state.value_and_grad(lambda: scratch * 2, scratch)()[1] + inner(lambda: scratch.value())

    assert step(np.float32(3)) == 5
