"""Token sampling, from logits or from probabilities, without a sort."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Union

from paddle import Tensor

from ._options import choice, flag
from ._paddle import is_seed, nonce, run
from ._vocab_shards import run_sharded

__all__ = ["Penalties", "Sampled", "sample", "sampling_probs", "top_p_sampling"]

# One value for all rows, or a tensor `[N]` or `[N, 1]` with N >= B.
Real = Union[float, Tensor]
Integer = Union[int, Tensor]

TopPMode = Literal["non-truncated", "truncated"]
LogprobsMode = Literal["raw", "processed", "filtered"]

# In a graph, a number that depends on the inputs is a tensor with no axes.
_MAY_BE_0D = frozenset(
    """temperature top_k top_p min_p offset prompt_lens repetition frequency presence
    min_new_tokens token_lens banned_lens max_tokens""".split()
)


class Penalties(NamedTuple):
    """What a request's own history does to its logits. Each number may be a per-row tensor.

    The fields after the first two are optional, and by default change nothing. Pass a server's
    buffers as they are. A row with neutral penalties reads none of its history, and no list is read
    past its length, so a reused row needs no clearing. Lengths are clamped to the width of their
    buffer, and a negative scalar raises.

    Attributes:
        token_ids: `[N, L]`: the prompt and then the output.
        prompt_lens: where the prompt ends.
        repetition: divides a positive logit, or multiplies a negative one, of any token in the
            prompt or the output.
        frequency: is then subtracted for each time that the token was generated.
        presence: is subtracted once if the token was generated.
        min_new_tokens: until this many are generated, `eos_ids` are never drawn, nor are the
            `stop_ids` of `verify`. One of them must be given.
        eos_ids: `[n]` for all rows, or `[N, n]` padded with -1. A column `[n, 1]` could mean
            either, and raises: flatten it, or add a column of -1.
        token_lens: how many of a row's `token_ids` count. Without it the whole row does, and must
            be padded with -1.
        prompt_ids: `[N, P]`, valid up to `prompt_lens`. `token_ids` then holds only the output.
        steps: a per-row tensor of the tokens generated so far, for `min_new_tokens`. By default
            they are counted in `token_ids`. A negative step turns all of this off for its row.
        held_eos_logit: what `eos_ids` are held at, by default -inf. FastDeploy's is -1e10, which
            still draws an EOS that is the only token allowed.

    >>> history = paddle.to_tensor([[0, 1, 2, 2, 2]])  # the last three are an earlier request's
    >>> seen = Penalties(history, prompt_lens=1, repetition=2.0, token_lens=paddle.to_tensor([2]))
    >>> logits = paddle.to_tensor([[3.0, 3.0, 2.0]])
    >>> sample(logits, temperature=0.0, penalties=seen).token_ids.item()
    2
    """

    token_ids: Tensor
    prompt_lens: Integer
    repetition: Real = 1.0
    frequency: Real = 0.0
    presence: Real = 0.0
    min_new_tokens: Integer = 0
    eos_ids: Tensor | None = None
    token_lens: Integer | None = None
    prompt_ids: Tensor | None = None
    steps: Tensor | None = None
    held_eos_logit: float = -math.inf


class Sampled(NamedTuple):
    """The result of `sample`. The fields after `valid` are None unless they were asked for.

    Those are its *reports*. None has a gradient; `token_logprobs` gives one.

    Attributes:
        token_ids: `[B]` int64.
        valid: `[B]` bool; False where every token was masked, and the id is then 0.
        logprobs: `[B]` float32, of the drawn tokens.
        ranks: `[B]` int64: how many tokens score at least as high as the drawn one. So the best is
            1, and ties raise it.
        top_ids, top_logprobs: `[B, num_logprobs]`, best first.
        kept_ids: `[B, max_kept]` int64: the tokens that the masks and filters keep, best first and
            padded with -1. A greedy row has one.
        kept_counts: `[B]` int64: their number, even past `max_kept`.
        kept_log_mass: `[B]` float32: the log of their share after the temperature and before the
            filters.
        entropy: `[B]` float32, in nats.
    """

    token_ids: Tensor
    valid: Tensor
    logprobs: Tensor | None = None
    ranks: Tensor | None = None
    top_ids: Tensor | None = None
    top_logprobs: Tensor | None = None
    kept_ids: Tensor | None = None
    kept_counts: Tensor | None = None
    kept_log_mass: Tensor | None = None
    entropy: Tensor | None = None


def _fill_reports(
    outputs: Sequence[Any], num_plain: int, arguments: dict[str, Any]
) -> Sequence[Any]:
    """An op's `num_plain` outputs, and then its reports, with None for those not asked for."""
    if len(outputs) == num_plain:
        return outputs
    has_logprobs = arguments["num_logprobs"] is not None
    has_kept = arguments.get("max_kept") is not None
    end = num_plain + 4 * has_logprobs + 3 * has_kept
    return [
        *outputs[:num_plain],
        *(outputs[num_plain : num_plain + 4] if has_logprobs else [None] * 4),
        *(outputs[end - 3 : end] if has_kept else [None] * 3),
        outputs[end] if arguments.get("return_entropy") else None,
    ]


def _run_with_reports(
    function: str,
    arguments: dict[str, Any],
    num_plain: int,
    max_kept: int | None,
    return_entropy: bool,
    group: Any,
) -> Sequence[Any]:
    op = function
    if max_kept is not None or return_entropy is not False:
        op += "_with_reports"
        arguments["max_kept"], arguments["return_entropy"] = max_kept, return_entropy
    if group is None:
        outputs = run(op, arguments, _MAY_BE_0D)
    else:
        outputs = run_sharded(function, group, op, arguments, is_seeded=is_seed(arguments["seed"]))
    return _fill_reports(outputs, num_plain, arguments)


def _add_edits(
    function: str, arguments: dict[str, Any], penalties: Penalties | None, logit_bias: Any
) -> None:
    """Adds the members of these two tuples to an op's arguments, each under its own name."""
    if penalties is not None:
        # to_static may hand a named tuple on as a plain one.
        if not isinstance(penalties, tuple) or len(penalties) != len(Penalties._fields):
            got = type(penalties).__name__
            raise TypeError(f"{function}: penalties must be a paddle_fused.Penalties, got {got}")
        if penalties[0] is None:
            raise TypeError(f"{function}: token_ids must be a paddle.Tensor, got None")
        arguments.update(zip(Penalties._fields, penalties))
    if logit_bias is not None:
        if not isinstance(logit_bias, (tuple, list)) or len(logit_bias) != 2:
            got = type(logit_bias).__name__
            raise TypeError(
                f"{function}: logit_bias must be a pair of tensors, ids and values, got {got}"
            )
        arguments["logit_bias_ids"], arguments["logit_bias_values"] = logit_bias


def sample(
    logits: Tensor,
    *,
    temperature: Real = 1.0,
    top_k: Integer = 0,
    top_p: Real = 1.0,
    min_p: Real = 0.0,
    top_p_mode: TopPMode = "non-truncated",
    absolute_top_p: bool = False,
    seed: Integer | None = None,
    offset: Integer | None = None,
    penalties: Penalties | None = None,
    logit_bias: tuple[Tensor, Tensor] | None = None,
    banned_ids: Tensor | None = None,
    banned_lens: Integer | None = None,
    token_bitmask: Tensor | None = None,
    vocab_size: int | None = None,
    num_logprobs: int | None = None,
    logprobs_mode: LogprobsMode = "raw",
    max_kept: int | None = None,
    return_entropy: bool = False,
    group: Any = None,
) -> Sampled:
    """Draws one token for each row of `logits`, `[B, V]`, with no sort and no table of that size.

    Each number may be a per-row tensor. For the order of the steps, seeds and bad values, see
    docs/sampling.md.

    Args:
        temperature: 0 is greedy.
        top_k: keeps exactly k tokens, however many; 0 or less keeps all.
        top_p: keeps a token while the mass ahead of it is under this share of what is left. The
            best token always stays, and the nucleus may have any size.
        min_p: keeps tokens at least this likely, relative to the best.
        top_p_mode: "non-truncated" keeps the last token whole. "truncated" gives it only the mass
            that is left under `top_p`.
        absolute_top_p: as in FastDeploy, `top_p` is a share of the mass before min-p, unless top-k
            is on.
        seed: with a tensor, a row's token does not depend on its batch. None or -1 is unseeded.
        offset: the request's step number, which a seed needs. The same pair repeats a draw.
        penalties: a `Penalties`.
        logit_bias: ids and values to add, both `[N, L]`; ids are padded with -1. If a row names a
            token twice, the last wins.
        banned_ids: `[N, L]` padded with -1, or `[L]` for all rows.
        banned_lens: how many of a row's `banned_ids` count. The rest are never read.
        token_bitmask: xgrammar's int32 `[N, words]`, low bit first; a set bit allows its token.
            Columns past the mask are never drawn. One that is far too wide, such as a word for each
            token, raises.
        vocab_size: columns from here on are padding.
        num_logprobs: also report the drawn token's logprob and rank, and this many best tokens.
        logprobs_mode: "raw" is before all steps. "processed" is after the temperature, which for a
            greedy row counts as 1. "filtered" is the distribution that the token was drawn from.
            The last two need `num_logprobs` or `return_entropy`.
        max_kept: also report the tokens that the masks and filters keep, up to this many.
        return_entropy: also report the entropy of the distribution that `logprobs_mode` names.
        group: the `paddle.distributed` group over which the vocabulary is sharded. See
            docs/server.md#tensor-parallelism.

    Returns:
        A `Sampled`. No report changes the token.

    >>> logits = paddle.to_tensor([[0.0, 3.0, 1.0], [2.0, 2.0, 0.0]])
    >>> sample(logits, top_k=1).token_ids.tolist()
    [1, 0]
    >>> sample(logits, top_p=0.9, max_kept=3).kept_ids.tolist()
    [[1, 2, -1], [0, 1, -1]]
    """
    arguments = {
        "logits": logits,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "top_p_mode": top_p_mode,
        "absolute_top_p": absolute_top_p,
        "banned_ids": banned_ids,
        "banned_lens": banned_lens,
        "token_bitmask": token_bitmask,
        "vocab_size": vocab_size,
        "seed": seed,
        "offset": offset,
        "nonce": nonce(seed),
        "num_logprobs": num_logprobs,
        "logprobs_mode": logprobs_mode,
    }
    _add_edits("sample", arguments, penalties, logit_bias)
    return Sampled(*_run_with_reports("sample", arguments, 2, max_kept, return_entropy, group))


def sampling_probs(
    logits: Tensor,
    *,
    temperature: Real = 1.0,
    top_k: Integer = 0,
    top_p: Real = 1.0,
    min_p: Real = 0.0,
    top_p_mode: TopPMode = "non-truncated",
    absolute_top_p: bool = False,
    penalties: Penalties | None = None,
    logit_bias: tuple[Tensor, Tensor] | None = None,
    banned_ids: Tensor | None = None,
    banned_lens: Integer | None = None,
    token_bitmask: Tensor | None = None,
    vocab_size: int | None = None,
) -> Tensor:
    """The float32 `[B, V]` distribution that `sample` draws from. A fully masked row is all 0.

    >>> sampling_probs(paddle.zeros([1, 4]), top_p=0.5).tolist()
    [[0.5, 0.5, 0.0, 0.0]]
    """
    arguments = {
        "logits": logits,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "top_p_mode": top_p_mode,
        "absolute_top_p": absolute_top_p,
        "banned_ids": banned_ids,
        "banned_lens": banned_lens,
        "token_bitmask": token_bitmask,
        "vocab_size": vocab_size,
    }
    _add_edits("sampling_probs", arguments, penalties, logit_bias)
    return run("sampling_probs", arguments, _MAY_BE_0D)[0]


def top_p_sampling(
    x: Tensor,
    ps: Tensor,
    threshold: Tensor | None = None,
    topp_seed: Tensor | None = None,
    seed: int = -1,
    k: int = 0,
    mode: TopPMode = "truncated",
    return_top: bool = False,
    name: str | None = None,
) -> tuple[Tensor, ...]:
    """A drop-in for `paddle.tensor.top_p_sampling`, which also runs on the CPU.

    Args:
        x: `[B, V]` probabilities, which are not normalised. NaN and negative ones count as 0, and a
            row with no mass gives id 0.
        ps: the absolute mass of each row's nucleus. 0 gives the best token. If the row holds less,
            or this is 1 or more, the whole row is used.
        threshold: each row's least probability that may be returned. Under "non-truncated" lower
            tokens are dropped. Under "truncated" a lower pick moves to the last token that meets
            it.
        topp_seed: a seed for each row, which wins over `seed`. -1 is a seed like any other. Tokens
            do not match Paddle's for the same seed.
        seed: one seed for independent rows; -1 takes one from Paddle's generator.
        k: how many best tokens `return_top` reports, up to V. It does not filter.
        mode: as `top_p_mode` of `sample`. Paddle takes any other string for "non-truncated", and we
            raise.

    Returns:
        The drawn probabilities and their int64 ids, both `[B, 1]`. With `return_top`, also the
        `[B, k]` best probabilities and their ids.

    >>> probs, ids = top_p_sampling(paddle.to_tensor([[0.25, 0.75]]), paddle.to_tensor([0.5]))
    >>> probs.tolist(), ids.tolist()
    ([[0.75]], [[1]])
    """
    return_top = flag("top_p_sampling", "return_top", return_top)
    arguments = {
        "x": x,
        "ps": ps,
        "threshold": threshold,
        "topp_seed": topp_seed,
        "seed": seed,
        "nonce": nonce(seed) if topp_seed is None else None,
        "k": k if return_top else 0,
        "rule": choice("top_p_sampling", "mode", mode, "truncated", "non-truncated"),
        "return_top": return_top,
    }
    outputs = run("top_p_sampling", arguments)
    return tuple(outputs) if return_top else (outputs[0], outputs[1])
