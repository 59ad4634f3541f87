"""What we promise XLA about indices is true, bad ones included, and a TPU's pools have no scatter."""

import jax
import numpy as np
import pytest
from jax.extend.core import primitives

import xlaops
from tests.contract.problems import label
from tests.support import slow_unless
from xlaops._catalogue import cases as catalogue
from xlaops._compat import versions

SCATTERS = [getattr(primitives, f"scatter{how}_p") for how in ("", "_add", "_mul", "_min", "_max")]
SCATTERS += [jax.lax.scatter_sub_p]
CASES = [case for case in catalogue.CASES if "pool" not in case.op]
QUICK = {"tensor_scatter_nd_update", "math.segment_sum", "state.scatter_div"}


@pytest.mark.crossing(2, 30)
@pytest.mark.parametrize("rules", [slow_unless(False, "cpu"), "gpu"])
@pytest.mark.parametrize("case", [slow_unless(case.op in QUICK, case, id=label(case)) for case in CASES])
def test_unique_indices_are_unique_and_none_are_called_sorted(case, rules, monkeypatch):
    broken = []

    def checked(impl):
        def run(table, indices, updates, **params):
            tuples = np.asarray(indices).reshape(-1, indices.shape[-1])
            batched = params["dimension_numbers"].operand_batching_dims
            repeats = not batched and len(np.unique(tuples, axis=0)) < len(tuples)
            broken.append((params["unique_indices"] and repeats) or params["indices_are_sorted"])
            return impl(table, indices, updates, **params)

        return run

    for primitive in SCATTERS:
        monkeypatch.setattr(primitive, "impl", checked(primitive.impl))
    data, indices = case.draw(case.dtypes[0])
    cotangent = case.cotangent(case.expected(data, indices))
    with jax.disable_jit(), xlaops.methods.force(rules), xlaops.config.op_determinism(rules == "gpu"):
        data |= {"ref": xlaops.Variable(data["ref"])} if case.stateful else {}
        case.value_and_gradient(data, indices, cotangent)
    assert not any(broken) and (broken or case.op not in QUICK)


@pytest.mark.parametrize("ties", ["first", "split"])
@pytest.mark.parametrize(("ksize", "strides"), [(3, 2), (2, 2), (3, 1), (13, 1), (50, 25)])
def test_the_gradient_of_a_max_pool_has_no_scatter_on_a_tpu(ksize, strides, ties):
    step = jax.grad(lambda x: xlaops.nn.max_pool(x, ksize, strides, "SAME", ties=ties).sum())
    traced = jax.jit(step).trace(jax.ShapeDtypeStruct((8, 112, 112, 64), np.float32))
    assert "stablehlo.scatter" not in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_a_gpu_with_slow_atomics_warns_once(monkeypatch):
    monkeypatch.setattr(versions.jaxlib.version, "__version_info__", (0, 11, 0))
    versions.warn_of_slow_atomics.cache_clear()
    with pytest.warns(RuntimeWarning, match="compare-and-swap") as caught:
        for platform in ("cpu", "gpu", "gpu"):
            versions.warn_of_slow_atomics(platform)
    assert len(caught) == 1
