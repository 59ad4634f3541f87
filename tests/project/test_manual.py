"""Every Python block of the README and the manual runs, in order, one namespace to a page."""

import importlib.util
import re

import jax
import numpy as np
import pytest

import xlaops.testing
from tests.support import ROOT, slow_unless

BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")] if BLOCK.search(page.read_text())]
USES_NNX = re.compile(r"\bnnx\b")


def skip_if_absent(*packages):
    """Imports nothing, so a package that is installed but broken goes on to fail the test."""
    for package in packages:
        if not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")


def excuse_for_nnx():
    """Says why NNX's blocks cannot run. Flax lags behind the newest JAX only, so others have no excuse."""
    if jax.__version_info__ >= (0, 12, 2):
        try:
            importlib.import_module("flax.nnx")
        except ImportError as error:
            return f"flax.nnx cannot be imported beside JAX {jax.__version__}: {error}"
    return None


@pytest.mark.parametrize(
    "page", [slow_unless(page.name == "README.md", page, id=page.name) for page in sorted(PAGES)]
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning:(keras|flax|jraph|equinox)")
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace, left_out = page.read_text(), {"__name__": "manual"}, []
    assert re.search(r"^\s*assert ", "".join(BLOCK.findall(text)), re.MULTILINE), "The page checks nothing."
    skip_if_absent(*re.findall(r"^import (optax|orbax|equinox|keras|jraph|haiku)\b", text, re.MULTILINE))
    with jax.numpy_dtype_promotion("standard"):
        for block in BLOCK.finditer(text):
            line = text.count("\n", 0, block.start(1))
            if USES_NNX.search(block[1]) and (excuse := excuse_for_nnx()):
                left_out.append(line)
            else:
                exec(compile("\n" * line + block[1], str(page), "exec"), namespace)
    if left_out:
        pytest.skip(f"{page.name} passed but for its blocks at lines {left_out}, as {excuse}")


PAIR = re.compile(r"\| (\w+) \| `(.*)` \| `(.*)` \|")
TABLE = (ROOT / "docs/porting.md").read_text().partition("| Library | Its call | Ours |\n|---|---|---|\n")[2]
ROWS = TABLE.partition("\n\n")[0].splitlines()
PAIRS = [pair.groups() for pair in map(PAIR.fullmatch, ROWS) if pair]
LIBRARIES = {  # The package to look for, and the imports that its calls need.
    "Flax": ("flax", "from flax import linen"),
    "Equinox": ("equinox", "import equinox as eqx"),
    "Keras": ("keras", "import keras"),
    "JAX": ("jax", ""),
    "PyTorch": ("torch", "import torch, torch.nn.functional as F"),
    "PyG": ("torch_geometric", "import torch; from torch_geometric.utils import scatter, softmax"),
}


def test_the_table_of_pairs_is_read_whole_and_has_every_library():
    assert [row for row in ROWS if not PAIR.fullmatch(row)] == []
    assert {library for library, _, _ in PAIRS} == set(LIBRARIES)


@pytest.mark.parametrize(("library", "theirs", "ours"), PAIRS, ids=[pair[1] for pair in PAIRS])
@pytest.mark.filterwarnings("ignore")  # Importing PyG calls the deprecated `torch.jit.script`.
def test_the_calls_of_other_libraries_match_ours(library, theirs, ours):
    rng, names = np.random.default_rng(0), {"n": 4, "jax": jax, "jnp": jax.numpy, "np": np, "xlaops": xlaops}
    names |= {name: getattr(xlaops, name) for name in ("math", "nn", "sparse")}
    package, imports = LIBRARIES[library]
    skip_if_absent(package)
    exec(imports, names)
    shapes = {"x": (2, 5, 4, 3), "c": (2, 3, 5, 4), "rows": (5, 3), "table": (4, 3), "w": (3, 3, 3, 3)}
    arrays = {key: rng.standard_normal(shape, np.float32) for key, shape in shapes.items()}
    arrays |= {
        "ids": np.array([3, 0, 3, 1, 0]),
        "senders": rng.integers(4, size=5),
        "bags": rng.integers(3, size=(4, 2)),
    }
    convert = names["torch"].tensor if "torch" in names else jax.numpy.asarray
    with jax.numpy_dtype_promotion("standard"):
        expected = eval(theirs, names | {key: convert(x) for key, x in arrays.items()})
    xlaops.testing.TestCase().assertAllClose(eval(ours, names | arrays), np.asarray(expected))
