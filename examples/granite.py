"""IBM's Granite MoE language model in Paddle, in float32. Sequences share all but attention."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from paddle_fused import MoELayer

Config = Mapping[str, Any]  # the checkpoint's config.json
Weights = dict[str, NDArray[np.float32]]  # by the checkpoint's names
Cache = list[list[Tensor]]  # each block's keys and values of a sequence's tokens so far

_MOE_NAMES = {
    "router.weight": "router.layer",
    "up_gate_weight": "input_linear",
    "down_weight": "output_linear",
}


class Piece(NamedTuple):
    """The next tokens of one sequence, of which the last `num_logits` get logits."""

    token_ids: Sequence[int]
    cache: Cache
    num_logits: int = 1


def _rms_norm(x: Tensor, weight: Tensor, config: Config) -> Tensor:
    return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + config["rms_norm_eps"]) * weight


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, axis=-1)
    return paddle.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)


class _Block:
    def __init__(self, config: Config, weights: Weights, index: int) -> None:
        def take(name: str) -> Tensor:
            # The checkpoint's matrices multiply from the left, and Paddle's from the right.
            array = weights.pop(f"model.layers.{index}.{name}.weight")
            return paddle.to_tensor(array.swapaxes(-1, -2).copy() if array.ndim > 1 else array)

        self.config = config
        self.attention_norm, self.moe_norm = (
            take("input_layernorm"),
            take("post_attention_layernorm"),
        )
        self.q, self.k, self.v, self.o = (take(f"self_attn.{name}_proj") for name in "qkvo")
        self.moe = MoELayer(
            config["hidden_size"],
            config["intermediate_size"],
            config["num_local_experts"],
            config["num_experts_per_tok"],
            renormalize=True,
            weight_attr=paddle.nn.initializer.Constant(),  # quicker than a random one
        )
        self.moe.set_state_dict(
            {ours: take(f"block_sparse_moe.{theirs}") for ours, theirs in _MOE_NAMES.items()}
        )

    def _attend(
        self, x: Tensor, cache: list[Tensor], cos: Tensor, sin: Tensor, mask: Tensor
    ) -> Tensor:
        # Heads are [key-value head, query head that shares it, token, feature].
        tokens, groups = x.shape[0], self.config["num_key_value_heads"]
        q, k, v = (
            (x @ weight).reshape([tokens, groups, -1, 2 * cos.shape[1]]).transpose([1, 2, 0, 3])
            for weight in (self.q, self.k, self.v)
        )
        q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
        if cache:
            k, v = paddle.concat([cache[0], k], axis=2), paddle.concat([cache[1], v], axis=2)
        cache[:] = k, v

        scores = paddle.matmul(q, k, transpose_y=True) * self.config["attention_multiplier"]
        mixed = paddle.nn.functional.softmax(scores + mask) @ v
        return mixed.transpose([2, 0, 1, 3]).reshape([tokens, -1]) @ self.o

    def __call__(
        self, x: Tensor, caches: list[list[Tensor]], positions: list[list[Tensor]]
    ) -> Tensor:
        config, residual = self.config, self.config["residual_multiplier"]
        normed = _rms_norm(x, self.attention_norm, config)
        parts = zip(normed.split([len(own[0]) for own in positions]), caches, positions)
        attended = [self._attend(part, cache, *own) for part, cache, own in parts]
        x = x + residual * paddle.concat(attended)
        return x + residual * self.moe(_rms_norm(x, self.moe_norm, config))


class Granite:
    def __init__(self, config: Config, weights: Weights) -> None:
        """Empties `weights` as it goes, so that the model is in memory only once."""
        self.config = config
        self.embedding = paddle.to_tensor(weights.pop("model.embed_tokens.weight"))
        self.norm = paddle.to_tensor(weights.pop("model.norm.weight"))
        self.blocks = [_Block(config, weights, i) for i in range(config["num_hidden_layers"])]
        if weights:
            raise ValueError(f"this model has no place for {sorted(weights)[0]}")

    @classmethod
    def load(cls, folder: Path) -> Granite:
        """Reads a bfloat16 checkpoint."""
        from safetensors import deserialize

        weights = {}
        for path in folder.glob("*.safetensors"):
            tensors = deserialize(path.read_bytes())
            while tensors:
                name, stored = tensors.pop()
                if stored["dtype"] != "BF16":
                    raise ValueError(f"{name} must be bfloat16, got {stored['dtype']}")
                bits = np.left_shift(np.frombuffer(stored["data"], np.uint16), 16, dtype=np.uint32)
                weights[name] = bits.view(np.float32).reshape(stored["shape"])
        return cls(json.loads((folder / "config.json").read_bytes()), weights)

    def new_cache(self) -> Cache:
        return [[] for _ in self.blocks]

    def shorten(self, cache: Cache, length: int) -> None:
        for block_cache in cache:
            block_cache[:] = (part[:, :, :length] for part in block_cache)

    def _positions(self, piece: Piece) -> list[Tensor]:
        """The cosines and sines of its rotation, and its causal mask."""
        config, start = self.config, piece.cache[0][0].shape[2] if piece.cache[0] else 0
        seen = np.arange(start + len(piece.token_ids))
        pairs = config["hidden_size"] // config["num_attention_heads"] // 2
        angles = seen[start:, None] * config["rope_theta"] ** (-np.arange(pairs) / pairs)
        mask = np.where(seen > seen[start:, None], -np.inf, 0)
        return [paddle.to_tensor(a, "float32") for a in (np.cos(angles), np.sin(angles), mask)]

    @paddle.no_grad()
    def next_logits(self, pieces: Sequence[Piece]) -> Tensor:
        """Adds each piece to its cache, and returns their logits one after another."""
        config, positions = self.config, [self._positions(piece) for piece in pieces]
        token_ids = paddle.to_tensor([token for piece in pieces for token in piece.token_ids])
        x = paddle.gather(self.embedding, token_ids) * config["embedding_multiplier"]
        for index, block in enumerate(self.blocks):
            x = block(x, [piece.cache[index] for piece in pieces], positions)

        parts = x.split([len(piece.token_ids) for piece in pieces])
        last = paddle.concat([part[-piece.num_logits :] for part, piece in zip(parts, pieces)])
        last = _rms_norm(last, self.norm, config)
        return paddle.matmul(last, self.embedding, transpose_y=True) / config["logits_scaling"]
