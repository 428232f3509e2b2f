"""The fields vary by revision."""

from dataclasses import field, make_dataclass
from typing import Any

from fastdeploy.setting import REVISION

_FIELDS = dict.fromkeys(
    """temperature top_p top_k min_p top_k_list min_p_list seed step_idx prompt_lens prompt_ids
    pre_token_ids repetition_penalties frequency_penalties presence_penalties min_dec_lens
    eos_token_ids bad_words_token_ids max_num_logprobs temp_scaled_logprobs stop_flags
    top_p_normalized_logprobs logits_processors share_inputs seq_lens_encoder seq_lens_decoder
    """.split()
)
_FIELDS["enable_early_stop"] = False
if REVISION >= 4:
    _FIELDS.update(
        bad_words_token_len=None,
        temp_scaled_logprobs_flag=True,
        top_p_normalized_logprobs_flag=True,
    )
if REVISION == 5:
    _FIELDS.update(
        token_ids_all=None, top_p_list=None, fake_prompt_lens=None, keep_sampling_mask=False
    )

SamplingMetadata = make_dataclass(
    "SamplingMetadata", [(name, Any, field(default=value)) for name, value in _FIELDS.items()]
)
