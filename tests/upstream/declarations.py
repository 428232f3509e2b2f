"""Reads from a FastDeploy tree what its ops and functions take and return.

An op has a pybind function for eager mode, a registered chain for graphs, or both:

    bound        the pybind function's parameters, with `?` after an optional one
    keywords     whether they may be passed by name
    returns      "list", "tensor" or "nothing"
    registered   the chain's inputs, and then its attributes
    outputs      how many outputs the chain declares

A Python function has only `parameters`.
"""

import ast
import re
from pathlib import Path

_RETURNS = {"void": "nothing", "paddle::Tensor": "tensor", "std::vector<paddle::Tensor>": "list"}


def _code(path):
    return re.sub(r"(?s)/\*.*?\*/|//[^\n]*", "", path.read_text(errors="ignore"))


def _names(chain, clause):
    found = re.search(rf"(?s)\.{clause}\(\s*\{{(.*?)\}}\s*\)", chain)
    return re.findall(r'"\s*(\w+)', found[1]) if found else []


def _chains(folder):
    for path in sorted(folder.rglob("*.c[cu]")):
        for name, chain in re.findall(r"(?s)PD_BUILD_STATIC_OP\((\w+)\)(.*?);", _code(path)):
            parameters = _names(chain, "Inputs") + _names(chain, "Attrs")
            outputs = len(_names(chain, "Outputs"))
            yield name, {"registered": " ".join(parameters), "outputs": outputs}


def _bindings(path):
    code = _code(path)
    for name, function, options in re.findall(r'(?s)m\.def\(\s*"(\w+)",\s*&(\w+)(.*?)\);', code):
        prototype = re.search(rf"([\w:<>]+)\s+{function}\(([^;{{]*?)\)\s*[;{{]", code)
        if not prototype:
            continue
        keywords = re.findall(r'py::arg\("(\w+)"\)\s*(=?)', options)
        declared = re.findall(r"(\w+)\s*(?:=[^,]*)?(?:,|$)", prototype[2])
        named = [word + "?" * bool(default) for word, default in keywords]
        yield (
            name,
            {
                "bound": " ".join(named or declared),
                "keywords": bool(keywords),
                "returns": _RETURNS.get(prototype[1], "tensor"),
            },
        )


def read_ops(tree):
    """The declaration of every op of the GPU build, by name."""
    folder, ops = Path(tree, "custom_ops/gpu_ops"), {}
    for name, part in (*_bindings(folder / "cpp_extensions.cc"), *_chains(folder)):
        ops.setdefault(name, {}).update(part)
    return ops


def read_function(tree, module, name):
    """The declaration of a function or a `Class.method`, or None."""
    node = ast.parse(Path(tree, *module.split(".")).with_suffix(".py").read_text())
    for part in name.split("."):
        node = next((each for each in node.body if getattr(each, "name", None) == part), None)
        if node is None:
            return None
    return {"parameters": " ".join(each.arg for each in node.args.args)}


def read_version(tree):
    """The version that a build of this tree would report."""
    return re.search(r'"FASTDEPLOY_VERSION", "(.+?)"', Path(tree, "setup.py").read_text())[1]
