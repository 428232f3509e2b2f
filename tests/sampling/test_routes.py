"""Every choice of kernels draws the same tokens, with the right support and frequencies.

The batch and graph capture decide between clusters, a scan kernel and rows that scan themselves.
The options decide between rejection, a shortlist and histograms.
"""

import functools

import numpy as np
import paddle
import pytest
from backend import EMULATED
from op_table import assert_same, captured, read
from sampling_inputs import f32, make_rows, pack_bits, real_logits, softmax

import paddle_fused as pf
from paddle_fused.testing import round_to, to_tensor
from paddle_fused.testing import sampling as reference
from paddle_fused.testing._calls import map_arrays, on_device
from paddle_fused.testing._frequencies import assert_rates
from paddle_fused.testing._sampling_asserts import check_logprobs, narrow_and_wide, nudged_top_p
from paddle_fused.testing._sampling_calls import repeated_tensor
from paddle_fused.testing._speculative_asserts import Expected


def sizes(place):
    """The vocabulary, the number of draws, and a batch for each route."""
    if place == "gpu":
        return 151_936, 1024, [1, 8, 32, 64, 128, 256, 1024]
    return (30_720, 12, [1, 2, 3, 4, 12]) if EMULATED else (30_720, 60, [1, 60])


@functools.cache
def row(kind, vocab):
    if kind == "base_model":
        return np.resize(real_logits("real_logits_gpt2.npz")[[3, 8, 12]], (1, vocab))
    if kind == "real":
        return np.resize(real_logits()[[19, 9, 18]], (1, vocab))
    return round_to(np.random.default_rng(0).standard_normal((1, vocab)), "bfloat16")


@functools.lru_cache(maxsize=1)
def rows_on_device(kind, vocab, count, place):
    return repeated_tensor(row(kind, vocab), count)


def history(vocab, length, penalties=(2.0, 1 / 64, 0.5)):
    """Ids by Zipf's law, as a list for all rows."""
    ids = (vocab ** np.random.default_rng(1).random(length + 50)).astype(np.int64) - 1
    return pf.Penalties(ids, [length // 2], *([value] for value in penalties), token_lens=[length])


def grammar(vocab):
    return pack_bits(np.random.default_rng(2).random((1, vocab)) < 0.75)


CASES = {
    "no_filter": lambda vocab: {},
    "top_p": lambda vocab: dict(top_p=[0.9]),
    "half_refused": lambda vocab: dict(top_p=[0.45], top_p_mode="truncated"),
    "small_nucleus": lambda vocab: dict(temperature=[1.5], top_p=[0.1]),
    "min_p": lambda vocab: dict(min_p=[0.02], top_p=[0.6], absolute_top_p=True),
    "top_k_50": lambda vocab: dict(top_k=50, top_p=0.9),
    "top_k_1000": lambda vocab: dict(temperature=[2.0], top_k=[1000], top_p=[0.95]),
    "top_k_5000": lambda vocab: dict(temperature=[3.0], top_k=[5000], top_p=[0.9]),
    "history": lambda vocab: dict(top_p=[0.8], penalties=history(vocab, 2048)),
    "idle_history": lambda vocab: dict(
        top_p=[0.8], penalties=history(vocab, 2048, (1.0, 0.0, 0.0))
    ),
    "long_history": lambda vocab: dict(top_k=[300], penalties=history(vocab, 32_768)),
    "logprobs": lambda vocab: dict(
        top_p=[0.9], penalties=history(vocab, 2048), token_bitmask=grammar(vocab), num_logprobs=5
    ),
}


def for_all_rows(options, count):
    def repeat(array):
        return np.repeat(array, count, axis=0) if len(array) == 1 else array

    return on_device(map_arrays(repeat, options))


def on_every_route(place, draw):
    """`draw(batch, seeds)` gives tensors. Returns their values, once all routes agree on them."""
    _, count, batches = sizes(place)
    results = []
    for batch in batches:
        seeds = [to_tensor(part, "int64") for part in np.arange(count).reshape(-1, batch)]

        def draw_all(batch=batch, seeds=seeds):
            return [draw(batch, part) for part in seeds]

        results.append(read(draw_all()))
        if place == "gpu":
            with captured(draw_all) as replay:
                assert_same(replay(), results[-1])
        per_call = len(results[-1]) // len(seeds)
        results[-1] = [np.concatenate(results[-1][i::per_call]) for i in range(per_call)]
        assert_same(results[-1], results[0])
    return results[0]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kind", ["real", "base_model", "flat"])
def test_sample(place, kind, case):
    vocab, count, batches = sizes(place)
    options, logits = CASES[case](vocab), rows_on_device(kind, vocab, count, place)
    given, views = for_all_rows(options, count), {batch: logits[:batch] for batch in batches}

    def draw(batch, seeds):
        result = pf.sample(views[batch], seed=seeds, offset=0, **given)
        return result.token_ids, *result[2:]

    ids, *report = on_every_route(place, draw)
    num_logprobs = options.pop("num_logprobs", None)
    narrow, wide = narrow_and_wide(row(kind, vocab), **options)
    assert_rates(ids[None], wide, doubt=abs(wide - narrow).sum() / 2)
    if num_logprobs:
        raw = row(kind, vocab)[0]
        np.testing.assert_allclose(report[0], np.log(softmax(raw))[ids], 1e-6, 2e-6)
        assert report[1].tolist() == [np.count_nonzero(raw >= raw[token]) for token in ids]
        assert (report[2] == np.argsort(-raw, kind="stable")[:num_logprobs]).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("case", ["top_p", "top_k_1000", "history"])
def test_rows_that_are_aligned_only_to_pairs(place, case, dtype):
    """A batch of one has only the first row, which is aligned."""
    vocab, count, batches = sizes(place)
    options, scores = CASES[case](vocab + 2), row("flat", vocab + 2)
    logits, given = repeated_tensor(scores, count, dtype), for_all_rows(options, count)
    views = {batch: logits[:batch] for batch in batches}

    def draw(batch, seeds):
        return pf.sample(views[batch], seed=seeds, offset=0, **given).token_ids

    [ids] = on_every_route(place, draw)
    narrow, wide = narrow_and_wide(scores, **options)
    assert_rates(ids[None], wide, doubt=abs(wide - narrow).sum() / 2)


@pytest.mark.parametrize("with_probs", [False, True], ids=["matched", "with_draft_probs"])
@pytest.mark.parametrize(
    "case", ["no_filter", "half_refused", "min_p", "top_k_50", "top_k_5000", "logprobs"]
)
@pytest.mark.parametrize("kind", ["real", "flat"])
def test_verify(place, kind, case, with_probs):
    """Each request drafts the best token, which the drafter thinks twice as likely as it is."""
    vocab, count, batches = sizes(place)
    options, scores = CASES[case](vocab), row(kind, vocab)
    draft, probs = scores.argmax(), softmax(scores + np.cos(np.arange(vocab)))
    probs[0, draft] = 2 * softmax(scores)[0, draft]
    probs = round_to(probs / probs.sum(), "bfloat16")

    logits, given = rows_on_device(kind, vocab, 2 * count, place), for_all_rows(options, 2 * count)
    drafts, starts = (
        to_tensor([[draft]] * count, "int64"),
        to_tensor(range(0, 2 * count + 1, 2), "int32"),
    )
    proposals = repeated_tensor(probs[None], count, "bfloat16") if with_probs else None
    views = {
        batch: (
            logits[: 2 * batch],
            drafts[:batch],
            starts[: batch + 1],
            with_probs and proposals[:batch],
        )
        for batch in batches
    }

    def draw(batch, seeds):
        x, ids, first_rows, q = views[batch]
        more = {"draft_probs": q} if with_probs else {}
        return pf.verify(x, ids, row_starts=first_rows, seed=seeds, offset=0, **more, **given)

    outputs = on_every_route(place, draw)
    if "token_bitmask" in options:
        options["token_bitmask"] = options["token_bitmask"].repeat(2, axis=0)
    expected = Expected(
        [scores.repeat(2, axis=0)],
        [[draft]],
        draft_probs=probs[None] if with_probs else None,
        **options,
    )
    results = [pf.Verified(*(part[[index]] for part in outputs)) for index in range(count)]
    expected.assert_possible(results[0])
    expected.assert_rates(results)


@pytest.mark.parametrize("mode", ["truncated", "non-truncated"])
def test_top_p_sampling_on_flat_rows(place, mode):
    vocab, count, batches = sizes(place)
    probs = round_to(softmax(row("flat", vocab)), "float32")
    x, ps = repeated_tensor(probs, count), to_tensor([0.6] * count)
    views = {batch: x[:batch] for batch in batches}

    def draw(batch, seeds):
        return pf.top_p_sampling(views[batch], ps, topp_seed=seeds, mode=mode)[1]

    [ids] = on_every_route(place, draw)
    narrow, wide = (
        reference.top_p_sampling_probs(probs, nudged_top_p(0.6, sign), mode=mode)
        for sign in (-1, 1)
    )
    assert_rates(ids.T, wide, doubt=abs(wide - narrow).sum() / 2)


@pytest.mark.parametrize("stage", ["raw", "processed", "filtered"])
def test_a_report_beside_a_draw_whose_tiles_exceed_shared_memory(stage):
    logits = make_rows(["peaked", "flat"], 2049 * 128)
    check_logprobs(logits, stage, 3, temperature=f32([0.5, 2]), top_p=f32([0.9, 0.5]))


@pytest.mark.gpu
def test_calls_that_overlap_on_the_card_keep_their_own_scratch():
    inputs = [to_tensor(np.resize(real_logits()[i:], (2, 151_936))) for i in range(12)]
    options = for_all_rows(CASES["logprobs"](151_936), 2)

    def draw_all(after=lambda: None):
        return [(pf.sample(x, seed=3, offset=0, **options), after())[0] for x in inputs]

    expected = read(draw_all(paddle.device.synchronize))
    with captured(draw_all) as replay:
        for _ in range(50):
            assert_same(replay(), expected)
