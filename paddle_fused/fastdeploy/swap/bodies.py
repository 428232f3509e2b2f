"""Reads from FastDeploy's source what a signature does not tell: how it makes and uses logits.

A model or a runner that does anything else with them, in any release or fork, stays as it is.
"""

from __future__ import annotations

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

# The head, the cast, and perhaps the fill of the padding, as `ast.unparse` writes them.
_PLAIN_HEAD = re.compile(
    r"logits = self\.(?P<head>lm_head|model\.layers\[str\(0\)\]\.shared_head)\(hidden_states?\)\n"
    r"logits = (logits\.astype\(|paddle\.cast\(logits, )paddle\.float32\)\n"
    r"(logits\[:, self\.(?P<vocab>\w+):\] = -float\('inf'\)\n)?"
    r"return logits"
)


class Head(NamedTuple):
    find: Callable[[Any], Any]  # the layer, in its model
    vocab_size: str | None  # the model's attribute, if the columns from there on are padding


def _definition(source: Any) -> Any:
    """None if there is no source to read."""
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(source))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None


@functools.cache
def plain_head(compute_logits: Callable[..., Any]) -> Head | None:
    """None unless that method only casts and pads the output of a layer."""
    definition = None if hasattr(compute_logits, "__wrapped__") else _definition(compute_logits)
    if not isinstance(definition, ast.FunctionDef):
        return None
    statements = definition.body[ast.get_docstring(definition) is not None :]
    if not (found := _PLAIN_HEAD.fullmatch("\n".join(map(ast.unparse, statements)))):
        return None
    if found["head"] == "lm_head":
        return Head(lambda model: model.lm_head, found["vocab"])
    return Head(lambda model: model.model.layers["0"].shared_head, found["vocab"])


def _uses(method: ast.AST) -> Iterator[str]:
    """Of the variables that get the result of `compute_logits`: the function that each is passed
    to, or else the code around it."""
    parents = {child: node for node in ast.walk(method) for child in ast.iter_child_nodes(node)}
    names = set()
    for node in ast.walk(method):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".compute_logits"):
            statement = parents[node]
            if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
                names.add(statement.targets[0].id)
            else:
                yield ast.unparse(statement)
    for node in ast.walk(method):
        if isinstance(node, ast.Name) and node.id in names and isinstance(node.ctx, ast.Load):
            user = parents[parents[node]] if isinstance(parents[node], ast.Dict) else parents[node]
            yield ast.unparse(user.func if isinstance(user, ast.Call) else user)


@functools.cache
def uses_of_logits(runner: type) -> frozenset[str]:
    """In all the methods of a class and of its bases."""
    uses = set()
    for kind in runner.__mro__:
        if kind.__module__ in ("builtins", "abc"):
            continue
        if (definition := _definition(kind)) is None:
            uses.add(f"{kind.__name__}, which has no source")
        else:
            uses.update(use for method in definition.body for use in _uses(method))
    return frozenset(uses)
