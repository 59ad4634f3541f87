"""The benchmark runs on small shapes, and refuses to time a wrong result. Nothing here asserts a speed."""

import dataclasses
import functools

import jax
import pytest

import xlaops
from bench import (
    ablation,
    accelerated,
    compare,
    convolutions,
    drawn,
    edge_methods,
    embeddings,
    graphs,
    jax_side,
    layers,
    report,
    sparse,
    versus_jax,
)
from bench.__main__ import main
from bench.programs import PROGRAMS
from bench.rows import Row
from bench.workloads import SUITES, Workload
from xlaops._catalogue.plain import PLAIN
from xlaops._tools import timer
from xlaops._tools.timer import Burst, interleaved

SMALL = [
    Workload("pool", "avg", (1, 6, 5, 2), (3, 2, "SAME")),
    Workload("scatter", "max", (4, 3, 2), count=20, depth=2),
    Workload("segment", "sum", (5, 2), count=9, spread="sorted"),
]


@pytest.fixture(autouse=True)
def _keep_caches(monkeypatch):
    monkeypatch.setattr(jax, "clear_caches", lambda: None)


@pytest.mark.slow
@pytest.mark.parametrize("workload", SMALL, ids=lambda workload: workload.family)
def test_every_library_that_is_present_agrees(workload):
    peers = compare.present(["jax", "tf", "torch"])
    rows = list(compare.compare("small", workload, peers, rounds=1))
    assert [(set(row.ms), row.differs) for row in rows] == [({"xlaops", *peers}, [])] * 2
    assert workload.label in report.markdown(rows)


@pytest.mark.slow
@pytest.mark.parametrize(("peer", "package"), [("tf", "tensorflow"), ("torch", "torch")])
def test_an_installed_peer_is_not_passed_over(peer, package):
    pytest.importorskip(package)
    assert compare.present([peer]) == [peer]


def test_a_wrong_result_stops_the_run(monkeypatch):
    monkeypatch.setattr(
        jax_side, "ours", lambda w, *args: jax_side.plain(dataclasses.replace(w, how="min"), *args)
    )
    with pytest.raises(SystemExit, match="wrong result"):
        list(compare.compare("small", SMALL[1], [], rounds=1))


def test_the_mean_is_geometric_and_against_the_fastest_peer():
    rows = [
        Row("s", "op a", "m", {"xlaops": 1, "jax": 9, "tf": 2}),
        Row("s", "op b", "m", {"xlaops": 1, "jax": 8}),
    ]
    assert "fastest peer: 4.00x (lowest 2.00x)" in report.markdown(rows)


def test_a_burst_waits_once_and_is_timed_for_each_launch(monkeypatch):
    launches, waits = iter(range(9)), []
    burst = Burst(lambda: next(launches), waits.append, count=4)
    assert (burst(), waits) == (3, [3])
    monkeypatch.setattr(timer, "seconds", lambda call: 2.0)
    assert interleaved({"burst": burst, "single": list}, rounds=1) == {"burst": 500, "single": 2000}


def test_a_forced_method_is_timed_and_a_wrong_one_skips_its_row(monkeypatch, capsys):
    monkeypatch.setitem(SUITES, "pool", SMALL[:1])
    main(["--suite", "pool", "--peers", "--rounds", "1", "--method", "window_sum=slices"])
    assert "forced: window_sum=slices" in capsys.readouterr().out
    main(["--suite", "pool", "--peers", "--method", "window_sum=blocks"])
    assert "needs one axis in the pass" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["--method", "quick"])


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.label)
def test_a_program_has_the_same_shape_on_both_sides(program):
    with jax.numpy_dtype_promotion("standard"):
        found, expected = (
            jax.eval_shape(functools.partial(program.step, ops), *program.draw()) for ops in (xlaops, PLAIN)
        )
    assert found == expected


def test_the_random_suite_names_the_best_methods_of_its_worst_rows():
    assert drawn.workloads(3, 5) == drawn.workloads(3, 5) != drawn.workloads(4, 5)
    rows = list(versus_jax.random(SMALL[2:], rounds=1, worst=1, sample=0))
    assert [sorted(row.notes) for row in rows] == [["best", "chosen"]] * 2


@pytest.mark.parametrize("suite", [sparse.bags, sparse.edges])
def test_the_sparse_suites_agree_with_their_peers(suite, monkeypatch):
    monkeypatch.setattr(sparse, "GRAPHS", [sparse.Graph(24, 9, 2, 6, "Zipf")])
    peers = compare.present(["jax", "torch"])
    assert {frozenset(row.ms) for row in suite(peers, 1)} == {frozenset(["xlaops", *peers])}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_models_suite_times_inference_and_training():
    with jax.numpy_dtype_promotion("standard"):
        rows = list(accelerated.models(lambda label: "heat stencil" in label, [], 1))
    assert [set(row.ms) for row in rows] == [{"xlaops", "jax"}] * 2
    assert "| convolutions in a scan | 1 |" in report.markdown(rows)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_keras_model_is_timed_on_pytorch_too():
    pytest.importorskip("torch")
    with jax.numpy_dtype_promotion("standard"):
        rows = list(accelerated.models(lambda label: "Keras CNN" in label, ["torch"], 1))
    assert [set(row.ms) for row in rows] == [{"xlaops", "jax", "torch"}] * 2


@pytest.mark.slow
def test_the_embeddings_suite_times_each_peer(monkeypatch):
    pytest.importorskip("equinox")
    monkeypatch.setattr(embeddings, "SIZES", [100])
    peers = compare.present(["jax", "torch"])
    with jax.numpy_dtype_promotion("standard"):
        assert [set(row.ms) for row in embeddings.embeddings(peers, 1)] == [{"xlaops", *peers}] * 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_graphs_suite_agrees_with_plain_jax(monkeypatch):
    monkeypatch.setattr(graphs, "GRAPHS", [graphs.Graph(60, 9, 2, 3, "skewed")])
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        rows = list(graphs.graphs(bool, peers := compare.present(["jax", "torch"]), 1))
    assert len(rows) == 4 and all({"xlaops", "jax"} <= set(row.ms) for row in rows)
    assert any("torch" in row.ms for row in rows) == ("torch" in peers)


@pytest.mark.crossing(2, 6)
@pytest.mark.parametrize("name", edge_methods.CALLS)
def test_a_method_of_edges_agrees_with_plain_jax(name, monkeypatch):
    monkeypatch.setattr(edge_methods, "GRAPHS", [graphs.Graph(60, 9, 2, 3, "skewed")])
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        rows = list(edge_methods.edge_methods(lambda label: label.startswith(f"{name}, traced"), 1))
    assert [set(row.ms) for row in rows] == [{"xlaops", "jax"}] * 2


def test_switching_a_method_off_runs_another(monkeypatch):
    job = ablation.Trial(
        "a pool", lambda ops, x: ops.nn.avg_pool(x, 2, 2, "VALID"), lambda: SMALL[0].data().values
    )
    ran, compiled = [], jax_side.compiled

    def watched(function, *args):
        ran.extend(
            row.method for row in xlaops.methods.explain(function, *args) if row.choice == "window_sum"
        )
        return compiled(function, *args)

    monkeypatch.setattr(jax_side, "compiled", watched)
    found = list(ablation.gains([job, job], "window_sum=slices".__eq__, most=1, rounds=1))
    assert ran == ["slices", "plain"] * 2 and [gain.mode for gain in found] == ["forward", "value+gradient"]
    assert "| `window_sum=slices` |" in ablation.markdown(found)


LAYERS = [
    layers.Layer("scanned", 2, (9,), 4, 6, 3, 2, groups=2, dtype="bfloat16", scanned=True),
    layers.Layer("transposed", 1, (4, 5, 3), 3, 2, 4, 2, transposed=True, channels_first=True),
    layers.KNOWN[0],
]


@pytest.mark.slow
def test_the_convolutions_suite_agrees_with_each_peer():
    peers = compare.present(["jax", "torch"])
    rows = list(convolutions.rows(LAYERS, peers, 1))
    assert len(rows) == 6 and all(set(row.ms) == {"xlaops", *peers} and not row.differs for row in rows)
    assert "Geometric mean of 2 rows against plain JAX" in report.markdown(rows)


def test_a_wrong_convolution_is_not_timed(monkeypatch):
    monkeypatch.setattr(convolutions, "ours", lambda *args: 2 * convolutions.plain(*args))
    with pytest.raises(SystemExit, match="wrong result"):
        next(convolutions.rows(LAYERS[1:2], [], 1))


def test_drawn_layers_mix_the_kinds_evenly_and_have_the_shapes_that_they_say():
    found = layers.drawn(7, 30)
    assert [layer.kind for layer in found] == [*layers.KINDS] * 3
    for layer in [*found, *layers.KNOWN]:
        x, w, y = (jax.ShapeDtypeStruct(shape, "float32") for shape in layer.shapes)
        assert (
            jax.eval_shape(functools.partial(convolutions.step, convolutions.plain, layer, ""), x, w, y)[
                0
            ].shape
            == y.shape
        )
