"""Forcing methods, and asking which ones run."""

import threading

import jax
import numpy as np
import pytest

import xlaops
from xlaops import methods, nn
from xlaops._compat import versions
from xlaops.errors import InvalidArgumentError

X = np.arange(2 * 8 * 16, dtype=np.float32).reshape(2, 8, 16)


def pool(x):
    return nn.max_pool(x, 3, 2, "SAME")


def update(x):
    return xlaops.tensor_scatter_nd_update(x, [[1], [1]], x)


def picks(fn, *args, platform="cpu"):
    return {row.choice: row.method for row in methods.explain(fn, *args, platform=platform)}


def test_a_function_jitted_earlier_follows():
    jitted = jax.jit(pool)

    def uses_reduce_window():
        return "reduce_window" in jitted.trace(X).lower(lowering_platforms=("cpu",)).as_text()

    expected = jitted(X)
    assert not uses_reduce_window()
    for what in ("plain", "tpu", {"window_max": "plain"}):
        with methods.force(what):
            assert uses_reduce_window()
            np.testing.assert_array_equal(jitted(X), expected)
    assert not uses_reduce_window()


def test_mappings_add_up_and_a_name_starts_afresh():
    with (
        methods.force("plain"),
        methods.force({"window_max": "blocks"}),
        methods.force({"pool_passes": "grouped"}),
    ):
        assert picks(pool, X).items() >= {"pool_passes": "grouped", "window_max": "blocks"}.items()
        with methods.force("gpu"):
            assert picks(pool, X)["window_max"] == "slices"


def test_other_threads_keep_the_rules():
    seen = []
    with methods.force("plain"):
        thread = threading.Thread(target=lambda: seen.append(picks(pool, X)["window_max"]))
        thread.start()
        thread.join()
    assert seen == ["shifts"]


def test_the_rules_of_a_cpu_skip_what_is_wrong_on_a_gpu():
    with methods.force("cpu"):
        assert picks(pool, X, platform="gpu")["window_max"] == "shifts"
        assert picks(update, X[:, :2, 0], platform="gpu")["update"] == "plain"


def test_a_method_that_is_wrong_for_the_call_is_refused_even_after_a_replay():
    x = jax.numpy.ones((1, 64, 1))
    for _ in range(2):
        nn.max_pool(x, 32, 1, "SAME")
    message = r"max_pool: .*'slices' of 'window_max'.*float32\[1,64,1\].*up to 27 cells"
    with methods.force({"window_max": "slices"}), pytest.raises(InvalidArgumentError, match=message):
        nn.max_pool(x, 32, 1, "SAME")
    with methods.force({"update": "sequential"}), pytest.raises(InvalidArgumentError, match="on a GPU"):
        picks(update, X, platform="gpu")


@pytest.mark.parametrize(
    ("what", "words"),
    [
        ({"window_mux": "rows"}, "not a choice. Try one of 'window_max'"),
        ({"update": "quick"}, "not a method of 'update'. Try one of 'sequential', 'loop', 'sorted', 'plain'"),
        ({"update": ["sorted"]}, "not a method"),
        ("profile.json", r"Profile\.load"),
        (None, "what must be"),
    ],
)
def test_unknown_names(what, words):
    with pytest.raises(InvalidArgumentError, match=f"force: .*{words}"):
        methods.force(what)


def test_rows_name_the_op_and_print_as_a_table():
    rows = methods.explain(lambda x: nn.avg_pool1d(pool(x), 2, 2, "VALID"), X, platform="cpu")
    averages = 5 + versions.OLD_CPU_COMPILER  # There, a fence follows each pool.
    assert [row.op for row in rows] == ["max_pool"] * 6 + ["avg_pool1d"] * averages
    assert rows[0] == (
        "max_pool",
        "float32[2,8,16], 1: 4 of 3/2",
        "pool_input",
        "stored",
        "windows that overlap",
    )
    lines = str(rows).splitlines()
    assert lines[0].split() == ["count", "op", "shapes", "choice", "method", "reason"]
    assert len(lines) == 7 + averages and lines[1].index("stored") == lines[0].index("method")


def test_equal_rows_are_counted_and_no_rows_say_so():
    rows = methods.explain(lambda x: [pool(x + i) for i in range(3)], X, platform="cpu")
    at = [row.choice for row in rows].index("window_max")
    assert rows.counts[at] == 3 and str(rows).splitlines()[1 + at].split()[0] == "3"
    assert "Nothing found" in str(methods.explain(xlaops.accelerate(jax.nn.relu), X))


def test_only_steps_that_run_are_listed():
    def scanned(x):
        return jax.lax.scan(lambda total, _: (total + jax.jit(pool)(x).sum(), None), 0.0, length=2)[0]

    rows = methods.explain(jax.grad(scanned), X, platform="cpu")
    assert {row.op for row in rows} == {"max_pool"}
    assert {"window_winners", "max_gradient"} <= {row.choice for row in rows}
    assert "window_max" not in {row.choice for row in rows}
    assert methods.explain(lambda x: [pool(x), x][1], X) == ()


def test_explain_runs_nothing():
    table = xlaops.Variable([1.0, 2.0])
    assert "variable_rows" in picks(lambda v, step: xlaops.state.scatter_add(v, [0], step), table, 1.0)
    assert "variable_rows" in picks(lambda: xlaops.state.scatter_add(table, [0], 1.0))
    assert table.numpy().tolist() == [1, 2]
    assert picks(pool, jax.ShapeDtypeStruct((2**10, 2**15, 2**10), np.float32))["window_max"] == "shifts"


def test_explain_refuses_bad_arguments():
    with pytest.raises(InvalidArgumentError, match=r"explain: platform must be one of 'cpu', 'gpu', 'tpu'"):
        methods.explain(pool, X, platform="cuda")
    with pytest.raises(InvalidArgumentError, match="explain: fn must be callable"):
        methods.explain(X)
