from dataclasses import field, make_dataclass
from typing import Any, NamedTuple

from fastdeploy.setting import REVISION


class LogprobsTensors(NamedTuple):
    logprob_token_ids: Any
    logprobs: Any
    selected_token_ranks: Any

    def slice_rows(self, start, end):
        return LogprobsTensors(*(part.cpu()[start:end] for part in self))


_OPTIONAL = ["token_num_per_batch", "cu_batch_token_offset"] + ["logits"] * (REVISION >= 4)
SamplerOutput = make_dataclass(
    "SamplerOutput",
    ["sampled_token_ids", "logprobs_tensors", *[(x, Any, field(default=None)) for x in _OPTIONAL]],
)
