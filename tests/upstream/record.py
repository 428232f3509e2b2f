"""Rewrites `paddle_fused/fastdeploy/signatures.json` from a tree of each release.

PYTHONPATH=tests python -m upstream.record TREE...
"""

import json
import sys

from paddle_fused.fastdeploy.releases import OP_MODULE, numbered
from paddle_fused.fastdeploy.swap.table import SWAPS

from .declarations import RECORD, read_function, read_ops, read_version

# All of FastDeploy's that we replace, or whose work a replacement takes over.
PLACES = sorted(
    {
        place
        for module, swaps in SWAPS.items()
        for swap in swaps
        if module.startswith("fastdeploy.") and swap.has_signature()
        for place in ((module, swap.name), *swap.absorbs)
    }
)


def read_places(tree):
    """Each place's declaration in this tree, or None."""
    ops = read_ops(tree)
    return {
        (module, name): ops.get(name) if module == OP_MODULE else read_function(tree, module, name)
        for module, name in PLACES
    }


def make_record(trees):
    """Releases that declare a function alike share an entry, whose key lists their names."""
    releases = {numbered(read_version(tree)).name: read_places(tree) for tree in sorted(trees)}
    record = {}
    for module, name in PLACES:
        variants = {}
        for release, declarations in sorted(releases.items()):
            if declaration := declarations[module, name]:
                variants.setdefault(json.dumps(declaration), []).append(release)
        entries = {" ".join(names): json.loads(text) for text, names in variants.items()}
        record.setdefault(module, {})[name] = entries
    return record


if __name__ == "__main__":
    RECORD.write_text(json.dumps(make_record(sys.argv[1:]), indent=1) + "\n")
