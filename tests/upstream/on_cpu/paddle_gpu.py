"""CPU forms of the parts of Paddle that FastDeploy uses and only a GPU build has."""

import functools
import sys
from types import SimpleNamespace

import numpy as np
import paddle
import paddle.incubate.nn.functional as fused

from upstream.library import traced

from .attention import attend

CARD = SimpleNamespace(name="CPU", major=9, minor=0, multi_processor_count=1, total_memory=0)


class Event:
    """Every op has finished when it returns, so there is nothing to wait for."""

    def record(self, stream=None):
        pass

    def synchronize(self):
        pass


def fused_rms_norm(x, norm_weight, norm_bias, epsilon, begin_norm_axis=1, residual=None, **_):
    if residual is not None:
        x = x + residual
    axes = list(range(begin_norm_axis % x.ndim, x.ndim))
    return x * paddle.rsqrt(x.square().mean(axes, keepdim=True) + epsilon) * norm_weight, x


@traced
def fused_bias_act(x, bias=None, act_method="gelu", quant_scale=-1, **_):
    if act_method != "swiglu" or quant_scale > 0:
        raise NotImplementedError("the CPU has only plain SwiGLU")
    gate, up = paddle.chunk(x if bias is None else x + bias, 2, axis=-1)
    return paddle.nn.functional.silu(gate) * up


def top_p_sampling(*args, **kwargs):
    from upstream.originals import sampling

    return sampling.top_p_sampling(*args, **kwargs)


def flash_attn_unpadded(query, key, value, cu_seqlens_q, *_, scale, **__):
    """Causal attention within each prompt, for DeepSeek's prefill."""
    q, k, v, starts = (x.numpy() for x in (query, key, value, cu_seqlens_q))
    out = np.zeros_like(v)
    for rows in map(slice, starts, starts[1:]):
        if rows.stop > rows.start:
            out[rows] = attend(q[rows], k[rows], v[rows], scale)
    return paddle.to_tensor(out), None


def replace(owner, function):
    """Keeps the name and signature of Paddle's function, which the swap looks at."""
    original = getattr(owner, function.__name__)
    setattr(owner, function.__name__, functools.wraps(original)(function))


def patch(_):
    replace(fused, fused_rms_norm)
    replace(fused, fused_bias_act)
    replace(sys.modules["paddle.tensor"], top_p_sampling)  # `paddle.tensor` is only a proxy
    replace(sys.modules["paddle.nn.functional.flash_attention"], flash_attn_unpadded)
    paddle.version.cuda_archs = lambda: [80]  # so that FlashAttention 3 is not chosen

    device, cuda = paddle.device, paddle.device.cuda
    set_device = device.set_device
    device.set_device = lambda name: set_device("cpu")
    device.get_device_properties = cuda.get_device_properties = lambda device=None: CARD
    cuda.get_device_capability = lambda device=None: (CARD.major, CARD.minor)
    cuda.Event = cuda.create_event = Event
    device.synchronize = device.empty_cache = cuda.empty_cache = lambda device=None: None
    for kind in "allocated", "reserved":
        for name in f"memory_{kind}", f"max_memory_{kind}", f"reset_max_memory_{kind}":
            setattr(cuda, name, lambda device=None: 0)

    paddle.Tensor.cuda = paddle.Tensor.pin_memory = lambda self, *args, **kwargs: self
    # Paddle's own goes through NumPy, which since 2.4 converts only arrays without dimensions.
    paddle.Tensor.__int__ = paddle.Tensor.__index__ = lambda self: int(self.item())
