"""Loads the plugins last, when the layers have already copied their ops."""

from fastdeploy.model_executor.layers import activation
from fastdeploy.model_executor.layers.moe import fused_moe_cutlass_backend as cutlass
from fastdeploy.model_executor.layers.moe import fused_moe_deepgemm_backend as deepgemm
from fastdeploy.model_executor.layers.moe import fused_moe_triton_backend as triton
from fastdeploy.plugins import load_model_register_plugins

__all__ = ["activation", "cutlass", "deepgemm", "triton"]

load_model_register_plugins()
