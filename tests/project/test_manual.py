"""Every Python block of the README and the manual runs, in order, one namespace to a page."""

import re

import jax
import pytest

from tests.project.support import ROOT

BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")] if BLOCK.search(page.read_text())]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "manual"}
    for package in ("optax", "orbax.checkpoint"):
        if re.search(rf"^import {package}", text, re.MULTILINE):
            pytest.importorskip(package)
    with jax.numpy_dtype_promotion("standard"):
        for block in BLOCK.finditer(text):
            lines_before = "\n" * text.count("\n", 0, block.start(1))
            exec(compile(lines_before + block[1], str(page), "exec"), namespace)
    assert len(namespace) > 2
