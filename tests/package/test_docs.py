"""The examples in docstrings, the README and docs/ run, and print what they show."""

import doctest
import importlib
import json
import pkgutil
import re

import paddle
import pytest
from doc_pages import ROOT, run_examples, run_page

import paddle_fused
from paddle_fused import fastdeploy

pytestmark = [pytest.mark.host, pytest.mark.paddle_kernels]

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = ["paddle_fused"] + [
    module.name for module in pkgutil.walk_packages(paddle_fused.__path__, "paddle_fused.")
]


@pytest.fixture(autouse=True)
def leave_no_trace(tmp_path, monkeypatch):
    """Examples may write files and install the swap."""
    monkeypatch.chdir(tmp_path)
    yield
    fastdeploy.install().undo()


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples(name):
    module = importlib.import_module(name)
    for test in doctest.DocTestFinder().find(module, extraglobs={"paddle": paddle}):
        run_examples(test)


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_page_examples(path):
    run_page(path)


@pytest.mark.parametrize(
    "module, pages",
    [(paddle_fused, ["ops.md"]), (fastdeploy, ["swap.md", "drop-ins.md"])],
    ids=["ops", "swap"],
)
def test_the_reference_names_every_public_function(module, pages):
    text = "".join((ROOT / "docs" / page).read_text() for page in pages)
    assert [name for name in module.__all__ if not re.search(rf"\b{name}\b", text)] == []


@pytest.mark.parametrize("path", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda path: path.name)
def test_every_link_leads_somewhere(path):
    def anchors(page):
        titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]

    for file, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / (file or path.name)
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)


def test_the_op_reference_is_what_the_docstrings_give(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    reference = importlib.import_module("tools.op_reference")
    assert reference.PAGE.read_text() == reference.page(), "run `make format`"


def test_the_published_figures_are_those_of_the_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.headline import BLOCK, headline
    from benchmarks.tables import tables

    results = json.loads((ROOT / "docs/results.json").read_text())
    assert BLOCK.search((ROOT / "README.md").read_text())[0] == headline(results)
    assert (ROOT / "docs/results.md").read_text() == tables(results)


def test_blocks_share_a_namespace_and_only_marked_ones_are_skipped(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nx = 1\n```\n"
        "<!-- not run -->\n```python\nx = 0\n```\n"
        "```sh\nmake\n```\n"
        "- A list\n  ```python\n  >>> x += 1\n  >>> x\n  2\n  ```\n"
        "<!-- not run -->\n\n```python\nx *= 5\n```\n"
    )
    assert run_page(page)["x"] == 10


@pytest.mark.parametrize(
    "source, error",
    [(">>> 1 + 1\n3", AssertionError), ("missing", NameError)],
    ids=["shown", "run"],
)
def test_a_wrong_example_fails(source, error, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```python\n{source}\n```\n")
    with pytest.raises(error):
        run_page(page)
