"""Every stateless op and its gradient against the reference, with arrays split at random over devices.

`python -m tests.sharding.sweep FIRST COUNT` runs the cases with those seeds on eight CPU devices.
"""

import contextlib
import math
import sys

import jax
import numpy as np
from jax.sharding import AxisType

from tests.oracles.calls import assert_agree, using, using_any
from tests.oracles.drawn import OPS, Draw
from xlaops._catalogue.case import main_output

MESHES = [(2,), (4,), (2, 2), (8,), (4, 2), (2, 2, 2)]
KINDS = ("automatic", "explicit", "in_shardings", "constraint")


def draw_spec(rng, mesh, shape):
    """Gives most mesh axes to a dimension each, down to shards of length 1."""
    axes, room = [[] for _ in shape], list(shape)
    for name in rng.permutation(mesh.axis_names).tolist():
        size = mesh.shape[name]
        fitting = [dim for dim, n in enumerate(room) if n % size == 0]
        if fitting and rng.random() < 0.85:
            dim = rng.choice(fitting)
            axes[dim].append(name)
            room[dim] //= size
    return jax.NamedSharding(mesh, jax.P(*(tuple(names) or None for names in axes)))


def check(seed):
    """Raises if a result is wrong. Returns whether XLA could compile the case."""
    rng = np.random.default_rng(seed)
    draw = Draw(OPS[seed % len(OPS)], rng)
    call, kind, method = draw.call(), draw.pick(*KINDS), draw.pick("cpu", "gpu", "plain", "mixed", "mixed")
    shape = draw.pick(*(shape for shape in MESHES if math.prod(shape) <= jax.device_count("cpu")))
    types = (AxisType.Explicit if kind == "explicit" else AxisType.Auto,) * len(shape)
    mesh = jax.make_mesh(
        shape, tuple("abc"[: len(shape)]), types, devices=jax.devices("cpu")[: math.prod(shape)]
    )
    inputs = call.data, call.indices, call.cotangent
    shardings = jax.tree.map(lambda x: draw_spec(rng, mesh, x.shape), inputs)

    def program(data, indices, cotangent):
        if kind == "constraint":
            data, indices, cotangent = jax.lax.with_sharding_constraint((data, indices, cotangent), shardings)
        value = call.case.call(data, indices)
        if kind == "explicit" and cotangent is not None:
            cotangent = jax.sharding.reshard(cotangent, jax.typeof(main_output(value)).sharding)
        return value, call.case.value_and_gradient(data, indices, cotangent)

    options = {"in_shardings": shardings} if kind == "in_shardings" else {}
    jitted = jax.jit(program, **options, compiler_options={"xla_backend_optimization_level": 0})
    specs = jax.tree.map(lambda x, where: f"{x.dtype}{list(x.shape)} {where.spec}", inputs, shardings)
    try:
        with (
            using_any(rng) if method == "mixed" else using(method),
            jax.set_mesh(mesh) if kind == "explicit" else contextlib.nullcontext(),
        ):
            placed = jax.device_put(inputs, shardings) if kind in ("automatic", "explicit") else inputs
            found = jax.device_get(jitted(*placed))
        expected = call.by_reference()
        assert_agree(found, (expected[0], expected), "A result")
    except Exception as error:
        if kind == "in_shardings" and len(set(shape)) > 1 and "than dynamic slice dimension" in str(error):
            return False  # The compiler's refusal that docs/limits.md describes.
        error.add_note(f"Seed {seed}: {call.op} {call.options}, {method}, {kind} {shape}, {specs}")
        raise
    return True


def main(first, count):
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_numpy_dtype_promotion", "strict")
    failed = refused = 0
    for seed in range(first, first + count):
        print(seed, end="\r", file=sys.stderr, flush=True)  # XLA aborts the process on some faults.
        try:
            refused += not check(seed)
        except Exception as error:
            failed += 1
            print(f"{error.__notes__[-1]}\n  {type(error).__name__}: {str(error)[:300]!r}", flush=True)
        if seed % 100 == 0:
            jax.clear_caches()
    print(f"{count - failed - refused} of {count} cases match the reference, and XLA refused {refused}.")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
