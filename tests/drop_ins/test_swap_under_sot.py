"""A swapped quantiser under SOT, as FastDeploy runs it: one program, and DeepGEMM as a Python op.

It has a process of its own, since Paddle can load no op library after such an op.
"""

import sys
from types import ModuleType

import numpy as np
import paddle
import pytest
from processes import python_path, run

from paddle_fused import fastdeploy
from paddle_fused.testing import to_tensor


@pytest.mark.host
@pytest.mark.paddle_kernels
@pytest.mark.skipif(not hasattr(paddle.static, "register_op"), reason="needs Paddle's Python ops")
def test_column_major_scales_reach_the_gemm_in_one_program(tmp_path):
    environment = dict(PYTHONPATH=python_path(), MIN_GRAPH_SIZE=0, STRICT_MODE=1)
    assert run(sys.executable, __file__, cwd=tmp_path, **environment).count("agrees") == 3


def main():
    from paddle.jit.sot import symbolic_translate
    from paddle.jit.sot.symbolic.compile_cache import CompileSIRCache

    ops = sys.modules["fastdeploy.model_executor.ops.gpu"] = ModuleType("gpu")
    fastdeploy.install()
    seen = []

    def like(scale):
        return paddle.static.MetaTensor(shape=scale.shape, dtype=scale.dtype)

    @paddle.static.register_op(
        name="gemm", infer_meta=like, input_names=["scale"], output_names=["out"]
    )
    def gemm(scale):
        seen.append((scale.strides, scale.tolist()))
        return scale.contiguous()

    x = to_tensor(np.random.default_rng(0).standard_normal((2, 5, 512)))
    counts = to_tensor([5, 5], "int32")
    for step in (
        lambda x, counts: gemm(ops.per_token_quant_padding(x * 2, 128)[1]) + 1,
        lambda x, counts: gemm(ops.masked_per_token_quant(x * 2, counts, 128)[1]) + 1,
        lambda x, counts: gemm(ops.fused_mask_swiglu_fp8_quant(x * 2, counts, 128)[1]) + 1,
    ):
        CompileSIRCache().clear()
        compiled = symbolic_translate(step, training=False)
        assert compiled(x, counts).tolist() == step(x, counts).tolist()
        assert len(CompileSIRCache().cache) == 1
        assert seen[-1] == seen[-2] and seen[-1][0][-2] == 1
        print("agrees")


if __name__ == "__main__":
    main()
