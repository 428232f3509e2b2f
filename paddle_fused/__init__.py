"""Fused PaddlePaddle ops for the MoE and sampling paths of LLM inference."""

from . import _quiet  # noqa: F401
from ._paddle import keep_untranslated as _keep_untranslated
from .activation import geglu, glu, group_swiglu_with_masked, swiglu
from .dropout import apply_dropout_mask, make_dropout_mask
from .layer import MoELayer, Routing
from .moe import (
    Dispatched,
    Replicated,
    SortedByExpert,
    SortedWithSlots,
    choose_replicas,
    combine,
    dispatch,
    route,
    route_and_dispatch,
    sort_by_expert,
)
from .quant import quantize, swiglu_quantize
from .sampler import Sampler, Stepped
from .sampling import Penalties, Sampled, sample, sampling_probs, top_p_sampling
from .scoring import Scored, token_logprobs
from .speculative import Verified, verify

__version__ = "0.2.0"

__all__ = [
    "Dispatched",
    "MoELayer",
    "Penalties",
    "Replicated",
    "Routing",
    "Sampled",
    "Sampler",
    "Scored",
    "SortedByExpert",
    "SortedWithSlots",
    "Stepped",
    "Verified",
    "apply_dropout_mask",
    "choose_replicas",
    "combine",
    "dispatch",
    "geglu",
    "glu",
    "group_swiglu_with_masked",
    "make_dropout_mask",
    "quantize",
    "route",
    "route_and_dispatch",
    "sample",
    "sampling_probs",
    "sort_by_expert",
    "swiglu",
    "swiglu_quantize",
    "token_logprobs",
    "top_p_sampling",
    "verify",
]

_keep_untranslated(globals()[name] for name in __all__)
