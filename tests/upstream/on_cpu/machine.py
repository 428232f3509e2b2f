"""Patches for the few places where FastDeploy asks about its build or assumes a GPU."""

import functools
import os
from types import ModuleType, SimpleNamespace

MEMORY = 64 << 20  # all that the profile run leaves of it goes to the KV cache


def nvml():
    module = ModuleType("pynvml")
    module.nvmlInit = module.nvmlShutdown = lambda: None
    module.nvmlDeviceGetHandleByIndex = lambda index: index
    module.nvmlDeviceGetMemoryInfo = lambda _: SimpleNamespace(total=MEMORY, used=0, free=MEMORY)
    return module


def moved_llm_utils():
    """2.4 imports this from where an older PaddleFormers had it."""
    from paddleformers.cli.utils.llm_utils import get_eos_token_id

    module = ModuleType("llm_utils")
    module.get_eos_token_id = get_eos_token_id
    return module


def launch_without_devices(device):
    """The engine passes `--devices 0` to Paddle's launcher, which finds no such card."""
    device.Device.get_selected_devices = lambda self, devices="": []


def answer_as_cuda(platforms):
    cuda = platforms.CUDAPlatform
    cuda.is_cuda = cuda.is_cuda_alike = cuda.available = lambda self: True
    cuda.is_cpu = lambda self: False
    platforms._current_platform = cuda()


def give_version(tree, utils):
    """A build would have written it to version.txt."""
    from upstream.declarations import read_version

    version = read_version(tree)
    utils.current_package_version = lambda: version


def accept_the_cpu(gpu_worker):
    """`init_device` demands a CUDA build. Our own build check asks too, so only it is told so."""
    from unittest import mock

    worker = gpu_worker.GpuWorker
    pretend = mock.patch("paddle.device.is_compiled_with_cuda", lambda: True)
    worker.init_device = pretend(worker.init_device)


def follow_the_checkpoints_dtype(config):
    """A checkpoint in Hugging Face's layout would run in bfloat16, which the CPU build lacks."""
    read = config.ModelConfig.read_model_config

    def read_model_config(self):
        read(self)
        self.dtype = getattr(self, "torch_dtype", self.dtype)

    config.ModelConfig.read_model_config = read_model_config


def round_the_logits(lm_head):
    """With UPSTREAM_HEAD_DTYPE, the head gives logits of that type, as a real model's does."""
    forward = lm_head.ParallelLMHead.forward
    if dtype := os.environ.get("UPSTREAM_HEAD_DTYPE"):
        lm_head.ParallelLMHead.forward = lambda *arguments: forward(*arguments).astype(dtype)


def keep_hidden_states_in_float32(mtp):
    """The MTP model's buffer for them is bfloat16 for every model."""
    initialise = mtp.MTPProposer.__init__

    @functools.wraps(initialise)
    def __init__(self, *args, **kwargs):
        initialise(self, *args, **kwargs)
        inputs = self.model_inputs
        inputs["target_hidden_states"] = inputs["target_hidden_states"].astype("float32")

    mtp.MTPProposer.__init__ = __init__


def allow_spare_masks(kernels):
    """FastDeploy passes a grammar mask for every slot, which only xgrammar's GPU kernel allows."""
    apply = kernels.apply_token_bitmask_inplace_cpu
    kernels.apply_token_bitmask_inplace_cpu = lambda logits, masks, *rest: apply(
        logits, masks[: len(logits)], *rest
    )
