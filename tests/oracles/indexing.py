"""Strategies for scatters, gathers and segment ops. `hostile` adds what TensorFlow treats differently."""

import numpy as np
from hypothesis import strategies as st

from tests.oracles.calls import Call, shapes, sources

INDEX_DTYPES = ("int32", "int64")
NARROW_INDEX_DTYPES = ("int32", "int8", "int16", "uint8")


def _values(draw, source, shape, hostile):
    if hostile and "float" in source.dtype.name and draw(st.booleans()):
        return np.asarray(source.with_nan(*shape, 1)).reshape(shape)
    return np.asarray(source.values(*shape))


def _indices(draw, source, shape, sizes, hostile):
    """Returns indices and the options that they need."""
    dtype = draw(st.sampled_from(NARROW_INDEX_DTYPES if hostile else INDEX_DTYPES))
    if hostile and draw(st.booleans()):
        indices = source.rng.integers(-1, np.add(sizes, 1), shape)
        return np.asarray(indices).astype(dtype), {"bad_indices_policy": "IGNORE"}
    return np.asarray(source.rng.integers(0, sizes, shape)).astype(dtype), {}


@st.composite
def scatters(draw, dtypes_by_op, hostile=False):
    op = draw(st.sampled_from(sorted(dtypes_by_op)))
    source, shape = draw(sources(dtypes_by_op[op])), draw(shapes(1, 4))
    depth, batch = (
        draw(st.integers(1, len(shape))),
        draw(shapes(1, 2, (3, 2, 1, 0) if hostile else (3, 2, 1))),
    )
    indices, options = _indices(draw, source, (*batch, depth), shape[:depth], hostile)
    special = hostile and not op.endswith(
        ("mul", "div")
    )  # There, the order decides between NaN and infinity.
    updates = _values(draw, source, batch + shape[depth:], special)
    if op == "scatter_nd":
        return Call(op, {"updates": updates}, {"indices": indices}, options | {"shape": shape})
    target = {"input" if op.endswith("aliasing_add") else "tensor": _values(draw, source, shape, special)}
    return Call(op, target | {"updates": updates}, {"indices": indices}, options)


@st.composite
def gathers(draw, dtypes, hostile=False):
    op = draw(st.sampled_from(["gather", "gather_nd", "nn.embedding_lookup"]))
    source, shape, picks = draw(sources(dtypes)), draw(shapes(2, 4)), draw(shapes(0, 2))
    if op == "nn.embedding_lookup":
        ids, options = _indices(draw, source, picks, shape[0], hostile)
        if source.dtype.name in ("float32", "float64"):
            options["max_norm"] = draw(st.sampled_from([1.3, 3.1, None]))
        return Call(op, {"params": source.values(*shape)}, {"ids": ids}, options)
    batch_dims = draw(st.integers(0, len(shape) - 1))
    axis = draw(st.integers(batch_dims, len(shape) - 1))
    if op == "gather":
        indices, options = _indices(draw, source, shape[:batch_dims] + picks, shape[axis], hostile)
        options["axis"] = draw(st.sampled_from([axis, axis - len(shape)]))
    else:
        sizes = shape[batch_dims : axis + 1]
        picks = picks if hostile else picks or (1,)  # TensorFlow has no gradient for a lone index tuple.
        indices, options = _indices(draw, source, (*shape[:batch_dims], *picks, len(sizes)), sizes, hostile)
    params = _values(draw, source, shape, hostile)
    return Call(op, {"params": params}, {"indices": indices}, options | {"batch_dims": batch_dims})


@st.composite
def segments(draw, dtypes_by_op, hostile=False):
    name = draw(st.sampled_from(sorted(dtypes_by_op)))
    source, count = draw(sources(dtypes_by_op[name])), draw(st.sampled_from([3, 1, 6]))
    rows, options = draw(st.sampled_from([(7,), (4,), (1,)])), {}
    if name.startswith("unsorted"):
        rows = draw(st.sampled_from([rows, (2, 3)]))
        ids, options["num_segments"] = source.rng.integers(-1, count, rows), count
    else:
        ids = np.sort(source.rng.integers(0, count, rows))
    data = _values(
        draw, source, rows + draw(shapes(0, 2)), hostile and not name.endswith(("prod", "softmax"))
    )
    if name.endswith("prod"):
        data[source.rng.random(data.shape) < 0.2] = 0
    if hostile and name.endswith("softmax"):
        data[source.rng.random(data.shape) < 0.4] = -np.inf
    if hostile and not name.endswith(("argmax", "argmin", "softmax")):
        options["fill_value"] = draw(st.sampled_from([None, 1, -3]))
    return Call(
        f"math.{name}",
        {"data": data},
        {"segment_ids": ids.astype(draw(st.sampled_from(INDEX_DTYPES)))},
        options,
    )
