"""Loads the library named by STAND_IN_LIBRARY, if any. It registers upstream's op names."""

import os

import paddle
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

if "STAND_IN_LIBRARY" in os.environ:
    load_op_meta_info_and_register_op(os.environ["STAND_IN_LIBRARY"])


def moe_expert_ffn(*arguments):
    return paddle.base.core.eager._run_custom_op("static_op_moe_expert_ffn", *arguments)[0]
