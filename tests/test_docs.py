"""The code in the README and the docs runs, and their links lead somewhere."""

import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import gpflow_modular as gm

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.md")])
# A block marked `python` is run. One marked `py` is a signature, or needs more than a test has.
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def examples(page):
    """The page's blocks, compiled so that a traceback gives the page's own line numbers."""
    text = page.read_text("utf-8")
    return [
        compile("\n" * text.count("\n", 0, block.start(2)) + block[2], page, "exec")
        for block in BLOCK.finditer(text)
        if block[1] == "python"
    ]


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page([page for page in PAGES if "```python" in page.read_text("utf-8")])
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    blocks, namespace = examples(page), {"__name__": "page"}
    assert len(blocks) == page.read_text("utf-8").count("```python")
    for block in blocks:
        exec(block, namespace)
    plt.close("all")


@each_page(PAGES)
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    readme = prose(ROOT / "README.md")
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme]


def test_the_reference_covers_every_public_name():
    code = " ".join(re.findall(r"`([^`]+)`", prose(ROOT / "docs/api.md")))
    names = {*gm.__all__, *gm.likelihoods.__all__, *gm.metrics.__all__, *gm.plotting.__all__}
    assert not names - set(re.findall(r"\w+", code))


def test_the_quickstart_beats_every_module_and_is_close_to_pooled_training(capsys):
    runpy.run_path(str(ROOT / "examples/quickstart.py"), run_name="__main__")
    rows = re.findall(r"^(.+?) +(\d\.\d+) +(-?\d+\.\d+)$", capsys.readouterr().out, re.MULTILINE)
    *modules, meta, pooled = [(float(rmse), float(nlpd)) for _, rmse, nlpd in rows]
    assert len(modules) == 4
    assert all(meta[0] < module[0] and meta[1] < module[1] for module in modules)
    assert meta[0] < 1.1 * pooled[0] and meta[1] < pooled[1] + 0.05
