"""The examples in docstrings, the README and docs/ run, and print what they show."""

import doctest
import importlib
import pkgutil
import re
import textwrap
from pathlib import Path

import paddle
import pytest

import paddle_fused
from paddle_fused import fastdeploy

pytestmark = [pytest.mark.host, pytest.mark.paddle_kernels]

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = ["paddle_fused"] + [
    module.name for module in pkgutil.walk_packages(paddle_fused.__path__, "paddle_fused.")
]

BLOCK = re.compile(r"^(<!-- not run -->\n)? *```python\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


class AnyPaddleVersion(doctest.OutputChecker):
    """A shape may be shown as a list, which is how Paddle printed it before 3.3."""

    def check_output(self, want, got, flags):
        want, got = (re.sub(r"paddle\.Size\((.*?)\)", r"\1", text) for text in (want, got))
        return super().check_output(want, got, flags)


def run_examples(test):
    report = []
    runner = doctest.DocTestRunner(AnyPaddleVersion(), False, doctest.NORMALIZE_WHITESPACE)
    failed, _ = runner.run(test, out=report.append, clear_globs=False)
    assert not failed, "".join(report)


def run_page(path):
    """Runs the Python blocks of a page in one namespace, and returns that."""
    text, namespace = path.read_text(), {"__name__": path.stem}
    for block in BLOCK.finditer(text):
        if block[1]:
            continue
        source, line = textwrap.dedent(block[2]), text.count("\n", 0, block.start(2))
        if ">>>" in source:
            test = doctest.DocTestParser().get_doctest(source, {}, path.name, str(path), line)
            test.globs = namespace
            run_examples(test)
        else:
            exec(compile("\n" * line + source, path, "exec"), namespace)
    return namespace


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
    [(paddle_fused, ["ops.md"]), (fastdeploy, ["fastdeploy.md", "drop-ins.md"])],
    ids=["ops", "swap"],
)
def test_the_reference_names_every_public_function(module, pages):
    text = "".join((ROOT / "docs" / page).read_text() for page in pages)
    assert [name for name in module.__all__ if not re.search(rf"\b{name}\b", text)] == []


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
