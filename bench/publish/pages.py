"""Writing figures into a page. `<!-- figures: NAME -->` and `<!-- end -->` enclose each block of them."""

import re
from collections.abc import Callable

from bench.publish import listings, summaries
from bench.publish.run import Run

PAGES = ("README.md", "docs/performance.md", "docs/benchmarks.md")
_BLOCK = re.compile(r"<!-- figures: (\w+) -->.*?<!-- end -->", re.DOTALL)


def machine(run: Run) -> str:
    """What the figures were measured on."""
    return f"Measured on: {run.machine}."


_SUMMARIES = ("headline_models", "headline_ops", "models", "ops", "steps", "peers", "convolutions")
_LISTINGS = ("commands", "training", "inference", "embeddings", "graph_layers", "edge_methods", "programs")
_LISTINGS_OF_OPS = ("slow_ops", "known_layers", "single_ops", "bags", "calls")
BLOCKS: dict[str, Callable[[Run], str]] = {
    "machine": machine,
    **{name: getattr(summaries, name) for name in _SUMMARIES},
    **{name: getattr(listings, name) for name in (*_LISTINGS, *_LISTINGS_OF_OPS)},
}


def with_figures(text: str, run: Run) -> str:
    """Returns a page with each of its blocks written anew."""
    return _BLOCK.sub(lambda x: f"<!-- figures: {x[1]} -->\n\n{BLOCKS[x[1]](run)}\n\n<!-- end -->", text)
