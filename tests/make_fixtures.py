"""Saves a program of every op into a release's folder, which later versions must still load.

Run it for each release, under Paddle 3 and under Paddle 2, whose formats differ. It never rewrites
a file, since a user's saved program cannot be rewritten either. So ops that join a release later go
into a further program: give its name, and a pattern for the names of their examples.
"""

import dataclasses
import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import paddle
from op_table import PROBS, SAVABLE, read
from static_graphs import input_specs

import paddle_fused as pf
from paddle_fused import fastdeploy as fd
from paddle_fused._library import IS_PADDLE_2, REGISTERED_OPS

FIXTURES = Path(__file__).parent / "fixtures"
SUFFIX = ".pdmodel" if IS_PADDLE_2 else ".json"
EAGER_ONLY = {"quantize_weight", "route_and_dispatch", "sampler_step", "speculative_step"}
EAGER_ONLY |= {"new_requests", "add_request", "remove_request", "step_requests"}
DRAWS = (
    pf.sample,
    pf.verify,
    pf.top_p_sampling,
    fd.rejection_top_p_sampling,
    fd.top_k_top_p_sampling,
)


def signatures():
    """One line for each op: what a saved program refers to by name or by position."""
    return [
        f"{name}({', '.join(inputs)}; {', '.join(attributes)}) -> {', '.join(outputs)}"
        + " (in place)" * in_place
        for name, _, inputs, attributes, outputs, in_place, *_ in sorted(REGISTERED_OPS)
        if name not in EAGER_ONLY
    ]


def arrays_for(example):
    """A draw gets rows with one certain winner, so that a better sampler may replace this one."""
    arrays, first = example.arrays(batch=2), (example.inputs or [None])[0]
    if example.op in DRAWS:

        def certain(rng, shape):
            ranks = rng.permuted(np.broadcast_to(np.arange(shape[-1]), shape), axis=-1)
            return ranks == 0 if first is PROBS else 100 * (1.05 if shape[-1] > 9 else 3) ** ranks

        arrays[0] = dataclasses.replace(first, draw=certain).array(np.random.default_rng(0), 2)
    return arrays


examples = []  # Paddle 2's `to_static` loses a closure


@paddle.jit.not_to_static
def call_all(tensors):
    remaining = iter(tensors)
    return [out for e in examples for out in e.call(*[next(remaining) for _ in e.inputs])]


def forward(tensors):
    return call_all(tensors)


def without_call_stacks(node):
    """They hold the paths of the machine that saved the program."""
    if isinstance(node, dict):
        return {key: without_call_stacks(value) for key, value in node.items()}
    if isinstance(node, list):
        kept = [x for x in node if not (isinstance(x, dict) and x.get("N") == "op_callstack")]
        return [without_call_stacks(item) for item in kept]
    return node


def read_program(prefix):
    """The saved file's bytes, without call stacks."""
    if not IS_PADDLE_2:
        program = without_call_stacks(json.loads(prefix.with_suffix(".json").read_text()))
        return json.dumps(program, separators=(",", ":")).encode()
    program = paddle.base.core.ProgramDesc(prefix.with_suffix(".pdmodel").read_bytes())
    for index in range(program.block(0).op_size()):
        program.block(0).op(index).remove_attr("op_callstack")
    return program.serialize_to_string()


def main(release, name="all_ops", pattern=""):
    examples.extend(example for example in SAVABLE if re.search(pattern, example.name))
    paddle.set_device("cpu")
    inputs = [array for example in examples for array in arrays_for(example)]
    outputs = read(call_all(map(paddle.to_tensor, inputs)))
    specs = [dataclasses.replace(x, differentiable=False) for e in examples for x in e.inputs]
    with tempfile.TemporaryDirectory() as folder:
        graph = paddle.jit.to_static(forward, [input_specs(specs)], full_graph=True)
        paddle.jit.save(graph, f"{folder}/{name}")
        program = read_program(Path(folder, name))

    target = FIXTURES / release
    target.mkdir(exist_ok=True)
    prefix = target / f"{name}{'_paddle2' * IS_PADDLE_2}"
    with prefix.with_suffix(SUFFIX).open("xb") as file:
        file.write(program)
    np.savez_compressed(f"{prefix}_inputs.npz", *inputs)
    np.savez_compressed(f"{prefix}_outputs.npz", *outputs)
    if not IS_PADDLE_2:
        pinned = "".join(path.read_text() for path in target.glob("*signatures.txt")).splitlines()
        new = [f"{line}\n" for line in signatures() if line not in pinned]
        (target / f"{name if pattern else 'op'}_signatures.txt").write_text("".join(new))


if __name__ == "__main__":
    main(*sys.argv[1:])
