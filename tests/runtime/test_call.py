"""Function libraries and the two kinds of call."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xlaops
from xlaops.errors import InvalidArgumentError, UnimplementedError
from xlaops.testing import compute_gradient_error, run_in_eager_and_xla_modes

both_calls = pytest.mark.parametrize("call", [xlaops.partitioned_call, xlaops.stateful_partitioned_call])
SCALAR = jax.ShapeDtypeStruct((), np.float32)


@pytest.fixture(scope="module")
def library():
    library = xlaops.FunctionLibrary()
    numeric = {"T": ["float32", "float16", "int32"]}
    library.add("Twice", lambda x: x * 2, inputs=["T"], outputs=["T"], attrs=numeric)
    library.add("Pair", lambda x, y: (x * y, x + y), inputs=["T", "T"], outputs=["T", "T"], attrs=numeric)
    library.add("Cast", lambda x, *, To: x.astype(To), inputs=["int32"], outputs=["To"], attrs={"To": None})

    def nested(x):
        product, total = xlaops.partitioned_call([x, x], library["Pair"])
        return product * xlaops.stateful_partitioned_call([total], library["Twice"])[0]

    library.add("FourCubes", nested)
    # The slope is 3x**2; the custom one differs, so that a test can tell which was used.
    library.add("Cube", lambda x: x**3, gradient=lambda x, grad: 5 * x * x * grad)
    library.add("Pick", xlaops.gather, gradient=lambda x, i, grad: (jnp.full_like(x, grad), None))
    return library


@both_calls
@run_in_eager_and_xla_modes
def test_gradient_of_times_two(library, call):
    f = library.get("Twice", T=np.float32)
    (result,) = call([3], f, [np.float32])
    assert result == 6 and result.dtype == np.float32
    assert compute_gradient_error(lambda x: call([x], f, [np.float32])[0], [np.float32(0.7)]) < 1e-3


@both_calls
def test_nested_calls_to_any_order(library, call):
    def f(x):
        return call([x], library["FourCubes"])[0]

    derivatives = []
    for transform in (jax.grad, jax.jacfwd, jax.grad, jax.grad):
        derivatives.append(float(f(2.0)))
        f = transform(f)
    assert derivatives == [32, 48, 48, 24]


@both_calls
def test_several_inputs_and_outputs(library, call):
    x, y = np.float32([1, 2]), np.float32([3, 5])
    assert np.array_equal(call([x, y], library["Pair"]), [[3, 10], [4, 7]])
    assert np.array_equal(jax.vmap(lambda a, b: call([a, b], library["Pair"]))(x, y), [[3, 10], [4, 7]])
    assert compute_gradient_error(lambda a, b: call([a, b], library["Pair"]), [x, y]) < 1e-3
    assert call([], lambda: None, []) == []


def test_attributes(library):
    assert library["Twice"]([1, 2]).dtype == np.int32
    assert library["Pair"](2.0, jnp.float16(3))[0].dtype == np.float16
    assert library.get("Cast", To=jnp.bfloat16)(3).dtype == jnp.bfloat16
    assert "Twice" in library and "Thrice" not in library
    assert len(library) == len(list(library)) == 6


@both_calls
def test_custom_gradient(library, call):
    def cube(x):
        return call([x], library["Cube"])[0]

    assert (cube(2.0), jax.grad(cube)(2.0), jax.grad(jax.grad(cube))(2.0)) == (8, 20, 20)
    assert jax.grad(jax.grad(lambda x: cube(x) ** 2))(1.0) == 2 * 5 * 5 + 2 * 10
    assert jax.grad(lambda x: call([x, 1], library["Pick"])[0])(jnp.ones(3)).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.jit, jax.grad, lambda f: jax.jit(jax.grad(jax.grad(f)))]
)
def test_writes_happen_once_and_in_order_when_unused(transform):
    digits = xlaops.Variable(0.0)

    def append(x):
        digits.assign(digits * 10 + x)
        return x

    def f(x):
        xlaops.stateful_partitioned_call([x], append)
        xlaops.stateful_partitioned_call([x + 1], lambda y: xlaops.stateful_partitioned_call([y], append))
        return x * x

    f = transform(f)
    f(1.0), f(3.0)
    assert digits.numpy() == 1234


def test_a_plain_call_reads_the_present_value_and_refuses_a_write():
    v = xlaops.Variable(2.0)

    def scale(x):
        return x * v

    assert xlaops.partitioned_call([3.0], scale) == [6]
    v.assign(4.0)
    assert xlaops.state.value_and_grad(lambda: xlaops.partitioned_call([3.0], scale)[0], v)() == (12, 3)
    writers = [
        ([1.0], v.assign),
        ([v], lambda own: own.assign_add(1.0)),
        ([1.0], lambda x: xlaops.stateful_partitioned_call([x], v.assign)),
        ([1.0], lambda x: jax.lax.fori_loop(0, 2, lambda i, c: v.assign(c).value(), x)),
    ]
    for args, write in writers:
        with pytest.raises(InvalidArgumentError, match="Use stateful_partitioned_call"):
            xlaops.partitioned_call(args, write)
    with pytest.raises(InvalidArgumentError, match="Tout is"):
        xlaops.stateful_partitioned_call([1.0], v.assign, ["int32"])
    assert v.numpy() == 4


def test_library_functions_write_variables():
    library, v = xlaops.FunctionLibrary(), xlaops.Variable(1.0)
    library.add("Add", lambda own, x: own.assign_add(x), inputs=["T", "T"], attrs={"T": None})
    library.add("Count", lambda x: v.assign_add(1) * x, gradient=lambda x, grad: 7 * grad)
    assert xlaops.stateful_partitioned_call([v, 2], library["Add"]) == [3]
    assert jax.grad(lambda x: xlaops.stateful_partitioned_call([x], library["Count"])[0])(1.0) == 7
    assert v.numpy() == 4


def test_a_random_key_is_an_argument():
    key = jax.random.key(0)
    assert np.array_equal(xlaops.partitioned_call([key], jax.random.key_data)[0], jax.random.key_data(key))


def test_a_plain_call_may_write_its_own_variables():
    assert xlaops.partitioned_call([1.0], lambda x: xlaops.Variable(x).assign_add(2.0)) == [3]


def test_repeated_calls_trace_once():
    traces = []

    def f(x):
        traces.append(x)
        return x

    for value in (1.0, 2.0):
        xlaops.partitioned_call([value], f, ["float32"])
    assert len(traces) == 1


def test_an_export_keeps_value_and_gradient_in_a_fresh_process(library, tmp_path):
    exported = library.export("Cube", jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32))
    assert exported.platforms == ("cpu", "cuda", "tpu")
    pytest.importorskip("flatbuffers")
    (tmp_path / "cube").write_bytes(exported.serialize(vjp_order=1))
    script = (
        "import sys, jax, numpy as np\n"
        "f = jax.export.deserialize(bytearray(open(sys.argv[1], 'rb').read())).call\n"
        "x = np.float32([1, 2])\n"
        "print(f(x).tolist(), jax.grad(lambda x: f(x).sum())(x).tolist(), 'xlaops' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "cube"], capture_output=True, text=True, timeout=120
    )
    assert done.stdout.strip() == "[1.0, 8.0] [5.0, 20.0] False", done.stderr


def test_an_export_is_not_tied_to_the_scope(library):
    with xlaops.device("/cpu:2"):
        exported = library.export("FourCubes", np.float32(0), platforms=["cpu"])
    value, slope = jax.value_and_grad(exported.call)(jax.device_put(np.float32(2), jax.devices("cpu")[1]))
    assert (value, slope) == (32, 48)


def test_state_is_not_exported():
    library, v = xlaops.FunctionLibrary(), xlaops.Variable(1.0)
    library.add("Scale", lambda x: x * v)
    with pytest.raises(UnimplementedError, match="Pass a Variable's value"):
        library.export("Scale", SCALAR)


def defined(func, **options):
    return xlaops.FunctionLibrary().add("F", func, **options)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda lib: lib["Thrice"], r"no function named 'Thrice'. The library has Twice\(T\).*Pair.*Cube"),
        (lambda lib: lib.export("Thrice", SCALAR), "The library has Twice"),
        (lambda lib: lib[["Twice"]], "no function named"),
        (lambda lib: lib.get("Twice", T=bool), r"not allow T=bool.*T in \{float32, float16, int32\}"),
        (lambda lib: lib["Twice"]([True]), "not allow T=bool"),
        (lambda lib: lib.get("Twice", U=int), r"no attribute 'U', only \['T'\]"),
        (lambda lib: lib.get("Twice", T="real"), "T must be a bool, integer, float or complex dtype"),
        (
            lambda lib: lib.get("Twice", T=int)(jnp.ones(1)),
            "float32, but int32 is expected.*library has Twice",
        ),
        (lambda lib: lib["Pair"](jnp.ones(1), jnp.ones(1, int)), "Argument 1 has dtype int32"),
        (lambda lib: lib["Pair"](1), r"has 2 argument\(s\), but got 1"),
        (lambda lib: lib["Cast"](1), "No argument settles To"),
        (lambda lib: lib.add("Twice", abs), "name must be a new, non-empty string"),
        (lambda lib: lib.export("Twice", 1.0), "specs must be arrays"),
        (lambda lib: lib.export("Twice", SCALAR, platforms="cpu"), "platforms must be a list"),
        (lambda lib: xlaops.partitioned_call([1], "Twice"), r"library\[name\]"),
        (lambda lib: xlaops.partitioned_call(np.ones(1), abs), r"Write \[x\] for one"),
        (lambda lib: xlaops.partitioned_call([None], abs), r"args\[0\] must hold only numbers"),
        (lambda lib: xlaops.partitioned_call([1], lib["Twice"], [float]), r"Tout is \[float32\].*\[int32\]"),
        (lambda lib: xlaops.partitioned_call([1, 2], lib["Pair"], [int]), r"returns \[int32, int32\]"),
        (lambda lib: defined(3), "func must be callable"),
        (lambda lib: defined(abs, gradient=3), "gradient must be callable"),
        (lambda lib: defined(abs, inputs="T"), "inputs must be a list"),
        (lambda lib: defined(abs, inputs=["T"]), r"not among the attrs \[\]"),
        (lambda lib: defined(abs, attrs=["T"]), "attrs must map names"),
        (lambda lib: defined(abs, outputs=["int32"])(jnp.ones(1)), "Result 0 has dtype float32"),
        (lambda lib: jax.grad(defined(abs, gradient=lambda x, g: (g, g)))(1.0), "must return 1 value"),
        (lambda lib: jax.grad(defined(abs, gradient=lambda x, g: g[None]))(1.0), r"must have shape \[\]"),
    ],
)
def test_bad_arguments(library, attempt, message):
    with pytest.raises(InvalidArgumentError, match=message):
        attempt(library)


@both_calls
def test_strings_are_refused(call):
    with pytest.raises(UnimplementedError, match="Strings"):
        call([["a"]], lambda x: x)
