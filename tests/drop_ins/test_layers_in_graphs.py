"""The swapped MoE layers as FastDeploy runs them: as one program under SOT, and in a CUDA graph.

SOT has a process of its own, since Paddle can load no op library after a Python op.
"""

import sys
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from op_table import assert_same, captured, read
from processes import python_path, run
from upstream import layers
from upstream.fastdeploys import calls, stand_in

from paddle_fused import fastdeploy
from paddle_fused.testing import to_tensor


def inputs(seed):
    rng = np.random.default_rng(seed)
    return to_tensor(rng.standard_normal((5, 256)), "bfloat16"), to_tensor(
        rng.standard_normal((5, 8))
    )


def replica_tables():
    tables = np.c_[np.arange(8), [8] + [-1] * 7], [2] + [1] * 7, [0] * 8
    return [to_tensor(table, "int32") for table in tables]


@pytest.mark.gpu
def test_the_layers_replay_in_a_cuda_graph():
    with stand_in() as modules, fastdeploy.install():
        (x, gating), bias = inputs(0), to_tensor([0] * 8)
        ids, weights = to_tensor([[0, 1]] * 5, "int64"), to_tensor(np.full((5, 2), 0.25))

        def step():
            tp = layers.cutlass_tp(modules, x, gating), layers.cutlass_tp(modules, x, gating, bias)
            return (
                *tp,
                layers.cutlass_ep(modules.ops, x, ids, weights, [5, 5]),
                *layers.triton_inputs(modules.ops, x, gating),
            )

        step()
        with captured(step) as replay:
            for tensor, new in zip((x, gating), inputs(1)):
                tensor.copy_(new, True)
            assert_same(replay(), read(step()))
        assert not calls()


@pytest.mark.host
@pytest.mark.paddle_kernels
@pytest.mark.skipif(not hasattr(paddle.static, "register_op"), reason="needs Paddle's Python ops")
def test_a_backbone_of_every_layer_is_one_program(tmp_path):
    environment = dict(PYTHONPATH=python_path(), MIN_GRAPH_SIZE=0, STRICT_MODE=1)
    assert "one program" in run(sys.executable, __file__, cwd=tmp_path, **environment)


def main(modules):
    from paddle.jit.sot import symbolic_translate
    from paddle.jit.sot.symbolic.compile_cache import CompileSIRCache

    def like_rows(rows, scales):
        return paddle.static.MetaTensor(shape=rows.shape, dtype=paddle.bfloat16)

    @paddle.static.register_op(
        name="gemm", infer_meta=like_rows, input_names=["rows", "scales"], output_names=["out"]
    )
    def gemm(rows, scales):
        assert scales.strides == [2, 1]
        return (rows.astype("float32") * scales.repeat_interleave(128, 1)).astype("bfloat16")

    modules, bias = (
        SimpleNamespace(ops=modules.ops, moe=modules.moe),
        to_tensor(np.linspace(0, 0.1, 8)),
    )
    ids, weights = to_tensor([[0, 1]] * 5, "int64"), to_tensor(np.full((5, 2), 0.5))

    def backbone(x, gating, replicas, lengths, loads):
        x = layers.cutlass_tp(modules, layers.cutlass_tp(modules, x, gating), gating, bias)
        x = layers.cutlass_ep(modules.ops, x, ids, weights, [5, 5])
        x = layers.deepgemm_tp(modules.ops, x, gating, replicas, lengths, loads, gemm)
        hidden = paddle.incubate.nn.functional.fused_bias_act(x, act_method="swiglu")
        return [hidden, *layers.triton_inputs(modules.ops, x, gating)]

    compiled = symbolic_translate(backbone, training=False)
    tables, eager_tables = replica_tables(), replica_tables()
    for seed in range(3):
        expected = read(backbone(*inputs(seed), *eager_tables))
        assert_same(read(compiled(*inputs(seed), *tables)), expected)
        assert tables[2].tolist() == eager_tables[2].tolist() and sum(tables[2]) == 10 * (seed + 1)
    assert len(CompileSIRCache().cache) == 1 and not calls()
    print("one program")


if __name__ == "__main__":
    with stand_in() as stand_ins, fastdeploy.install():
        main(stand_ins)
