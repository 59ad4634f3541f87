"""The scatters into Variables, against a sequential NumPy loop, in both modes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xlaops
from xlaops import Variable, state
from xlaops.errors import InvalidArgumentError, UnimplementedError
from xlaops.testing import disable_xla
from xlaops.testing import run_in_eager_and_xla_modes as both_modes

slow = pytest.mark.slow


def _divide(old, new):
    return np.trunc(old / new) if old.dtype.kind == "i" else old / new


STEPS = {
    "update": lambda old, new: new,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "min": np.minimum,
    "max": np.maximum,
}


def one_by_one(mode, table, indices, updates):
    table = table.copy()
    for at in np.ndindex(indices.shape[:-1]):
        slot = tuple(indices[at])
        table[slot] = STEPS[mode](table[slot], updates[at])
    return table


def numbers(rng, shape, dtype):
    """Never zero, so that they divide."""
    x = rng.uniform(1, 4, shape) * rng.choice([-1, 1], shape)
    return (x + 1j * rng.normal(size=shape) if np.dtype(dtype).kind == "c" else x).astype(dtype)


def check_against_loop(mode, dtype, index_dtype, shape, positions, depth):
    rng = np.random.default_rng(5)
    table, updates = numbers(rng, shape, dtype), numbers(rng, positions + shape[depth:], dtype)
    indices = rng.integers(0, shape[:depth], (*positions, depth)).astype(index_dtype)
    with jax.enable_x64():
        variable = Variable(table)
        assert getattr(state, f"scatter_nd_{mode}")(variable, indices, updates) is variable
        result = variable.numpy()
    expected = one_by_one(mode, table, indices, updates)
    assert (result.shape, result.dtype) == (table.shape, table.dtype)
    if table.dtype.kind == "c" or (mode == "div" and table.dtype in (np.float32, np.float64)):
        np.testing.assert_allclose(result, expected, rtol=16 * np.finfo(dtype).eps)
    else:
        np.testing.assert_array_equal(result, expected)


LAYOUTS = [
    ((4, 5), (7,), 1),
    ((2, 3), (9,), 2),
    ((2, 3, 4), (2, 4), 2),
    ((2, 2, 3), (3, 5), 3),
    ((2, 2), (1, 1), 2),
    ((2, 2, 2), (2, 2), 2),
]
DTYPES = [np.int32, np.int64, np.float16, jnp.bfloat16, np.float32, np.float64, np.complex64, np.complex128]


def _cases():
    """Every mode with every dtype; by default add and update whole, and a third of the rest."""
    for i, mode in enumerate(STEPS):
        for j, dtype in enumerate(DTYPES):
            if np.dtype(dtype).kind != "c" or mode not in ("min", "max"):
                marks = () if mode in ("add", "update") or (i + j) % 3 == 0 else slow
                arguments = (mode, dtype, (np.int32, np.int64)[(i + j) % 2], *LAYOUTS[(i + j) % len(LAYOUTS)])
                yield pytest.param(arguments, marks=marks, id=f"{mode}-{np.dtype(dtype)}")


@pytest.mark.crossing(28)
@both_modes
@pytest.mark.parametrize("case", list(_cases()))
def test_matches_a_sequential_loop_with_repeated_indices(case):
    check_against_loop(*case)


@slow
@both_modes
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_rank_with_every_dtype(dtype, layout):
    turn = LAYOUTS.index(layout) + DTYPES.index(dtype)
    mode = ("update", "add", "sub")[turn % 3]
    with xlaops.config.op_determinism(turn % 2):
        for index_dtype in (np.int32, np.int64):
            check_against_loop(mode, dtype, index_dtype, *layout)


@both_modes
@pytest.mark.parametrize("mode", STEPS)
def test_every_spelling_of_a_row_scatter_agrees(mode):
    table = np.array([[40, -7], [9, 12], [-30, 5]], np.int32)
    ids, rows = np.array([2, 0, 2], np.int32), np.array([[4, -2], [3, 50], [-2, 1]], np.int32)
    expected = one_by_one(mode, table, ids[:, None], rows).tolist()
    assert getattr(state, f"scatter_{mode}")(Variable(table), ids, rows).numpy().tolist() == expected
    by_slices = getattr(Variable(table), f"scatter_{mode}")(xlaops.IndexedSlices(rows, ids))
    assert by_slices.numpy().tolist() == expected
    assert getattr(Variable(table), f"scatter_nd_{mode}")(ids[:, None], rows).numpy().tolist() == expected


@both_modes
def test_only_the_row_form_broadcasts_a_scalar():
    variable = Variable(np.zeros((3, 2), np.float32))
    assert state.scatter_add(variable, [2, 2, 0], 1.5).numpy().tolist() == [[1.5, 1.5], [0, 0], [3, 3]]
    assert state.scatter_update(variable, 1, [7, 8]).numpy()[1].tolist() == [7, 8]
    with pytest.raises(InvalidArgumentError, match="must match"):
        state.scatter_nd_add(variable, [[0]], 1.0)


@both_modes
def test_bools_and_empty_updates():
    flags = Variable([True, False, False])
    state.scatter_nd_update(flags, [[0], [1]], [False, True])
    state.scatter_nd_update(flags, [], [])
    state.scatter_update(flags, [], [])
    assert flags.numpy().tolist() == [False, True, False]


@both_modes
@disable_xla("Strings stay on the host.")
def test_strings():
    words = Variable(["ab", "cd", "", "é"])
    state.scatter_nd_update(words, [[2], [0], [2]], ["x", "longer", "y\0"])
    state.scatter_update(words, [1], "z")
    assert words.numpy().tolist() == [b"longer", b"z", b"y\0", "é".encode()]
    assert words.sparse_read([1]).tolist() == [b"z"]
    with pytest.raises(InvalidArgumentError, match="string"):
        state.scatter_nd_add(words, [[0]], ["x"])
    with pytest.raises(UnimplementedError, match="cannot be used under jit"):
        jax.jit(lambda v: v.scatter_nd_update([[0]], ["x"]).ndim)(words)


@both_modes
@disable_xla("A traced index is dropped, not reported.")
@pytest.mark.parametrize("mode", ["update", "add", "sub"])
def test_a_bad_index_is_named_and_nothing_is_written(mode):
    variable = Variable(np.arange(5.0))
    with pytest.raises(InvalidArgumentError, match=r"indices\[1\] = \[-1\] does not index into shape \[5\]"):
        getattr(state, f"scatter_nd_{mode}")(variable, [[0], [-1]], [7.0, 8.0])
    with pytest.raises(InvalidArgumentError, match=r"indices\[2\] = \[5\] does not index into shape \[5\]"):
        getattr(state, f"scatter_nd_{mode}")(variable, [[0], [1], [5]], [7.0, 8.0, 9.0])
    with pytest.raises(InvalidArgumentError, match=rf"scatter_{mode}: indices\[1,0\] = 5 is not in \[0, 5\)"):
        getattr(state, f"scatter_{mode}")(variable, [[0], [5]], 1.0)
    assert variable.numpy().tolist() == [0, 1, 2, 3, 4]


def test_bad_indices_are_dropped_when_traced_or_ignored():
    variable = Variable(np.zeros(3))
    state.scatter_add(variable, [-1, 1, 2**32 + 2], 1.0, bad_indices_policy="IGNORE")
    jax.jit(lambda ids: state.scatter_add(variable, ids, 2.0).ndim)(np.array([-1, 1, 3]))
    assert variable.numpy().tolist() == [0, 3, 0]


@both_modes
def test_the_error_policy_leaves_the_variable_untouched():
    variable = Variable([1.0, 2.0])
    with pytest.raises(Exception, match=r"indices\[1\] = \[2\] does not index into shape \[2\]"):
        variable.scatter_nd_add([[0], [2]], [5.0, 5.0], bad_indices_policy="ERROR")
    assert variable.numpy().tolist() == [1, 2]


@both_modes
@pytest.mark.parametrize(
    ("shape", "indices", "updates", "words"),
    [
        ((), (1, 1), (1,), "Output must be at least 1-D"),
        ((2, 2, 2), (3, 2, 2), (2, 2, 2), r"Dimensions \[0,2\) of indices\[shape=\[3,2,2\]\] must match"),
        ((2, 2, 2), (2, 2, 1), (2, 2), r"Dimensions \[1,3\) of input\[shape=\[2,2,2\]\] must match"),
    ],
)
def test_shape_errors(shape, indices, updates, words):
    variable = Variable(lambda: np.zeros(shape), dtype=np.float32)
    with pytest.raises(InvalidArgumentError, match=words):
        state.scatter_nd_update(variable, np.zeros(indices, int), np.zeros(updates))


def test_wrong_targets_and_divisors():
    with pytest.raises(InvalidArgumentError, match="tensor_scatter_nd_add returns a new one"):
        state.scatter_nd_add(jnp.zeros(2), [[0]], [1.0])
    variable = Variable([6, 6])
    with pytest.raises(InvalidArgumentError, match="must be an IndexedSlices"):
        variable.scatter_add([1, 1])
    with pytest.raises(InvalidArgumentError, match="zero"):
        state.scatter_div(variable, [0, 1], [2, 0])
    assert variable.numpy().tolist() == [6, 6]


@both_modes
def test_ten_thousand_updates_to_one_element_all_arrive():
    updates = np.random.default_rng(0).random(10_000)
    with jax.enable_x64():
        result = state.scatter_nd_add(Variable(np.zeros((2, 2))), [[1, 0]] * 10_000, updates).numpy()
    np.testing.assert_allclose(result, [[0, 0], [updates.sum(), 0]], rtol=1e-12)


@both_modes
def test_half_precision_rounds_after_each_update():
    variable = Variable([0], dtype=jnp.bfloat16)
    assert float(state.scatter_add(variable, np.zeros(1000, np.int32), 1)[0]) == 256


@both_modes
def test_the_last_of_many_duplicates_wins_every_time_with_determinism_on():
    updates = np.random.default_rng(1).normal(size=100_000).astype(np.float32)
    with xlaops.config.op_determinism():
        for _ in range(3):
            variable = state.scatter_nd_update(Variable([0.0]), np.zeros((100_000, 1), np.int32), updates)
            assert variable.numpy()[0] == updates[-1]


@pytest.mark.parametrize(
    ("mode", "ufunc"), [("add", np.add), ("mul", np.multiply), ("div", np.divide), ("max", np.maximum)]
)
def test_bfloat16_rounds_each_update_exactly_as_numpy_does(mode, ufunc):
    rng = np.random.default_rng(0)
    table, updates = (rng.standard_normal((n, 64)).astype(jnp.bfloat16) for n in (20, 100))
    updates[0, :4] = np.nan, np.inf, -np.inf, 2.0**100
    rows, variable = rng.integers(20, size=100), Variable(table)
    getattr(state, f"scatter_{mode}")(variable, rows, updates)
    with np.errstate(all="ignore"):
        for row, update in zip(rows, updates, strict=True):
            table[row] = ufunc(table[row], update)
    np.testing.assert_array_equal(variable.numpy().astype(np.float32), table.astype(np.float32))
