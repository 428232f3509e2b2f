"""Speculative decoding without a second model: what followed these words may follow again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import paddle
from granite import Granite

from paddle_fused import verify

# A match of one token is so often wrong that its drafts cost more than they save.
MATCH_LENGTHS = (4, 3, 2)


def look_up(tokens: list[int], count: int) -> list[int]:
    """Up to `count` tokens that came after the latest, longest match of the end of `tokens`."""
    for length in MATCH_LENGTHS:
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return tokens[end : end + count]
    return []


class LookupDecoder:
    def __init__(self, model: Granite, max_drafts: int) -> None:
        self.model, self.max_drafts = model, max_drafts
        self.drafted = self.accepted = 0

    def generate(self, prompt: Sequence[int], max_tokens: int, **options: Any) -> Iterator[int]:
        """Yields what `Granite.generate` does under the same seed, in fewer passes of the model."""
        model, eos = self.model, self.model.config["eos_token_id"]
        cache, tokens, fresh = model.new_cache(), list(prompt), list(prompt)
        stop_ids = paddle.to_tensor([eos])
        while (step := len(tokens) - len(prompt)) < max_tokens:
            drafts = look_up(tokens, min(self.max_drafts, max_tokens - step - 1)) if step else []
            logits = model.next_logits(fresh + drafts, cache, len(drafts) + 1)
            draft_ids = paddle.to_tensor([drafts], "int64")
            result = verify(logits[None], draft_ids, stop_ids=stop_ids, offset=step, **options)
            emitted = result.token_ids.tolist()[0][: result.lengths.item()]

            self.drafted += len(drafts)
            self.accepted += sum(token == draft for token, draft in zip(emitted, drafts))
            yield from (token for token in emitted if token != eos)
            if emitted[-1] == eos:
                return

            # The model has not seen the last token, and must forget the drafts that were refused.
            tokens, fresh = tokens + emitted, emitted[-1:]
            model.shorten(cache, len(tokens) - 1)
