"""`Sampler` under a server's traffic, against a loop over each request alone."""

from collections import Counter

import numpy as np
import pytest
from backend import EMULATED
from request_model import LENGTH, NO_TOKEN, STOP, Checked, Traffic

STEPS = 200 if EMULATED else 700


@pytest.mark.parametrize(
    "layout, dtype, width",
    [("plain", "float32", 300), ("dense", "bfloat16", 304), ("mixed", "float16", 301)],
)
def test_each_request_gets_the_text_that_it_would_alone(layout, dtype, width):
    checked = Checked(max_requests=6, vocab=300, max_length=70, dtype=dtype)
    traffic, waiting, seen = Traffic(checked, seed=width, width=width), [], Counter()
    for _ in range(STEPS):
        seen["resumed"] += traffic.turn_over(waiting, preempted_share=0.08)
        kind = traffic.pick("plain", "dense", "packed", "packed") if layout == "mixed" else layout
        batch = traffic.batch(
            size=traffic.pick(1, 4, 6, 8),
            num_drafts=None if kind == "plain" else traffic.pick(0, 1, 2, 4),
            packed=kind == "packed",
            masked=traffic.pick(False, True),
        )
        for tokens, code in checked.run(batch):
            seen.update([code, f"{len(tokens)} tokens"])

    # Traffic that misses these would prove little.
    wanted = ["resumed", STOP, LENGTH, NO_TOKEN, "1 tokens" if layout == "plain" else "3 tokens"]
    assert all(seen[event] >= STEPS // 40 for event in wanted), seen


@pytest.mark.large
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_same_at_the_size_of_a_model(dtype):
    vocab, longest = 151_936, 131_072
    checked = Checked(max_requests=300, vocab=vocab, max_length=longest, dtype=dtype)
    traffic, waiting = Traffic(checked, seed=len(dtype), sampled_share=0.1), []

    # The first two requests reach the last of their tokens within these steps.
    for prompt, output in [(longest - 2, 0), (1, longest - 3), (60_000, 60_000), (0, 5000)]:
        history = traffic.rng.integers(0, vocab, prompt + output).tolist()
        lists = dict(prompt_ids=history[:prompt], output_ids=history[prompt:])
        penalties = dict(repetition_penalty=2.0, frequency_penalty=0.125, presence_penalty=0.5)
        checked.add(**lists, **penalties, temperature=float(output > 0), top_p=0.83, seed=output)
    for _ in range(3):
        checked.step(traffic.table[1:5], [3, 1, 0, 2])
    assert list(checked.codes.values()) == [LENGTH, LENGTH, 0, 0]

    emitted = 0
    for size, num_drafts, packed in [
        (1, 3, False),
        (8, 4, True),
        (300, None, False),
        (20, 2, False),
        (40, 1, True),
        (8, None, False),
    ]:
        traffic.turn_over(waiting, preempted_share=0.1)
        while len(checked.requests) < size:
            checked.admit(waiting.pop() if waiting else traffic.request())
        batch = traffic.batch(size, num_drafts, packed, masked=size in (8, 40))
        emitted += np.sum([len(tokens) for tokens, _ in checked.run(batch)])
    assert emitted > 300
