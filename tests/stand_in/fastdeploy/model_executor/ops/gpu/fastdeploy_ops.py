"""Loads the library named by STAND_IN_LIBRARY, and gives each of its ops a function."""

import os

import paddle
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

load_op_meta_info_and_register_op(os.environ["STAND_IN_LIBRARY"])


def _function(name):
    count = {"static_op_moe_expert_ffn": 3, "static_op_noaux_tc": 2}.get(name, 1)
    return lambda *arguments: paddle.base.core.eager._run_custom_op(name, *arguments[:count])[0]


for _name in paddle.base.core.get_all_op_names():
    if _name.startswith("static_op_") and not _name.startswith("static_op_pf_"):
        globals()[_name] = _function(_name)
