"""Our kernels under FastDeploy's names and signatures, and `install`, which swaps them in."""

from .._paddle import keep_untranslated as _keep_untranslated
from ..activation import group_swiglu_with_masked
from ._activation import (
    fused_mask_swiglu_fp8_quant,
    gelu_tanh,
    masked_per_token_quant,
    per_token_quant,
    per_token_quant_padding,
    swigluoai,
)
from ._install import Installation, install
from ._linking import extension_options
from ._logits import apply_penalty_multi_scores, apply_token_mask, get_token_penalty_multi_scores
from ._logprobs import LogprobsTensors, compute_logprobs, gather_logprobs
from ._moe import (
    depermute_prefill_combine,
    get_moe_scores,
    moe_topk_select,
    noaux_tc,
    prefill_permute_to_masked_gemm,
)
from ._sampling import (
    min_p_sampling,
    rejection_top_p_sampling,
    top_k_renorm_probs,
    top_k_top_p_sampling,
)

__all__ = [
    "Installation",
    "LogprobsTensors",
    "apply_penalty_multi_scores",
    "apply_token_mask",
    "compute_logprobs",
    "depermute_prefill_combine",
    "extension_options",
    "fused_mask_swiglu_fp8_quant",
    "gather_logprobs",
    "gelu_tanh",
    "get_moe_scores",
    "get_token_penalty_multi_scores",
    "group_swiglu_with_masked",
    "install",
    "masked_per_token_quant",
    "min_p_sampling",
    "moe_topk_select",
    "noaux_tc",
    "per_token_quant",
    "per_token_quant_padding",
    "prefill_permute_to_masked_gemm",
    "rejection_top_p_sampling",
    "swigluoai",
    "top_k_renorm_probs",
    "top_k_top_p_sampling",
]

_keep_untranslated(globals()[name] for name in __all__)
