"""The kept set against the logits processors of transformers, and the bitmask against xgrammar."""

import numpy as np
import pytest
from inputs import DTYPES
from sampling_inputs import make_rows, real_logits

from paddle_fused import Penalties
from paddle_fused.fastdeploy import apply_token_mask
from paddle_fused.testing import round_to, to_numpy, to_tensor
from paddle_fused.testing._sampling_asserts import assert_probs, nudged_top_p
from paddle_fused.testing._sampling_calls import sample, sampling_probs

pytestmark = [pytest.mark.slow, pytest.mark.large]


def their_probs(logits, steps, history, top_p):
    """Chains the processors in float64, with top-p last."""
    import torch
    from transformers import TopPLogitsWarper

    scores = torch.tensor(logits, dtype=torch.float64)
    for step in [*steps, TopPLogitsWarper(min(top_p, 1.0))]:
        scores = step(torch.tensor(history), scores)
    return scores.softmax(dim=-1).numpy()


def untied_logits():
    """bfloat16 logits tie at most cuts, where transformers keeps either all or any of them.

    Each value moves by under a bfloat16 step, to a float32 that no other token of its row has.
    """
    logits = real_logits().astype(np.float32)
    for row in logits:
        order = np.argsort(row, kind="stable")
        place_in_tie = np.arange(len(row)) - np.searchsorted(row[order], row[order])
        row.view(np.uint32)[order] += (8 * place_in_tie).astype(np.uint32)
    return logits.astype(np.float64)


@pytest.mark.parametrize("edited", [False, True], ids=["plain", "edited"])
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        (1.0, 0, 0.9, 0),
        (0.75, 50, 1.0, 0),
        (1.5, 0, 1.0, 0.05),
        (0.625, 20, 0.95, 0),
        (2.0, 0, 0.99, 0),
        (1.25, 5000, 0.8, 0.001),
    ],
)
def test_the_kept_set_is_that_of_transformers(temperature, top_k, top_p, min_p, edited):
    import transformers as hf

    logits, steps, edits = untied_logits(), [], {}
    best = np.argsort(-logits, axis=1)
    history = np.hstack([best[:, 0:40:3], best[:, 0:9:2]])
    if edited:
        biased, banned, eos = (int(token) for token in best[:3, 0])
        prompt_len = history.shape[1] - 5
        steps = [
            hf.SequenceBiasLogitsProcessor({(biased,): -1.5}),
            hf.RepetitionPenaltyLogitsProcessor(1.3),
            hf.MinNewTokensLengthLogitsProcessor(prompt_len, 6, eos),
            hf.SuppressTokensLogitsProcessor([banned]),
        ]
        edits = dict(
            logit_bias=([biased], [-1.5]),
            penalties=Penalties(history, prompt_len, 1.3, min_new_tokens=6, eos_ids=[eos]),
            banned_ids=[banned],
        )
    steps += [hf.TemperatureLogitsWarper(temperature), hf.MinPLogitsWarper(min_p)]
    steps += [hf.TopKLogitsWarper(top_k)] if top_k else []

    options = dict(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, **edits)
    ours = sampling_probs(logits, **options)
    narrow, wide = (
        their_probs(logits, steps, history, float(nudged_top_p(top_p, sign))) for sign in (-1, 1)
    )
    assert ours[narrow > 0].all()
    assert_probs(ours, narrow, wide)
    assert wide[np.arange(len(wide)), sample(logits, seed=0, **options).token_ids].all()


PIECES = [a + b for a in "0123456789-ab" for b in ["", *"0123456789-"]] + ["</s>"]


def matchers(count, vocab_size):
    import xgrammar

    info = xgrammar.TokenizerInfo(PIECES, vocab_size=vocab_size, stop_token_ids=[len(PIECES) - 1])
    grammar = xgrammar.GrammarCompiler(info).compile_regex(r"[0-9]{3}-[ab][0-9]{2}")
    return [xgrammar.GrammarMatcher(grammar) for _ in range(count)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("indices", [None, [3, 1]], ids=str)
def test_masks_are_applied_as_xgrammar_applies_them(indices, dtype):
    import torch
    import xgrammar

    vocab = len(PIECES) + 20
    mask = xgrammar.allocate_token_bitmask(5, vocab)  # the last row has no grammar
    for row, (matcher, text) in enumerate(zip(matchers(4, vocab), ["", "12", "123-", "123-a45"])):
        assert matcher.accept_string(text)
        matcher.fill_next_token_bitmask(mask, row)

    logits = round_to(make_rows(["flat"] * 5, vocab), dtype)
    theirs = torch.tensor(logits, dtype=torch.float32)
    xgrammar.apply_token_bitmask_inplace(theirs, mask, indices=indices)
    ours = apply_token_mask(to_tensor(logits, dtype), mask, indices)
    np.testing.assert_array_equal(to_numpy(ours), theirs.numpy())
    if indices is None:
        kept = sampling_probs(logits, dtype, token_bitmask=mask.numpy()) > 0
        np.testing.assert_array_equal(kept, np.isfinite(theirs.numpy()))
        assert kept[-1].all() and kept[3].sum() == 1


def test_guided_sampling_follows_the_grammar_to_its_end():
    import xgrammar

    requests, mask = matchers(16, len(PIECES)), xgrammar.allocate_token_bitmask(16, len(PIECES))
    texts = [""] * 16
    for step in range(8):
        live = [row for row, matcher in enumerate(requests) if not matcher.is_terminated()]
        for row in live:
            requests[row].fill_next_token_bitmask(mask, row)
        logits = make_rows(["peaked"] * 16, 256, seed=step)  # padded past the mask
        result = sample(logits, top_p=0.9, token_bitmask=mask.numpy(), seed=0, offset=step)
        for row in live:
            assert result.valid[row] and requests[row].accept_token(int(result.token_ids[row]))
            texts[row] += PIECES[result.token_ids[row]]
    assert all(matcher.is_terminated() for matcher in requests) and len(set(texts)) > 8
