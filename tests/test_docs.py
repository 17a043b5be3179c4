"""The Python blocks of the README and the docs run. Those of one page share a namespace.

A block that is followed by one marked `output` must print that, but for its numbers and the order of a table's rows.
With CASPAR_UPDATE_DOCS set, those are written instead.
"""

import linecache
import os
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```output\n(.*?)^```)?", re.MULTILINE | re.DOTALL)


def wording(text):
    return sorted(re.sub(r"[\d.,e+-]*\d( [kMGT]B)?|[ -]", "", text).splitlines())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_blocks_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}

    def run(block):
        padding = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback shows the page's own line
        monkeypatch.setitem(linecache.cache, page.name, (0, None, text.splitlines(True), page.name))  # for kernels
        exec(compile(padding + block[1], page.name, "exec"), namespace)
        printed = capsys.readouterr().out
        if block[2] is None:
            return block[0]
        assert "CASPAR_UPDATE_DOCS" in os.environ or wording(printed) == wording(block[2])
        return f"{text[block.start() : block.start(2)]}{printed}```"

    if (updated := BLOCK.sub(run, text)) != text and "CASPAR_UPDATE_DOCS" in os.environ:
        page.write_text(updated, encoding="utf-8")


def test_the_reference_is_current():
    pytest.importorskip("torch"), pytest.importorskip("jax")
    script = runpy.run_path(str(ROOT / "scripts" / "reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "Run python scripts/reference.py"


@pytest.mark.parametrize("page", ["architecture", "algorithms", "contributing"])
def test_the_files_that_are_named_exist(page):
    paths = re.findall(r"`([\w/]+(?:/|/\w+\.py))`", (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8"))
    missing = [path for path in paths if not (ROOT / path).exists() and not any((ROOT / "src").rglob(path))]
    assert paths and not missing
