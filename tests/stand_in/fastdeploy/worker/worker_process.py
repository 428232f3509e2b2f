"""A worker, in upstream's order: the plugins, then the sampler's import, its construction and the
steps. Its last line tells what it drew, and which of the stand-in's own ops ran."""

import json
import sys
from importlib import import_module

from fastdeploy.setting import CALLS, make, read

SAMPLER = "fastdeploy.model_executor.layers.sample.sampler"

if __name__ == "__main__":
    if "--sampler-first" in sys.argv:
        import_module(SAMPLER)
    models = import_module("fastdeploy.model_executor.models")
    if "--twice" in sys.argv:
        models.load_model_register_plugins()

    from fastdeploy.worker.runner import Request, Runner

    sampler, runner = import_module(SAMPLER).Sampler(), Runner()
    runner.admit(1, Request([5, 6], top_k=1, min_dec_lens=9, repetition_penalties=1.5))
    outputs = [runner.step(sampler, enable_early_stop=step > 3) for step in range(6)]
    layer = models.cutlass.CutlassMoEMethod()
    out = layer.apply_tp(make([[3.0] * 8], "bfloat16"), make([[0, 1, 2, 3]], "float32"))
    report = {
        "tokens": [int(read(output.sampled_token_ids)[1, 0]) for output in outputs],
        "layer": read(out).tolist(),
        "calls": CALLS,
        "loaded": "paddle_fused" in sys.modules,
    }
    print(json.dumps(report))
