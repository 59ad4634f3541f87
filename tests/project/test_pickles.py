"""Pickles of format version 1 still open, and new ones name only public paths."""

import operator
import pickle
import pickletools
import sys
from pathlib import Path

import numpy as np
import pytest

import xlaops
from tests.project.pickled import run, samples


@pytest.fixture(scope="module", params=["version 1", "present"])
def stored(request):
    old = Path(__file__).with_name("pickles_v1.pkl").read_bytes()
    return pickle.loads(old if request.param == "version 1" else pickle.dumps(samples()))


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
