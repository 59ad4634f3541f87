"""A Variable as a value, in threads and under JAX's transformations."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xlaops
from xlaops import Variable, state
from xlaops.errors import InvalidArgumentError, UnimplementedError


@pytest.fixture(params=["fresh", "seen by jit"])
def make(request):
    """Makes Variables in each of their two forms of storage."""

    def build(*args, **kwargs):
        variable = Variable(*args, **kwargs)
        if request.param != "fresh":
            jax.eval_shape(lambda: variable.value())
        return variable

    return build


def test_construction():
    variable = Variable(lambda: [1, 2], dtype=np.float16, name="w", aggregation="mean")
    assert (variable.shape, variable.dtype, variable.ndim, variable.size) == ((2,), np.float16, 1, 2)
    assert (variable.name, variable.trainable, variable.aggregation.name) == ("w", True, "MEAN")
    assert "'w' shape=(2,) dtype=float16 value=[1., 2.]" in repr(variable)
    assert not Variable(1).trainable
    assert Variable(np.zeros(1), dtype=np.float64).dtype == np.float32
    assert not Variable(jnp.asarray(1.0)).value().weak_type
    assert Variable([], dtype=bytes).dtype == object


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "initial_value must be"),
        ({"initial_value": [0.5], "dtype": np.int32}, "fractions"),
        ({"initial_value": 1, "dtype": "no such"}, "dtype must be"),
        ({"initial_value": 1, "aggregation": "max"}, "'SUM', 'MEAN', 'ONLY_FIRST_REPLICA'"),
        ({"initial_value": 1, "trainable": "yes"}, "trainable must be True or False"),
        ({"initial_value": 1, "name": 3}, "name must be a string"),
    ],
)
def test_bad_construction(arguments, words):
    with pytest.raises(InvalidArgumentError, match=words):
        Variable(**arguments)


def test_assignments(make):
    variable = make([1.0, 2.0])
    assert variable.assign([5, 6]) is variable
    assert variable.assign_add(jnp.ones(2), read_value=False) is None
    variable.assign_sub(np.array([0.5, 0.0])).assign_add(variable)
    assert variable.read_value().tolist() == [11, 14]
    for bad, words in [([1.0], "must have the shape"), (1.0, "broadcast"), (jnp.ones(2, int), "dtype int32")]:
        with pytest.raises(InvalidArgumentError, match=words):
            variable.assign(bad)
    with pytest.raises(InvalidArgumentError, match="does not index"):
        variable.scatter_nd_add([[0], [2]], [1.0, 1.0])
    assert variable.numpy().tolist() == [11, 14]


def test_nothing_is_aliased(make):
    host, device = np.ones(4096, np.float32), jnp.ones(4096)
    from_host, from_device = make(host), make(device)
    host[:] = 2
    before, on_host = from_host.value(), from_host.numpy()
    on_host[:] = 9
    from_host.assign_add(host)
    host[:] = 4
    from_device.assign(device).assign_add(device)
    from_device.value().delete()
    assert [set(np.asarray(x)) for x in (before, from_host, device, from_device)] == [{1}, {3}, {1}, {2}]


def test_string_variables_copy_too():
    host = np.array([b"a", b"b"], object)
    words = Variable(host)
    host[0] = words.value()[1] = b"changed"
    assert words.numpy().tolist() == [b"a", b"b"]
    assert xlaops.gather(words.assign(["c", "d"]), [1]).tolist() == [b"d"]
    assert Variable("one").assign("two").numpy().tolist() == b"two"


def test_stands_in_for_an_array():
    v = Variable([1.0, 2.0])
    results = [v + v, 1 - v, np.float32([2, 2]) * v, jnp.ones(2) / v, -v, v**2, jnp.square(v), v > 1, v == v]
    assert [x.tolist() for x in results] == [
        [2, 4], [0, -1], [2, 4], [1, 0.5], [-1, -2], [1, 4], [1, 4], [False, True], [True, True],
    ]  # fmt: skip
    assert (float(v @ v), float(v[1]), len(v), [float(x) for x in v]) == (5, 2, 2, [1, 2])
    assert xlaops.tensor_scatter_nd_add(v, [[0], [0]], v).tolist() == [4, 2]
    assert {v: 1}[v] == 1
    with pytest.raises(UnimplementedError, match="assign_add"):
        v += 1
    with pytest.raises(UnimplementedError, match="scatter"):
        v[0] = 1


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("value", [np.array([1.5], jnp.bfloat16), np.array([b"a"], object)])
def test_copies_are_independent(clone, value):
    original = Variable(value, False, name="w", aggregation="sum")
    twin = clone(original)
    original.assign(value + value)
    assert (twin.numpy().tolist(), twin.dtype) == (value.tolist(), value.dtype)
    assert (twin.name, twin.trainable, twin.aggregation.name) == ("w", False, "SUM")


def test_threads_lose_nothing(make):
    variable = make([0, 0])

    def work(worker):
        for i in range(50):
            variable.scatter_nd_add([[0]], [1]).assign_add([0, 2])
            assert variable.value().shape == (2,)
            if (worker, i) == (0, 25):
                jax.eval_shape(lambda v: v.value(), variable)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert variable.numpy().tolist() == [200, 400]


def test_arguments_on_another_device_come_to_the_variable(make):
    home, away = jax.devices("cpu")[1:3]
    with xlaops.device(home):
        variable = make([1.0])
    variable.assign_add(jax.device_put(jnp.ones(1), away))
    assert (variable.value().devices(), variable.numpy().tolist()) == ({home}, [2])


def test_under_a_mesh_new_variables_are_replicated_and_old_ones_stay(make):
    old = make([1.0])
    with jax.set_mesh(jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))):
        new = make([2.0])
        jax.jit(lambda: new.assign_add(new, read_value=False))()
        assert (old.assign_add(new).numpy().tolist(), new.numpy().tolist()) == ([5], [4])
    assert (len(old.sharding.device_set), len(new.sharding.device_set)) == (1, 4)


def test_debugging_modes_keep_the_value(make):
    variable = make([np.inf])
    with jax.debug_nans():
        variable.assign_sub([np.inf])
    assert np.isnan(variable.numpy()).all()
    with jax.disable_jit():
        assert state.scatter_add(variable.assign([1.0]), [0, 0], 2.0).numpy().tolist() == [5]


def test_jit_and_eager_code_see_each_others_writes():
    total = Variable(1.0)

    @jax.jit
    def step(x):
        before = total.value()
        total.assign_add(x)
        lax.scan(lambda _, y: (None, total.assign_add(y, read_value=False)), None, jnp.ones(2))
        lax.cond(x > 5, lambda: total.assign_add(100, read_value=False), lambda: None)
        return before, total.value()

    assert [float(x) for x in step(2.0)] == [1, 5]
    total.assign(10)
    assert [float(x) for x in step(6.0)] == [10, 118]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
@pytest.mark.parametrize("passed_in", [False, True])
def test_updates_inside_jit_are_in_place(dtype, passed_in):
    table = Variable(np.zeros((100_000, 8), dtype))

    @jax.jit
    def step(ids, rows, target=table):
        state.scatter_add(target, ids, rows + target.sparse_read(ids))

    arguments = (np.array([7, 7]), np.ones((2, 8), dtype), *((table,) if passed_in else ()))
    memory = step.lower(*arguments).compile().memory_analysis()
    assert memory.alias_size_in_bytes == table.size * table.dtype.itemsize
    assert memory.temp_size_in_bytes < 10_000
    step(*arguments)
    assert table.sparse_read([7, 8])[:, 0].tolist() == [2, 0]


def test_a_write_happens_once_under_grad_and_checkpoint_and_has_no_gradient():
    seen = Variable(0.0)

    def f(x):
        seen.assign_add(x)
        return x * seen

    assert (float(jax.grad(jax.checkpoint(f))(2.0)), float(seen)) == (2, 2)
    assert (float(jax.jit(jax.grad(f))(1.0)), float(seen)) == (3, 3)


def test_a_variable_made_inside_jit_lives_for_one_call():
    leaked = []

    @jax.jit
    def f(x):
        leaked.append(Variable(1.0))
        return leaked[-1].assign_add(x).value()

    assert [float(f(2.0)), float(f(2.0))] == [3, 3]
    with pytest.raises(UnimplementedError, match="create it outside"):
        leaked[0].assign(0.0)


def test_vmap_reads_a_shared_variable_and_writes_a_mapped_one():
    variable = Variable([1.0, 2.0])
    assert jax.vmap(variable.sparse_read)(jnp.array([1, 0])).tolist() == [2, 1]
    jax.vmap(lambda v, x: v.assign_add(x, read_value=False))(variable, jnp.array([10.0, 20.0]))
    assert variable.numpy().tolist() == [11, 22]


def _in_shard_map(v):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("x",))
    write = jax.shard_map(
        lambda x: v.assign_add(x, read_value=False), mesh=mesh, in_specs=jax.P("x"), out_specs=None
    )
    return jax.jit(write)(jnp.ones(8))


def _with_optax(v):
    return pytest.importorskip("optax").adam(0.1).init({"w": v})


@pytest.mark.parametrize(
    ("misuse", "way_out"),
    [
        (lambda v: jax.vmap(lambda x: v.assign(x).ndim)(jnp.ones((3, 2))), "in one scatter"),
        (lambda v: jax.jit(jax.vmap(lambda x: v.assign(x).ndim))(jnp.ones((3, 2))), "in one scatter"),
        (_in_shard_map, r"use a strategy's run\(\)"),
        (lambda v: jax.export.export(jax.jit(lambda: v + 1))(), "xlaops.state.read"),
        (lambda v: jax.export.export(jax.jit(lambda x: v.assign(x).ndim))(jnp.ones(2)), "xlaops.state.read"),
        (lambda v: jax.jit(lambda: v.numpy())(), r"Use value\(\)"),
        (lambda v: jax.tree.map(lambda x: jnp.zeros(x.shape), v), "xlaops.state.read"),
        (_with_optax, "xlaops.state.read"),
    ],
)
def test_what_jax_cannot_do_names_the_way_out(misuse, way_out):
    variable = Variable([1.0, 2.0])
    with pytest.raises(UnimplementedError, match=way_out):
        misuse(variable)
    assert variable.numpy().tolist() == [1, 2]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda v: jax.jit(lambda: v.assign_add(v))(),
        lambda v: jax.jit(lambda u: {"a": u})(v),
        lambda v: lax.scan(lambda u, _: (u, None), v, length=2),
    ],
)
def test_jax_refuses_to_return_a_variable_and_quotes_the_way_out(misuse):
    variable = Variable([1.0, 2.0])
    with pytest.raises(ValueError, match=r"close over it, and return or save its value\(\)"):
        misuse(variable)
    assert variable.numpy().tolist() == [1, 2]


def test_differentiating_against_a_variable_is_refused():
    # Newer versions of JAX refuse it themselves, before any of our code runs.
    with pytest.raises((UnimplementedError, TypeError), match=r"state\.value_and_grad|Ref-typed argument"):
        jax.grad(lambda v: (v * v).sum())(Variable([1.0]))
