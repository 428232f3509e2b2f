"""What the Triton layer prepares for its first GEMM."""

import fastdeploy
import paddle
from fastdeploy.setting import HAS_FP8, ON_DCU

if not ON_DCU:
    from fastdeploy.model_executor.ops.gpu import tritonmoe_preprocess_func


def scaled_fp8_quant(x):
    """The op returns nothing, and fills these."""
    out = paddle.empty(x.shape, paddle.float8_e4m3fn if HAS_FP8 else "uint8")
    scales = paddle.empty([x.shape[0], 1], "float32")
    fastdeploy.model_executor.ops.gpu.dynamic_per_token_scaled_fp8_quant(out, x, scales, 0.0)
    return out, scales


def prepare(x, gating):
    ids, _ = fastdeploy.model_executor.ops.gpu.moe_topk_select(gating, None, 2, True, False)
    return [*scaled_fp8_quant(x), *tritonmoe_preprocess_func(ids, gating.shape[1], 32)]
