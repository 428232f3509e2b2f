"""Our kernels under FastDeploy's names and signatures, and `install`, which swaps them in."""

from .._paddle import keep_untranslated as _keep_untranslated
from .linking import extension_options
from .ops.activation import fused_bias_act, gelu_tanh, group_swiglu_with_masked, swigluoai
from .ops.dispatch import (
    count_tokens_per_expert_func,
    depermute_prefill_combine,
    ep_moe_expert_combine,
    ep_moe_expert_dispatch,
    ep_moe_expert_dispatch_fp8,
    moe_expert_dispatch,
    moe_expert_reduce,
    prefill_permute_to_masked_gemm,
    tritonmoe_preprocess,
)
from .ops.logits import apply_penalty_multi_scores, apply_token_mask, get_token_penalty_multi_scores
from .ops.logprobs import LogprobsTensors, compute_logprobs, gather_logprobs
from .ops.quant import (
    dynamic_per_token_scaled_fp8_quant,
    fp8_quant_blockwise,
    fused_mask_swiglu_fp8_quant,
    masked_per_token_quant,
    per_token_quant,
    per_token_quant_padding,
)
from .ops.routing import (
    get_moe_scores,
    grouped_topk,
    moe_redundant_topk_select,
    moe_topk_select,
    noaux_tc,
)
from .ops.sampling import (
    min_p_sampling,
    rejection_top_p_sampling,
    top_k_renorm_probs,
    top_k_top_p_sampling,
)
from .ops.speculative import speculate_get_token_penalty_multi_scores, top_p_candidates
from .swap.installation import Installation, install

__all__ = [
    "Installation",
    "LogprobsTensors",
    "apply_penalty_multi_scores",
    "apply_token_mask",
    "compute_logprobs",
    "count_tokens_per_expert_func",
    "depermute_prefill_combine",
    "dynamic_per_token_scaled_fp8_quant",
    "ep_moe_expert_combine",
    "ep_moe_expert_dispatch",
    "ep_moe_expert_dispatch_fp8",
    "extension_options",
    "fp8_quant_blockwise",
    "fused_bias_act",
    "fused_mask_swiglu_fp8_quant",
    "gather_logprobs",
    "gelu_tanh",
    "get_moe_scores",
    "get_token_penalty_multi_scores",
    "group_swiglu_with_masked",
    "grouped_topk",
    "install",
    "masked_per_token_quant",
    "min_p_sampling",
    "moe_expert_dispatch",
    "moe_expert_reduce",
    "moe_redundant_topk_select",
    "moe_topk_select",
    "noaux_tc",
    "per_token_quant",
    "per_token_quant_padding",
    "prefill_permute_to_masked_gemm",
    "rejection_top_p_sampling",
    "speculate_get_token_penalty_multi_scores",
    "swigluoai",
    "top_k_renorm_probs",
    "top_k_top_p_sampling",
    "top_p_candidates",
    "tritonmoe_preprocess",
]

_keep_untranslated(globals()[name] for name in __all__)
