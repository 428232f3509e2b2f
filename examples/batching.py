"""A continuous-batching loop around `Sampler`: requests join as others finish."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import paddle
from granite import Cache, Granite, Piece
from numpy.typing import NDArray
from prompt_lookup import look_up

from paddle_fused import Sampler


class Grammar(Protocol):
    def bitmask(self) -> NDArray[np.int32]: ...
    def accept(self, token: int) -> None: ...


@dataclass
class Request:
    prompt: list[int]
    options: dict[str, Any]  # those of `Sampler.add`
    grammar: Grammar | None = None
    output: list[int] = field(default_factory=list)
    finished: int = 0


class Batcher:
    def __init__(self, model: Granite, max_requests: int = 1, max_drafts: int = 0) -> None:
        self.model, self.max_drafts, self.vocab = model, max_drafts, len(model.embedding)
        self.sampler = Sampler(max_requests, self.vocab, model.config["max_position_embeddings"])
        self.running: dict[int, tuple[Request, Cache]] = {}
        self.drafted = self.accepted = 0

    def serve(self, requests: Iterable[Request]) -> Iterator[tuple[Request, int]]:
        """Yields each token with its request. A seed gives the same ones in any batch, and whatever
        is drafted."""
        waiting = deque(requests)
        while waiting or self.running:
            while waiting and self.sampler.num_free:
                request = waiting.popleft()
                options = {"stop_token_ids": [self.model.config["eos_token_id"]], **request.options}
                slot = self.sampler.add(request.prompt, **options)
                self.running[slot] = request, self.model.new_cache()
            yield from self._step()

    def _drafts(self, request: Request) -> list[int]:
        if request.grammar or not request.output:  # a grammar would need a mask for each draft
            return []
        return look_up(request.prompt + request.output, self.max_drafts)

    def _bitmask(self, drafts: list[list[int]]) -> paddle.Tensor | None:
        grammars = [request.grammar for request, _ in self.running.values()]
        if not any(grammars):
            return None
        anything = np.full(-(-self.vocab // 32), -1, np.int32)
        masks = [grammar.bitmask() if grammar else anything for grammar in grammars]
        return paddle.to_tensor(np.repeat(masks, [len(own) + 1 for own in drafts], axis=0))

    def _step(self) -> list[tuple[Request, int]]:
        slots, running = list(self.running), list(self.running.values())
        drafts = [self._drafts(request) for request, _ in running]
        pieces = [
            Piece((request.output[-1:] or request.prompt) + own, cache, len(own) + 1)
            for (request, cache), own in zip(running, drafts)
        ]
        padded = [own + [-1] * (self.max_drafts - len(own)) for own in drafts]
        step = self.sampler.step(
            self.model.next_logits(pieces),
            slots,
            draft_ids=paddle.to_tensor(padded, "int64"),
            token_bitmask=self._bitmask(drafts),
            row_starts=paddle.to_tensor(np.cumsum([0, *(piece.num_logits for piece in pieces)])),
        )

        emitted = []
        results = zip(slots, drafts, step.token_ids.tolist(), step.finished.tolist())
        for slot, own, padded_tokens, finished in results:
            request, cache = self.running[slot]
            tokens = [token for token in padded_tokens if token >= 0]
            request.output += tokens
            request.finished = finished
            emitted += [(request, token) for token in tokens]
            self.drafted += len(own)
            self.accepted += sum(token == draft for token, draft in zip(tokens, own))
            if finished:
                self.sampler.remove(slot)
                del self.running[slot]
                continue
            if request.grammar:
                request.grammar.accept(*tokens)

            # The model has not seen the last token, and must forget the drafts that were refused.
            self.model.shorten(cache, len(request.prompt) + len(request.output) - 1)
        return emitted
