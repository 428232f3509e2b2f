"""Runs the Python blocks of the manual."""

import doctest
import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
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


def run_page(path, section=None):
    """Runs the Python blocks of a page or of one section in one namespace, and returns that."""
    text, namespace = path.read_text(), {"__name__": path.stem}
    span = re.search(rf"## {section}\n(?s:.*?)\n## ", text).span() if section else ()
    for block in BLOCK.finditer(text, *span):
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
