"""`bad_indices_policy="ERROR"` fails all devices together, and the process goes on."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import xlaops
from tests.support import put
from xlaops import Variable, state
from xlaops.errors import UnimplementedError

P = jax.P
TABLE, GOOD = np.arange(16, dtype=np.float32).reshape(8, 2), np.int32([7, 0, 3, 3, 1, 2, 5, 4])
BAD, WORDS = np.where(np.arange(8) == 5, 9, GOOD), r"indices\[5\] = 9 is not in \[0, 8\) \(1 bad index of 8\)"


def make_mesh(kind):
    types = {"explicit": [AxisType.Explicit] * 2, "mixed": [AxisType.Explicit, AxisType.Auto]}
    return jax.make_mesh(
        (2, 2), ("a", "b"), tuple(types.get(kind, [AxisType.Auto] * 2)), devices=jax.devices("cpu")
    )


@contextlib.contextmanager
def failing(words=WORDS):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=words):
        yield


def checked(table, ids):
    return xlaops.gather(table, ids, bad_indices_policy="ERROR")


def check_fails_and_goes_on(f, expected, words=WORDS):
    for _ in range(2):
        with failing(words):
            jax.block_until_ready(f(BAD))
        np.testing.assert_array_equal(f(GOOD), expected)


@pytest.mark.crossing(8)
@pytest.mark.parametrize("ids_spec", [P(), P("b")], ids=["whole ids", "split ids"])
@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("kind", ["auto", "explicit", "mixed", "in_shardings"])
def test_on_every_kind_of_mesh(kind, gradient, ids_spec):
    mesh = make_mesh(kind)
    shardings = [jax.NamedSharding(mesh, spec) for spec in (P(("a", "b")), ids_spec)]
    f = jax.grad(lambda *args: checked(*args).sum()) if gradient else checked
    expected = np.bincount(GOOD, minlength=8).repeat(2).reshape(8, 2) if gradient else TABLE[GOOD]
    if kind == "in_shardings":
        jitted = jax.jit(f, in_shardings=shardings)
        check_fails_and_goes_on(lambda ids: jitted(TABLE, ids), expected)
        return
    jitted = jax.jit(f)
    with jax.set_mesh(mesh) if gradient else contextlib.nullcontext():
        check_fails_and_goes_on(lambda ids: jitted(*jax.device_put([TABLE, ids], shardings)), expected)


@pytest.mark.parametrize("kind", ["auto", "in_shardings"])
def test_among_many_unrelated_collectives(kind):
    split = jax.NamedSharding(make_mesh(kind), P(("a", "b")))

    def f(ids, *others):
        return checked(TABLE, ids), [jnp.tanh(x - x.mean(0)).max(0) for x in others]

    others = [np.ones((64, 2000 + i), np.float32) for i in range(12)]
    jitted = jax.jit(f, in_shardings=(None, *[split] * 12))
    others = jax.device_put(others, split) if kind == "auto" else others
    for _ in range(10):
        check_fails_and_goes_on(lambda ids: jitted(ids, *others)[0], TABLE[GOOD])


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("axes", [("a",), ("a", "b")], ids=["partly manual", "manual"])
def test_one_shard_fails_all_of_a_shard_map(axes, check_vma):
    mesh = make_mesh("auto")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P(axes), out_specs=P(), axis_names={*axes}, check_vma=check_vma)
    def total(ids):
        return jax.lax.psum(checked(TABLE, ids).sum(0), axes)

    words = r"indices\[1\] = 9 is not in \[0, 8\)"
    check_fails_and_goes_on(lambda ids: total(put(mesh, ids, P(axes))), TABLE[GOOD].sum(0), words)


def test_vmap_makes_one_callback_and_names_the_first_bad_lane():
    f = jax.jit(jax.vmap(jax.vmap(checked, (None, 0)), (None, 0)))
    lanes = np.tile(GOOD, (32, 16, 1))
    assert f.lower(TABLE, lanes).as_text().count(f"python_{jax.default_backend()}_callback") == 1

    def call(ids):
        mixed = lanes.copy()
        mixed[20, 3], mixed[25, 0] = ids, ids[::-1]
        return f(TABLE, mixed)[20, 3]

    check_fails_and_goes_on(call, TABLE[GOOD])
    with pytest.raises(xlaops.errors.InvalidArgumentError, match=WORDS):
        jax.vmap(checked, (None, 0))(TABLE, np.stack([GOOD, BAD]))


def test_unsorted_ids_and_index_tuples_on_an_explicit_mesh():
    mesh = make_mesh("explicit")
    segments = jax.jit(
        lambda i: xlaops.math.segment_sum(TABLE, i, num_segments=8, bad_indices_policy="ERROR")
    )
    tuples = jax.jit(lambda i: xlaops.gather_nd(TABLE, jnp.stack([i, i % 2], -1), bad_indices_policy="ERROR"))
    for f, ids, words in [
        (segments, GOOD, r"segment_ids\[1\] = 0 follows 7"),
        (segments, np.sort(BAD), r"segment_ids\[7\] = 9 is out of range"),
        (tuples, BAD, r"indices\[5\] = \[9, 1\] does not index into param shape \[8,2\]"),
    ]:
        with failing(words):
            f(put(mesh, ids, P("a"))).block_until_ready()
        assert f(put(mesh, np.sort(GOOD), P("a"))).sum() > 0


@pytest.mark.parametrize(("passed_in", "dtype"), [(False, np.float32), (True, jnp.bfloat16)])
@pytest.mark.parametrize(
    ("kind", "spec"),
    [("auto", P("b", "a")), ("explicit", P("a")), pytest.param("auto", P(), marks=pytest.mark.slow)],
)
def test_a_sharded_variable_outlives_its_refusal(kind, spec, passed_in, dtype):
    mesh = make_mesh(kind)
    table, steps = Variable(put(mesh, TABLE.astype(dtype), spec)), Variable(put(mesh, 0, P()), name="steps")

    @xlaops.function
    def step(ids, target=table):
        steps.assign_add(1)
        return state.scatter_add(target, ids, 1, bad_indices_policy="ERROR").sparse_read(0)

    extra = (table,) if passed_in else ()
    for _ in range(2):
        with failing():
            step(BAD, *extra)
        step(GOOD, *extra)
    np.testing.assert_array_equal(table.numpy(), TABLE + 2 * np.bincount(GOOD, minlength=8)[:, None])
    assert table.value().sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), 2) and int(steps) == 2


def test_backends_that_cannot_report_are_refused():
    def trace():
        return jax.make_jaxpr(lambda ids: checked(TABLE, ids))(GOOD)

    no_cpu = mock.patch.object(jax, "local_devices", side_effect=RuntimeError("Unknown backend cpu"))
    with no_cpu, pytest.raises(UnimplementedError, match=r"gather: .*JAX_PLATFORMS=cuda,cpu"):
        trace()
    with mock.patch.object(jax, "default_backend", return_value="tpu"):
        with pytest.raises(UnimplementedError, match="on a TPU"):
            trace()
        assert checked(TABLE, GOOD).shape == (8, 2)
