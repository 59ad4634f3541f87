"""Device scopes."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xlaops
import xlaops.testing
from xlaops.errors import InvalidArgumentError, UnimplementedError
from xlaops.testing import run_in_eager_and_xla_modes


def cpu(number):
    return jax.devices("cpu")[number]


def where_ops_run():
    return xlaops.gather([1, 2], [0]).device


@pytest.mark.parametrize(
    ("name", "number"),
    [
        ("/cpu:1", 1),
        ("CPU:2", 2),
        ("/device:CPU:3", 3),
        ("cpu", 0),
        ("/job:localhost/task:0/device:CPU:1", 1),
    ],
)
def test_names(name, number):
    with xlaops.device(name):
        assert where_ops_run() == cpu(number)


def test_scopes_nest_and_unwind():
    default = where_ops_run()
    with xlaops.device(cpu(1)):
        with pytest.raises(KeyError), xlaops.device("/cpu:2"):
            assert where_ops_run() == cpu(2)
            raise KeyError
        with xlaops.device(None):
            assert where_ops_run() == default
        with xlaops.device(""):
            assert where_ops_run() == cpu(1)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            assert pool.submit(where_ops_run).result() == default
        assert jnp.ones(1).device == xlaops.Variable(1).value().device == cpu(1)
    assert where_ops_run() == default


OPS = {
    "scatter_nd": lambda x: xlaops.scatter_nd([[0], [0]], x, [1, 4, 1]),
    "tensor_scatter": lambda x: xlaops.tensor_scatter_nd_max(x, [[0, 1, 0]], [5.0]),
    "gather_nd": lambda x: xlaops.gather_nd(x, [[1, 2]]),
    "embedding": lambda x: xlaops.nn.embedding_lookup(x, [1], max_norm=1.0),
    "segment": lambda x: xlaops.math.segment_mean(x, [0, 0]),
    "softmax": lambda x: xlaops.math.unsorted_segment_softmax(x, [0, 0], 1),
    "max_pool": lambda x: xlaops.nn.max_pool1d(x, 2, 2, "VALID"),
    "avg_pool": lambda x: xlaops.nn.avg_pool1d(x, 2, 2, "VALID"),
    "adaptive": lambda x: xlaops.nn.adaptive_avg_pool(x, 3),
    "function": xlaops.function(lambda x: xlaops.gather(x, [0]) + 1),
    "eager_function": xlaops.function(lambda x: x + 1, jit_compile=False),
    "call": lambda x: xlaops.partitioned_call([x], jnp.sin)[0],
    "tensor_array": lambda x: xlaops.TensorArray("float32", 2).write(1, x).stack(),
}


@pytest.mark.parametrize("name", OPS)
@run_in_eager_and_xla_modes
def test_every_family_follows_the_scope(name):
    x = jax.device_put(np.ones((2, 4, 1), np.float32), cpu(1))
    with xlaops.device("/cpu:2"):
        assert OPS[name](x).devices() == {cpu(2)}


def test_gradients_and_batches_cross_devices():
    def f(x):
        with xlaops.device("/cpu:2"):
            y = xlaops.gather(x, [1, 1])
        with xlaops.device("/cpu:3"):
            return xlaops.function(lambda y: xlaops.gather(y * y, [0, 1]).sum())(y)

    x = jax.device_put(np.float32([2, 3]), cpu(1))
    value, grad = jax.value_and_grad(f)(x)
    assert (value, value.device, grad.tolist(), grad.device) == (18, cpu(3), [0, 12], cpu(1))
    assert jax.vmap(f)(x[None]).device == cpu(3)


@pytest.mark.parametrize("compiler", [jax.jit, xlaops.function, lambda f: lambda x: jax.lax.map(f, x[None])])
def test_a_program_cannot_move_a_part_of_itself(compiler):
    def f(x):
        with xlaops.device("/cpu:1"):
            return xlaops.gather(x, 0)

    with xlaops.device("/cpu:1"):
        assert compiler(f)(np.ones(2)).device == cpu(1)
    with pytest.raises(UnimplementedError, match="XLA cannot move a computation"):
        compiler(f)(np.ones(2))


def test_a_plain_jit_in_a_scope_does_not_run_elsewhere():
    x = jax.device_put(np.ones(2), cpu(1))
    with xlaops.device("/cpu:2"), pytest.raises(ValueError, match="incompatible devices"):
        jax.jit(lambda x: xlaops.gather(x, 0))(x)


def test_a_variable_on_another_device_is_explained():
    with xlaops.device("/cpu:1"):
        v = xlaops.Variable(1.0)
    with xlaops.device("/cpu:2"), pytest.raises(InvalidArgumentError, match="stays where it was made"):
        xlaops.function(lambda x: x * v)(np.float32(2))


@pytest.mark.parametrize("name", ["/gpu:99", "/cpu:4", "/npu:0", "cpu:-1", "/job:worker/cpu:0", 0, ["cpu"]])
def test_a_missing_device_lists_those_present(name):
    with pytest.raises(InvalidArgumentError, match=r"device: .* has /device:CPU:0, .*/device:CPU:3"):
        xlaops.device(name)


def test_a_gpu_by_its_reported_name():
    if not xlaops.testing.is_gpu_available():
        pytest.skip("There is no GPU.")
    with xlaops.device(xlaops.testing.gpu_device_name()):
        assert where_ops_run() == jax.local_devices(backend="gpu")[0]
