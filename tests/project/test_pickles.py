"""Pickles and checkpoints of every format version still open, and new ones name only public paths."""

import operator
import pickle
import pickletools
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import xlaops
from tests.project.pickled import lazily_trained, run, samples, trained, with_private_parts
from tests.support import assert_all_close


@pytest.fixture(scope="module", params=["v1", "v2", "v3", "present"])
def stored(request):
    path = Path(__file__).with_name(f"pickles_{request.param}.pkl")
    return pickle.loads(pickle.dumps(samples()) if request.param == "present" else path.read_bytes())


@pytest.mark.parametrize("stored", ["v2", "v3", "present"], indirect=True)
def test_the_types_that_version_2_added(stored):
    for edges, count in zip(stored["edges"], (3, 5), strict=True):
        assert (edges.aggregate([1.0, 2.0, 5.0]).tolist(), edges.num_edges) == ([2, 6], count)
    for optimiser in stored["optimisers"]:
        fresh = trained(type(optimiser))
        for one in (optimiser, fresh):
            one.apply(xlaops.IndexedSlices([1.0], [2]))
        assert (optimiser.table.numpy().tolist(), int(optimiser.step)) == (fresh.table.numpy().tolist(), 2)
    assert xlaops.nn.embedding_lookup_sparse([1.0, 2.0, 5.0], stored["sparse"], None).tolist() == [5, 1]
    assert [*stored["profile"].methods.values()] == ["sorted"]


@pytest.mark.parametrize("name", ["pickles_v3_private.pkl", "pickles_v4_private.pkl"])
def test_libraries_functions_and_tree_structures(name):
    library, function, structures = pickle.loads(Path(__file__).with_name(name).read_bytes())
    assert library["Negate"]([1, 2]).tolist() == function(np.int32([1, 2])).tolist() == [-1, -2]
    assert structures == with_private_parts()[2]


def test_an_orbax_checkpoint_of_version_1():
    ocp = pytest.importorskip("orbax.checkpoint")
    adam, rows = (
        xlaops.sparse.Adam(xlaops.Variable([0.0] * 3), 9),
        xlaops.IndexedSlices(np.zeros(2), [0, 0], [3]),
    )
    with ocp.StandardCheckpointer() as checkpointer:
        like = {"adam": xlaops.state.read(adam), "rows": rows.merge_duplicates()}
        saved = checkpointer.restore(Path(__file__).with_name("checkpoint_v1"), like)
    xlaops.state.assign(adam, saved["adam"])
    assert_all_close(xlaops.state.read(adam), xlaops.state.read(trained(xlaops.sparse.Adam)))
    assert saved["rows"].to_dense().tolist() == [1, 0, 1]


@jax.numpy_dtype_promotion("standard")  # As Optax needs.
def test_the_state_of_lazy_of_version_1():
    ocp = pytest.importorskip("orbax.checkpoint")
    runs = {dtype: lazily_trained(dtype)[1:] for dtype in ("float32", "bfloat16")}
    with ocp.StandardCheckpointer() as checkpointer:
        saved = checkpointer.restore(Path(__file__).with_name("lazy_state_v1"), runs)
    optimiser = lazily_trained("float32")[0]
    for dtype, (_, state) in runs.items():
        params, stored = saved[dtype]
        tables = [optimiser.step(params, params, x)[0]["table"] for x in (stored, state)]
        assert_all_close(*tables)
        assert (tables[0] < params["table"]).all()


def test_variables(stored):
    table, halves, strings = stored["variables"]
    assert (table.name, table.trainable, table.aggregation.name) == ("table", False, "MEAN")
    assert xlaops.state.scatter_add(table, [1], 1.0).numpy().tolist() == [1.5, 3.5]
    assert (halves.dtype.name, halves.numpy().tolist()) == ("bfloat16", [1.5, 2.5])
    assert strings.numpy().tolist() == [b"a", b"b"]


def test_cells_give_the_outputs_that_they_gave(stored):
    for cell, outputs in [*stored["cells"], (stored["unbuilt"], stored["cells"][3][1])]:
        np.testing.assert_allclose(run(cell), outputs, atol=1e-6)


def test_small_types(stored):
    assert type(stored["state"]) is xlaops.nn.rnn_cell.LSTMStateTuple and stored["state"].c.tolist() == [1, 1]
    assert stored["slices"].to_dense().tolist() == [[2], [0], [1]]
    assert stored["array"].write(0, [1, 2]).stack().tolist() == [[1, 2], [5, 6]]
    assert [(type(error), str(error)) for error in stored["errors"]] == [
        (xlaops.errors.InvalidArgumentError, "gather: bad"),
        (xlaops.errors.UnimplementedError, "no"),
    ]
    assert stored["enums"] == [xlaops.VariableAggregation.SUM, xlaops.distribute.ReduceOp.MEAN]
    assert stored["per replica"].stacked.tolist() == [1, 2]
    assert (stored["argmax"].output.item(), stored["argmax"].argmax.item()) == (7, 1)
    assert stored["layer"]([[[1], [7]]]).item() == 7


def test_functions_and_classes_are_todays(stored):
    assert len(stored["names"]) > 80
    for path, value in stored["names"].items():
        assert value is operator.attrgetter(path.removeprefix("xlaops."))(xlaops), path


def test_new_pickles_name_no_private_module():
    words = {word for _, word, _ in pickletools.genops(pickle.dumps(samples())) if isinstance(word, str)}
    modules = {word for word in words & set(sys.modules) if word.startswith("xlaops")}
    assert "xlaops.nn.rnn_cell" in modules and not any("._" in module for module in modules)


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_a_class_has_a_public_name(protocol):
    for path, value in samples()["names"].items():
        if isinstance(value, type):
            assert type(value.__module__) is str
            assert f"{value.__module__}.{value.__name__}" == path and b"._" not in pickle.dumps(
                value, protocol
            )
            assert pickle.loads(pickle.dumps(value, protocol)) is value
