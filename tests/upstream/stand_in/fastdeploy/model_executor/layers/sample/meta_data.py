from dataclasses import field, make_dataclass
from typing import Any

_FIELDS = """temperature eos_token_ids frequency_penalties presence_penalties repetition_penalties
    min_dec_lens bad_words_token_ids step_idx top_p top_p_list bad_words_token_len top_k top_k_list
    min_p min_p_list seed max_num_logprobs enable_early_stop stop_flags pre_token_ids token_ids_all
    prompt_ids prompt_lens fake_prompt_lens temp_scaled_logprobs_flag top_p_normalized_logprobs_flag
    temp_scaled_logprobs top_p_normalized_logprobs share_inputs logits_processors seq_lens_encoder
    seq_lens_decoder keep_sampling_mask"""

SamplingMetadata = make_dataclass(
    "SamplingMetadata", [(name, Any, field(default=None)) for name in _FIELDS.split()]
)
