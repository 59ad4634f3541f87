"""The public class for the edges of a graph."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xlaops._core.arguments import as_choice, require_callable
from xlaops._core.arrays import (
    Array,
    ArrayLike,
    as_array,
    as_scalar,
    is_variable,
    read,
    require_kind,
)
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import check_result_size, show
from xlaops._core.ops import op
from xlaops._graph import graphs
from xlaops._graph.arguments import read_weights, require_rows
from xlaops._graph.edge_ids import read_route, restored
from xlaops._graph.methods.prepared import Prepared
from xlaops._graph.propagation import propagate
from xlaops._graph.route import Route
from xlaops._indexing.meanings import unsorted_dtype

_HOWS = ("sum", "mean", "sqrt_n", "min", "max")


def _read_rows(value: ArrayLike, argument: str, length: int, noun: str) -> Array:
    rows = as_array(value, argument)
    require_kind(rows.dtype, argument, ("bool", "integer", "float", "complex"))
    if rows.shape[:1] != (length,):
        raise InvalidArgumentError(
            f"{argument} must have a row for each of the {length} {noun}, but has shape {show(rows.shape)}."
        )
    return rows


def _read_reduction(rows: Array, argument: str, how: Any, fill_value: Any) -> tuple[Array, str, Any]:
    how = as_choice(how, "how", _HOWS)
    rows = rows.astype(dtype) if (dtype := unsorted_dtype(how, rows.dtype)) != rows.dtype else rows
    require_rows(rows, argument, how)
    return rows, how, _read_fill(fill_value, rows)


def _read_fill(value: Any, rows: Array) -> Any:
    return None if value is None else as_scalar(value, "fill_value", rows.dtype)


def _read_weights(value: ArrayLike, count: int, nodes: Array) -> Array:
    shape = read(value, "weights").shape
    fits = len(shape) <= nodes.ndim and all(
        n in (1, size) for n, size in zip(shape[1:], nodes.shape[1:], strict=False)
    )
    if shape[:1] != (count,) or not fits:
        raise InvalidArgumentError(
            f"weights must hold one number for each edge, in shape [{count}], or have leading dimensions of "
            f"a row of nodes[shape={show(nodes.shape)}] after that, but has shape {show(shape)}."
        )
    return read_weights(value, "weights", shape, nodes.dtype)


def _is_one_array(node: Any) -> bool:
    """A list of numbers is an array, and one of arrays is a pytree."""
    return is_variable(node) or (
        type(node) is list and all(map(np.isscalar, jax.tree.leaves(node))) and bool(node)
    )


@jax.tree_util.register_pytree_node_class
class Edges:
    """The edges of a graph, a mesh or a grid. It is a pytree, so pass it to a jitted function as an argument.

    Known ids are sorted once on the host. Reductions and their gradients then have the same bits on every
    run, and need no scatter but a CPU's ordered one. Traced ids are taken as they are. Arrays with a row for
    each edge are in the order of `senders`.

    Args:
        senders: The node that each edge leaves. An edge with a negative end is padding, and so is one with a
            traced end that is too large.
        receivers: The node that each edge enters.
        num_senders: The number of nodes that may send.
        num_receivers: The number of nodes that may receive.
        max_edges: Pads the edges to this number. Graphs that agree in the three numbers then share one
            compiled step, which reads up to twice as many rows.

    Raises:
        InvalidArgumentError: If known ids are out of range, or the ids are not 1-D, or more than `max_edges`.

    Examples:
        >>> import xlaops
        >>> edges = xlaops.sparse.Edges([0, 2, 1], [1, 1, 0], 3, 2)
        >>> edges.aggregate([1.0, 2.0, 5.0], "mean").tolist()
        [2.0, 3.0]
    """

    @op
    def __init__(
        self,
        senders: ArrayLike,
        receivers: ArrayLike,
        num_senders: int,
        num_receivers: int,
        *,
        max_edges: int | None = None,
    ) -> None:
        self._route = read_route(senders, receivers, num_senders, num_receivers, max_edges)
        self._padded = max_edges is not None and isinstance(self._route.inward, Prepared)

    def tree_flatten(self) -> tuple[tuple[Route], bool]:
        return (self._route,), self._padded

    @classmethod
    def tree_unflatten(cls, padded: bool, children: Any) -> "Edges":
        edges = object.__new__(cls)
        edges._route, edges._padded = children[0], padded
        return edges

    def __getstate__(self) -> dict[str, Any]:
        kind = (
            "padded" if self._padded else "prepared" if isinstance(self._route.inward, Prepared) else "traced"
        )
        ends = {"senders": np.asarray(self.senders), "receivers": np.asarray(self.receivers)}
        return ends | {"sizes": (self.num_senders, self.num_receivers), "kind": kind}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._route, self._padded = restored(**state), state["kind"] == "padded"

    def __repr__(self) -> str:
        return f"<Edges from {self.num_senders} senders to {self.num_receivers} receivers>"

    @property
    def senders(self) -> jax.Array:
        """The node that each edge leaves; -1 for padding."""
        return self._route.senders

    @property
    def receivers(self) -> jax.Array:
        """The node that each edge enters; -1 for padding."""
        return self._route.receivers

    @property
    def num_senders(self) -> int:
        """The number of nodes that may send."""
        return self._route.num_senders

    @property
    def num_receivers(self) -> int:
        """The number of nodes that may receive."""
        return self._route.num_receivers

    @property
    def num_edges(self) -> int:
        """The number of edges, padding included; in a stack, of each graph."""
        return self.senders.shape[-1]

    def _single(self) -> Route:
        if self.senders.ndim != 1:
            raise InvalidArgumentError(
                f"These are stacked Edges, whose ids have shape {show(self.senders.shape)}. Use them under "
                "jax.vmap."
            )
        return self._route

    def _launch(self, function: Any, how: str | None, length: int, rows: Array, *others: Any) -> jax.Array:
        for count in (length, self.num_edges):
            check_result_size((count, *rows.shape[1:]))
        return graphs.launch(function, how, length, self._single(), rows, *others)

    def _edge_rows(self, value: ArrayLike, argument: str) -> Array:
        return _read_rows(value, argument, self.num_edges, "edges, padding included")

    @op
    def aggregate(
        self,
        nodes: ArrayLike,
        how: str = "sum",
        weights: ArrayLike | None = None,
        *,
        fill_value: ArrayLike | None = None,
    ) -> jax.Array:
        """Returns `reduce(at_senders(nodes) * weights, how)`, without storing a row for each edge.

        Args:
            nodes: A row for each sender.
            how: As in `reduce`.
            weights: A number for each edge, `[edges]`; or for each of its heads or channels, with the leading
                dimensions of a row after that. Any of those may be 1.
            fill_value: As in `reduce`.
        """
        nodes = _read_rows(nodes, "nodes", self.num_senders, "senders")
        nodes, how, fill = _read_reduction(nodes, "nodes", how, fill_value)
        if weights is not None:
            weights = _read_weights(weights, self.num_edges, nodes)
        return self._launch(graphs.reduce_nodes, how, self.num_receivers, nodes, weights, fill)

    @op
    def reduce(
        self, values: ArrayLike, how: str = "sum", *, fill_value: ArrayLike | None = None
    ) -> jax.Array:
        """Returns a row for each receiver, as `xlaops.math.unsorted_segment_<how>` does.

        Args:
            values: A row for each edge.
            how: "sum", "mean", "sqrt_n", "min" or "max".
            fill_value: The result for a receiver with no edge, in place of 0 or the dtype's finite limit.
        """
        values, how, fill = _read_reduction(self._edge_rows(values, "values"), "values", how, fill_value)
        return self._launch(graphs.reduce_edges, how, self.num_receivers, values, fill)

    @op
    def softmax(self, scores: ArrayLike) -> jax.Array:
        """Normalises a row for each edge over the edges of its receiver. Padding gives 0."""
        scores = self._edge_rows(scores, "scores")
        require_kind(scores.dtype, "scores", ("float",))
        return self._launch(graphs.softmax, None, self.num_edges, scores)

    @op
    def at_senders(self, nodes: ArrayLike, *, fill_value: ArrayLike | None = None) -> jax.Array:
        """Returns the row of each edge's sender. Padding gives `fill_value`, or 0."""
        return self.reversed()._at_ends(nodes, "senders", fill_value)

    @op
    def at_receivers(self, nodes: ArrayLike, *, fill_value: ArrayLike | None = None) -> jax.Array:
        """Returns the row of each edge's receiver. Padding gives `fill_value`, or 0."""
        return self._at_ends(nodes, "receivers", fill_value)

    def _at_ends(self, nodes: ArrayLike, noun: str, fill_value: Any) -> jax.Array:
        nodes = _read_rows(nodes, "nodes", self.num_receivers, noun)
        return self._launch(graphs.at_receivers, None, self.num_edges, nodes, _read_fill(fill_value, nodes))

    def reversed(self) -> "Edges":
        """Returns the same edges, from the receivers to the senders. Nothing is prepared again."""
        return self.tree_unflatten(self._padded, [self._route.reversed()])

    @op
    def dot(self, sender_rows: ArrayLike, receiver_rows: ArrayLike) -> jax.Array:
        """Returns `(at_senders(sender_rows) * at_receivers(receiver_rows)).sum(-1)`, and stores neither.

        Args:
            sender_rows: A row for each sender, such as `[senders, heads, width]`.
            receiver_rows: A row of the same shape and dtype for each receiver.
        """
        left = _read_rows(sender_rows, "sender_rows", self.num_senders, "senders")
        require_kind(left.dtype, "sender_rows", ("integer", "float", "complex"))
        right = as_array(receiver_rows, "receiver_rows", left.dtype)
        right = _read_rows(right, "receiver_rows", self.num_receivers, "receivers")
        if left.ndim < 2 or left.shape[1:] != right.shape[1:]:
            raise InvalidArgumentError(
                "sender_rows and receiver_rows must have rows of one shape, with a last axis to sum over, "
                f"but have shapes {show(left.shape)} and {show(right.shape)}."
            )
        return self._launch(graphs.dot, None, self.num_edges, left, right)

    @op
    def propagate(
        self,
        message: Callable[[Any, Any, Any], Any],
        sender_data: Any = None,
        receiver_data: Any = None,
        edge_data: Any = None,
        how: str = "sum",
    ) -> Any:
        """Returns `reduce(message(at_senders(sender_data), at_receivers(receiver_data), edge_data), how)`.

        If a message is shown to treat each edge by itself, padding reaches no value or derivative, and a
        large one gets some of the edges at a time and is computed again for each derivative. Any other
        message gets all the edges, and `methods.explain` says why.

        Args:
            message: It takes the three, with a row for each edge, and returns a pytree with a row for each.
                It is traced once, and may close over parameters.
            sender_data: A pytree with a row for each sender, or None.
            receiver_data: A pytree with a row for each receiver, or None.
            edge_data: A pytree with a row for each edge, or None.
            how: As in `reduce`. "min" and "max" store the messages.

        Raises:
            InvalidArgumentError: If the data or the messages have the wrong numbers of rows.

        Examples:
            >>> import numpy as np, xlaops
            >>> edges, x = xlaops.sparse.Edges([0, 2, -1], [1, 1, 0], 3, 3), np.array([1.0, 2.0, 6.0])
            >>> edges.propagate(lambda there, here, _: 1 / (there - here), x, x).tolist()
            [0.0, -0.75, 0.0]
        """
        require_callable(message, "message")
        how, counts = as_choice(how, "how", _HOWS), (self.num_senders, self.num_receivers, self.num_edges)
        named, structure = jax.tree.flatten_with_path((sender_data, receiver_data, edge_data), _is_one_array)
        places, arrays = [], []
        for (side, *path), leaf in named:
            places.append(place := ("senders", "receivers", "edges")[side.idx])
            argument = f"{place[:-1]}_data{jax.tree_util.keystr(tuple(path))}"
            arrays.append(jnp.asarray(_read_rows(leaf, argument, counts[side.idx], place)))
        if not arrays:
            raise InvalidArgumentError(
                "message needs rows to work on. Pass sender_data, receiver_data or edge_data."
            )

        def of_rows(*rows: jax.Array) -> Any:
            return message(*jax.tree.unflatten(structure, rows))

        return propagate(
            of_rows, how, self._single(), places, arrays, functools.partial(self.reduce, how=how)
        )
