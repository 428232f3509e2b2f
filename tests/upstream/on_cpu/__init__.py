"""Lets an unbuilt, unmodified FastDeploy tree run on Paddle's CPU build, as if on GPUs.

Nothing happens until a module is imported, so a process that imports none of them pays nothing.
"""

import sys
from functools import partial
from importlib import import_module

from . import absent, machine
from .hooks import Hooks


def install(tree):
    made = {
        "fastdeploy.model_executor.ops.gpu.fastdeploy_ops": later("ops", "load", tree),
        "paddleformers.trl.llm_utils": machine.moved_llm_utils,
        "pynvml": machine.nvml,
        "triton": later("triton_kernels", "triton"),
    }
    patches = {
        "paddle": later("paddle_gpu", "patch"),
        "paddle.distributed.fleet.layers.mpu.mp_ops": later("ranks", "patch"),
        "paddle.distributed.launch.context.device": machine.launch_without_devices,
        "fastdeploy.config": machine.follow_the_checkpoints_dtype,
        "fastdeploy.model_executor.layers.lm_head": machine.round_the_logits,
        "fastdeploy.model_executor.layers.mtp_linear": later("ranks", "leave_out_of_the_trace"),
        "fastdeploy.platforms": machine.answer_as_cuda,
        "fastdeploy.spec_decode.mtp": machine.keep_hidden_states_in_float32,
        "fastdeploy.utils": partial(machine.give_version, tree),
        "fastdeploy.worker.gpu_worker": machine.accept_the_cpu,
        "xgrammar.kernels.apply_token_bitmask_inplace_cpu": machine.allow_spare_masks,
    }
    sys.meta_path.insert(0, Hooks(made, patches, absent.PACKAGES))


def later(module, function, *arguments):
    """A function of a module of ours that imports Paddle, and so must wait until it is called."""
    return lambda *more: getattr(import_module(f"{__name__}.{module}"), function)(*arguments, *more)
