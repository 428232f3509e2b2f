"""The models whose shapes every suite times."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple


class Model(NamedTuple):
    name: str
    experts: int
    top_k: int
    hidden: int
    inner: int
    vocab: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    has_bias: bool = False
    n_group: int = 1
    topk_group: int = 1
    routed_scale: float = 1.0

    def bias_scale(self) -> float:
        """That of the scores, so that a random bias sways the choice but does not make it."""
        return 0.1 if self.scoring == "sigmoid" else 1 / self.experts

    def router(self) -> dict[str, Any]:
        """The options of `route`, but for the bias."""
        names = "scoring", "n_group", "topk_group", "routed_scale"
        return {name: getattr(self, name) for name in names}


MODELS = [
    Model("ERNIE-4.5-21B", 64, 6, 2560, 1536, 103_424, "softmax", True),
    Model("ERNIE-4.5-300B", 64, 8, 8192, 3584, 103_424, "softmax", True),
    Model("DeepSeek-V3", 256, 8, 7168, 2048, 129_280, "sigmoid", True, 8, 4, 2.5),
    Model("Kimi K2", 384, 8, 7168, 2048, 163_840, "sigmoid", True, routed_scale=2.827),
    Model("GLM-4.5", 160, 8, 5120, 1536, 151_552, "sigmoid", True, routed_scale=2.5),
    Model("MiniMax-M2", 256, 8, 3072, 1536, 200_064, "sigmoid", True),
    Model("Qwen3-30B", 128, 8, 2048, 768, 151_936),
    Model("Qwen3-Next", 512, 10, 2048, 512, 151_936),
    Model("gpt-oss-120b", 128, 4, 2880, 2880, 201_088),
    Model("Mixtral-8x7B", 8, 2, 4096, 14336, 32_000),
]
BY_NAME = {model.name: model for model in MODELS}


def distinct(shape: Callable[[Model], Hashable]) -> dict[str, Model]:
    """A model for each distinct shape, under the names of all that share it."""
    groups: dict[Hashable, list[Model]] = {}
    for model in MODELS:
        groups.setdefault(shape(model), []).append(model)
    return {" / ".join(model.name for model in group): group[0] for group in groups.values()}


def _sizes(size: Callable[[Model], int]) -> dict[int, str]:
    return {size(model): label for label, model in distinct(size).items()}


# Each distinct size, and the models that have it.
HIDDEN_SIZES = _sizes(lambda model: model.hidden)
INNER_SIZES = _sizes(lambda model: model.inner)
VOCABS = _sizes(lambda model: model.vocab)
