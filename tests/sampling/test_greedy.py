"""A call that is greedy throughout has kernels of its own."""

import numpy as np
import pytest
from backend import EMULATED
from inputs import DTYPES
from sampling_inputs import ROWS, make_rows

from paddle_fused.testing import round_to
from paddle_fused.testing._sampling_calls import sample

inf, nan = np.inf, np.nan


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab", [8, 504, 512, 520, 2056, 4099, 200_000])
def test_the_first_best_token_wins(vocab, dtype):
    logits = make_rows(list(ROWS), vocab, dtype)
    logits = np.vstack([logits, np.arange(vocab) == vocab - 1])
    for options in (dict(temperature=0), dict(top_k=1)):
        result = sample(logits, dtype, **options)
        assert result.token_ids.tolist() == logits.argmax(axis=1).tolist()
        assert result.valid.tolist() == np.isfinite(logits).any(axis=1).tolist()


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_place_can_win(dtype):
    assert sample(np.eye(1040), dtype, temperature=0).token_ids.tolist() == list(range(1040))


@pytest.mark.parametrize("temperature", [0, [0.0] * 6], ids=["scalar", "per_row"])
def test_odd_values(temperature):
    pairs = [(nan, -5), (inf, inf), (np.finfo("f4").max, inf), (-0.0, 0.0), (nan, nan), (-inf, nan)]
    logits = np.full((6, 1024), -inf)
    logits[:, [3, 900]] = pairs
    result = sample(logits, temperature=temperature)
    assert result.token_ids.tolist() == [900, 3, 3, 3, 0, 0]
    assert result.valid.tolist() == [True] * 4 + [False] * 2


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab", [1, 3, 509, 513, 1023])
def test_a_vocabulary_may_end_inside_a_vector(vocab, dtype):
    assert sample([np.arange(1024)], dtype, temperature=0, vocab_size=vocab).token_ids == [
        round_to(np.arange(vocab), dtype).argmax()
    ]


def test_padding_never_wins():
    logits = np.r_[np.arange(16), [99] * 8][None]
    assert sample(logits, temperature=0, vocab_size=16).token_ids == 15


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_batch_of_many_waves(place, dtype):
    rows, vocab = (600, 151_936) if place == "gpu" else (8, 151_936 if EMULATED else 5000)
    best = np.linspace(0, vocab - 2, rows).astype(int)
    logits = np.zeros((rows, vocab), np.float32)
    logits[np.arange(rows), best] = logits[:, -1] = 1
    assert sample(logits, dtype, temperature=0).token_ids.tolist() == best.tolist()
