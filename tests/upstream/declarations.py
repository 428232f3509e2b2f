"""Reads from a FastDeploy tree, or from our record of one, what its functions take and return.

An op has a pybind function for eager mode, a registered chain for graphs, or both:

    bound        the pybind function's parameters, with `?` after an optional one
    keywords     whether they may be passed by name
    returns      "list", "tensor" or "nothing"
    results      how long that list is
    registered   the chain's inputs, and then its attributes
    outputs      how many outputs the chain declares

A Python function has only `parameters`.
"""

import ast
import json
import re
from pathlib import Path

RECORD = Path(__file__).parents[2] / "paddle_fused/fastdeploy/signatures.json"

_RETURNS = {"void": "nothing", "paddle::Tensor": "tensor", "std::vector<paddle::Tensor>": "list"}


def _code(path):
    return re.sub(r"(?s)/\*.*?\*/|//[^\n]*", "", path.read_text(errors="ignore"))


def _names(chain, clause):
    found = re.search(rf"(?s)\.{clause}\(\s*\{{(.*?)\}}\s*\)", chain)
    return re.findall(r'"\s*(\w+)', found[1]) if found else []


def _chains(sources):
    for code in sources:
        for name, chain in re.findall(r"(?s)PD_BUILD_STATIC_OP\((\w+)\)(.*?);", code):
            parameters = _names(chain, "Inputs") + _names(chain, "Attrs")
            outputs = len(_names(chain, "Outputs"))
            yield name, {"registered": " ".join(parameters), "outputs": outputs}


def _list_lengths(sources):
    """How many tensors each C++ function puts in the last list that it returns."""
    definition = r"(?sm)^std::vector<paddle::Tensor>\s+(\w+)\([^;{]*\{(.*?)^\}"
    return {
        function: len(lists[-1].split(","))
        for code in sources
        for function, body in re.findall(definition, code)
        if (lists := re.findall(r"return \{([\w\s,]+)\};", body))
    }


def _bindings(code, lengths):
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
                **({"results": lengths[function]} if function in lengths else {}),
            },
        )


def read_ops(tree):
    """The declaration of every op of the GPU build, by name."""
    folder, ops = Path(tree, "custom_ops/gpu_ops"), {}
    sources = [_code(path) for path in sorted(folder.rglob("*.c[cu]"))]
    bindings = _bindings(_code(folder / "cpp_extensions.cc"), _list_lengths(sources))
    for name, part in (*bindings, *_chains(sources)):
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


def recorded(release, module):
    """By name. It reads the file, since a FastDeploy must not import paddle_fused by itself."""
    return {
        name: declaration
        for name, variants in json.loads(RECORD.read_text())[module].items()
        for releases, declaration in variants.items()
        if release in releases.split()
    }
