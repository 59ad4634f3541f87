"""The command that writes the published figures."""

import json
import re
from pathlib import Path

import pytest

from bench.publish import pages, run
from bench.rows import Row

ROOT = Path(__file__).parents[2]
COSTS = {f"{side} {key}": x for side, x in [("jax", 1), ("xlaops", 3)] for key in ("compile s", "temp MB")}
ROWS = [
    Row(
        "models", name, mode, {"jax": ms, "xlaops": 1}, COSTS | {"x round the model": 1}, notes={"kind": "3D"}
    )
    for name, ms in [("a", 2), ("b", 8.0001)]
    for mode in ("inference", "training step")
]


def test_a_block_is_written_anew_and_the_rest_is_kept(tmp_path):
    run.Run("a machine", 7, ROWS).save(tmp_path / "rows.json")
    saved = run.Run.load(tmp_path / "rows.json")
    page = "Before.\n<!-- figures: models -->old<!-- end -->\n<!-- figures: machine --><!-- end -->\nAfter."
    text = pages.with_figures(page, saved)
    assert "| 3D U-Nets | 2 | 4.0x (2.0x) | 4.0x (2.0x) |  | 3.0x | 3.0x |" in text and "a machine" in text
    assert text.startswith("Before.\n") and text.endswith("\nAfter.") and "old" not in text
    assert pages.with_figures(text, saved) == text


@pytest.mark.parametrize("page", pages.PAGES)
def test_every_block_of_a_page_can_be_written(page):
    text = (ROOT / page).read_text()
    marks = re.findall("<!-- (?:figures|end)", text)
    assert marks and marks == ["<!-- figures", "<!-- end"] * (len(marks) // 2)
    assert pages.with_figures(text, run.Run("a machine", 7, ROWS)) != text


@pytest.mark.slow
def test_finished_parts_are_not_run_again(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    parts = ["--suite random --rows 2 --rounds 1 --tune-worst 0 --peers jax --seed {seed}"]
    assert len(run.measure(3, tmp_path, parts).of("random")) == 2
    (path,) = tmp_path.iterdir()
    path.write_text(json.dumps({"machine": "another", "rows": []}))
    assert run.measure(3, tmp_path, parts) == run.Run("another", 3, [])
