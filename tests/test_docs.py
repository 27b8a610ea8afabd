import re
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import medppl

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    names = {}
    for snippet in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(snippet, page.name, "exec"), names)
    plt.close("all")
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target


def test_the_api_page_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    for name in [*medppl.__all__, *medppl.models.__all__, *medppl.plots.__all__]:
        assert re.search(rf"`(medppl\.)?{name}\b", text), name


def test_the_demo_passes_without_warnings():
    run = subprocess.run(
        [sys.executable, "-m", "medppl"], capture_output=True, text=True, check=True
    )
    assert all(part in run.stdout for part in ("test accuracy", "Validation passed", "ess_bulk"))
    assert "Warning" not in run.stderr
