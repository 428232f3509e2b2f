"""A worker, in upstream's order: the plugins, then the sampler's import, its construction and the
steps. Its last line tells what it drew, and which originals ran."""

import json
import sys
from importlib import import_module

from . import layers
from .library import CALLS
from .originals.arrays import make, read


def main():
    import_module("fastdeploy.model_executor.models")
    is_loaded = "paddle_fused" in sys.modules

    from .fastdeploys import Modules
    from .runner import Request, Runner, plain_sampler

    modules = Modules()
    sampler, runner = plain_sampler(modules), Runner(modules)
    runner.admit(1, Request([5, 6], top_k=1, top_p=0.5, min_dec_lens=9, repetition_penalties=1.5))
    outputs = [runner.step(sampler) for _ in range(6)]
    out = layers.cutlass_tp(modules, make([[3.0] * 8], "bfloat16"), make([[0, 1, 2, 3]], "float32"))
    report = {
        "tokens": [int(read(output.sampled_token_ids)[1, 0]) for output in outputs],
        "layer": read(out).tolist(),
        "calls": CALLS,
        "loaded": is_loaded,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
