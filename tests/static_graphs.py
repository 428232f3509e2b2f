"""Turns an example into a static graph, and runs saved graphs in a Predictor.

As a script it is that Predictor's process: it reads jobs from one file and writes the results back.
"""

import pickle
import subprocess
import sys
from pathlib import Path

import paddle
from op_table import read


def input_specs(inputs):
    return [
        paddle.static.InputSpec(spec.shape, spec.dtype, stop_gradient=not spec.differentiable)
        for spec in inputs
    ]


def full_graph(call, inputs):
    """`call` as one graph with dynamic shapes. It takes its tensors as one list."""

    def forward(tensors):
        return call(*tensors)

    return paddle.jit.to_static(forward, [input_specs(inputs)], full_graph=True)


def predict_in_new_process(jobs, folder):
    """Maps `{path prefix: [inputs of each run]}` to `{path prefix: [outputs or error of each]}`."""
    exchange = Path(folder) / "jobs.pickle"
    exchange.write_bytes(pickle.dumps(jobs))
    done = subprocess.run([sys.executable, __file__, exchange], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return pickle.loads(exchange.read_bytes())


def _predict(prefix, runs):
    suffix = ".json" if Path(f"{prefix}.json").exists() else ".pdmodel"
    config = paddle.inference.Config(f"{prefix}{suffix}", f"{prefix}.pdiparams")
    config.disable_glog_info()
    predictor = paddle.inference.create_predictor(config)
    for arrays in runs:
        try:
            yield read(predictor.run([paddle.to_tensor(array) for array in arrays]))
        except (ValueError, TypeError) as error:
            yield error


if __name__ == "__main__":
    paddle.set_device("cpu")
    path = Path(sys.argv[1])
    jobs = pickle.loads(path.read_bytes())
    path.write_bytes(pickle.dumps({job: list(_predict(job, runs)) for job, runs in jobs.items()}))
