"""IBM's Granite MoE language model in Paddle: float32, one sequence at a time."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from paddle_fused import MoELayer, sample

Config = Mapping[str, Any]  # the checkpoint's config.json
Weights = dict[str, NDArray[np.float32]]  # by the checkpoint's names

_MOE_NAMES = {
    "router.weight": "router.layer",
    "up_gate_weight": "input_linear",
    "down_weight": "output_linear",
}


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

    def __call__(self, x: Tensor, cache: list[Tensor], *positions: Tensor) -> Tensor:
        config, residual = self.config, self.config["residual_multiplier"]
        x = x + residual * self._attend(
            _rms_norm(x, self.attention_norm, config), cache, *positions
        )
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

    def new_cache(self) -> list[list[Tensor]]:
        """Each block's keys and values of the tokens so far."""
        return [[] for _ in self.blocks]

    def shorten(self, cache: list[list[Tensor]], length: int) -> None:
        for block_cache in cache:
            block_cache[:] = (part[:, :, :length] for part in block_cache)

    @paddle.no_grad()
    def next_logits(
        self, token_ids: Sequence[int], cache: list[list[Tensor]], count: int = 1
    ) -> Tensor:
        """Adds the tokens to the cache. Returns the logits after each of the last `count`."""
        config, start = self.config, cache[0][0].shape[2] if cache[0] else 0
        seen = np.arange(start + len(token_ids))
        pairs = config["hidden_size"] // config["num_attention_heads"] // 2
        angles = seen[start:, None] * config["rope_theta"] ** (-np.arange(pairs) / pairs)
        mask = np.where(seen > seen[start:, None], -np.inf, 0)
        positions = [paddle.to_tensor(a, "float32") for a in (np.cos(angles), np.sin(angles), mask)]

        x = (
            paddle.gather(self.embedding, paddle.to_tensor(token_ids))
            * config["embedding_multiplier"]
        )
        for block, block_cache in zip(self.blocks, cache):
            x = block(x, block_cache, *positions)
        last = _rms_norm(x[-count:], self.norm, config)
        return paddle.matmul(last, self.embedding, transpose_y=True) / config["logits_scaling"]

    def generate(self, prompt: Sequence[int], max_tokens: int, **options: Any) -> Iterator[int]:
        """Yields tokens until the end of the text. `options` are those of `sample`."""
        cache, token_ids = self.new_cache(), list(prompt)
        for step in range(max_tokens):
            logits = self.next_logits(token_ids, cache)
            token_ids = sample(logits, offset=step, **options).token_ids.tolist()
            if token_ids[0] == self.config["eos_token_id"]:
                return
            yield token_ids[0]
