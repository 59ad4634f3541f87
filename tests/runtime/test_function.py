"""`xlaops.function`."""

import gc
import weakref
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xlaops
from xlaops.errors import InvalidArgumentError, UnimplementedError
from xlaops.testing import is_xla_enabled, run_in_eager_and_xla_modes


def test_arrays_are_traced_and_python_values_are_static():
    seen = []

    @xlaops.function
    def scale(x, factor, *, mode):
        seen.append((isinstance(x, jax.core.Tracer), factor, mode))
        return x * factor

    for x, factor in [(1.0, 2), (5.0, 2), (1.0, 2.0), (1.0, 3)]:
        assert scale(np.float32(x), factor, mode="a") == x * factor
    assert seen == [(True, 2, "a"), (True, 2.0, "a"), (True, 3, "a")]
    assert scale.__name__ == "scale"


@run_in_eager_and_xla_modes
def test_without_compilation_ops_check_their_indices():
    def read(x, i):
        return xlaops.gather(x, i)

    x, bad = np.array([11, 22, 33]), np.array(6)
    assert xlaops.function(read)(x, bad) == 0
    with pytest.raises(InvalidArgumentError, match=r"6 is not in \[0, 3\)"):
        xlaops.function(jit_compile=False)(read)(x, bad)
    assert xlaops.function(is_xla_enabled, jit_compile=False)() is False
    assert xlaops.function(read, jit_compile=False)(np.array([b"a", b"b"]), [1]).tolist() == [b"b"]


@pytest.mark.parametrize("jit_compile", [True, False])
def test_each_instance_has_its_own_method(jit_compile):
    class Counter:
        def __init__(self, step):
            self.step, self.total, self.traces = step, xlaops.Variable(0), 0

        @xlaops.function(jit_compile=jit_compile)
        def add(self, x):
            self.traces += 1
            return self.total.assign_add(x * self.step)

    one, ten = Counter(1), Counter(10)
    assert [int(counter.add(np.int32(2))) for counter in (one, ten, one, ten)] == [2, 20, 4, 40]
    assert one.traces == (1 if jit_compile else 2)
    assert int(Counter.add(ten, np.int32(1))) == 50


def test_compiling_a_method_does_not_keep_its_instance_alive():
    class Model:
        @xlaops.function
        def double(self, x):
            return 2 * x

    model = Model()
    assert model.double(np.int32(4)) == 8
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_a_method_of_a_pytree_is_differentiable_against_it():
    class Line(NamedTuple):
        slope: jax.Array

        @xlaops.function
        def at(self, x):
            return self.slope * x

    assert jax.grad(lambda line: line.at(3.0))(Line(jnp.float32(2))).slope == 3


def test_variables_as_arguments_are_written_and_differentiated():
    calls, weight = xlaops.Variable(0), xlaops.Variable(3.0)

    @xlaops.function
    def loss(weight, calls):
        calls.assign_add(1)
        return weight * weight

    assert xlaops.state.value_and_grad(loss, weight)(weight, calls) == (9, 6)
    assert calls.numpy() == 1


def test_what_jit_cannot_take_is_explained():
    v = xlaops.Variable(1.0)
    with pytest.raises(UnimplementedError, match="Pass it once"):
        xlaops.function(lambda a, b: a + b)(v, v)
    with pytest.raises(UnimplementedError, match="Pass it once"):
        xlaops.function(lambda a: a + v)(v)
    with pytest.raises(UnimplementedError, match="Strings"):
        xlaops.function(xlaops.gather)(np.array([b"a"]), 0)


def test_input_signature_converts_and_checks():
    total = xlaops.function(jnp.sum, [jax.ShapeDtypeStruct((2,), np.float16)])
    assert total([1, 2]).dtype == np.float16
    with pytest.raises(InvalidArgumentError, match=r"shape \[3\], but input_signature asks for \[2\]"):
        total([1, 2, 3])
    with pytest.raises(InvalidArgumentError, match="float16 is expected"):
        total(jnp.zeros(2))
    with pytest.raises(InvalidArgumentError, match="1 positional arguments, but the call has 0"):
        total()


def test_a_host_integer_is_not_wrapped():
    with pytest.raises(InvalidArgumentError, match="does not fit int32"):
        xlaops.function(lambda x: x)(np.array([2**40]))
    with pytest.raises(InvalidArgumentError, match="does not fit int32"):
        xlaops.function(lambda x: x)(np.int64(2**40))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"func": 3}, "func must be callable"),
        ({"jit_compile": "yes"}, "jit_compile must be True or False"),
        ({"input_signature": [3]}, "input_signature must be a list of"),
        ({"input_signature": False}, "input_signature must be a list of"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        xlaops.function(**arguments)
