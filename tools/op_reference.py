"""Writes docs/ops.md from the docstrings: `python -m tools.op_reference`. It needs no build."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from tools.recipe import ROOT

PAGE = ROOT / "docs/ops.md"
FAMILIES = {
    "Gated activations": ["activation"],
    "Quantisation": ["quant"],
    "Dropout": ["dropout"],
    "Mixture of experts": ["moe", "layer"],
    "Sampling": ["sampling", "speculative", "sampler", "scoring"],
}
OPENING = """\
<!-- Written from the docstrings by `make format`. -->
# Op reference

Every op has [the same guarantees](guarantees.md). In shapes, T is tokens, E experts, M rows of
capacity for each expert, K choices for each token, H the width, B requests, N >= B the rows of a
buffer, and V the vocabulary.

```python
import paddle

from paddle_fused import *
```"""
COLUMNS = {"Args:": "Argument", "Attributes:": "Field", "Raises:": "Raises"}


def _public(body: list[ast.stmt]) -> list[ast.FunctionDef | ast.ClassDef]:
    """Records come after the functions that take or return them."""
    nodes = [node for node in body if isinstance(node, (ast.FunctionDef, ast.ClassDef))]
    documented = [node for node in nodes if ast.get_docstring(node) and node.name[0] != "_"]
    return sorted(documented, key=lambda node: "Attributes:" in str(ast.get_docstring(node)))


def _prose(text: str) -> str:
    """On one line. A page of the manual becomes a link."""

    def link(page: re.Match[str]) -> str:
        return f"[{(page[3] or page[2]).replace('-', ' ')}]({page[1]})"

    return re.sub(r"docs/((\w+)\.md(?:#([\w-]+))?)", link, " ".join(text.split()))


def _paragraph(text: str) -> str:
    head, _, rest = text.partition("\n")
    if head.startswith(">>>"):
        return f"```python\n{text}\n```"
    if head not in COLUMNS:
        return _prose(text)
    rows = [f"| {COLUMNS[head]} | Meaning |", "|---|---|"]
    for entry in re.split(r"\n(?= {4}\S)", rest):
        names, _, meaning = _prose(entry).partition(": ")
        rows.append(f"| `{names.replace(', ', '`, `')}` | {meaning} |")
    return "\n".join(rows)


def _signature(name: str, function: ast.FunctionDef) -> str:
    for argument in ast.walk(function.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    arguments = re.sub(r"^self(, )?", "", ast.unparse(function.args)).replace("'", '"')
    return f"`{name}({arguments})`"


def _section(node: ast.FunctionDef | ast.ClassDef, name: str) -> Iterator[str]:
    yield f"{'####' if '.' in name else '###'} {name}"
    for call in [node, *node.body]:
        if isinstance(call, ast.FunctionDef) and call.name in (node.name, "__init__"):
            if "property" not in map(ast.unparse, call.decorator_list):
                yield _signature(name, call)
    yield from map(_paragraph, str(ast.get_docstring(node)).split("\n\n"))
    if isinstance(node, ast.ClassDef):
        for method in _public(node.body):
            yield from _section(method, f"{name}.{method.name}")


def page() -> str:
    index, sections = ["| Family | Names |", "|---|---|"], []
    for family, modules in FAMILIES.items():
        sources = [(ROOT / f"paddle_fused/{module}.py").read_text() for module in modules]
        nodes = [node for source in sources for node in _public(ast.parse(source).body)]
        links = ", ".join(f"[`{node.name}`](#{node.name.lower()})" for node in nodes)
        index.append(f"| {family} | {links} |")
        sections += [
            f"## {family}",
            *(part for node in nodes for part in _section(node, node.name)),
        ]
    return "\n\n".join([OPENING, "\n".join(index), *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
