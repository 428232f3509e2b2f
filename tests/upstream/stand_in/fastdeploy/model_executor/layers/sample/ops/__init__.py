"""Two of these functions hide the modules that they are named after."""

from .apply_penalty_multi_scores import (
    apply_penalty_multi_scores,
    apply_speculative_penalty_multi_scores,
)
from .top_k_top_p_sampling import min_p_sampling, top_k_top_p_sampling

__all__ = [
    "apply_penalty_multi_scores",
    "apply_speculative_penalty_multi_scores",
    "min_p_sampling",
    "top_k_top_p_sampling",
]
