"""A vocabulary over real NCCL, on one card. Run as a script, this file is one of the ranks."""

import pytest
from numpy.testing import assert_array_equal
from op_table import assert_same, captured
from ranks import be_a_rank, run_ranks
from sharded_cases import CASES, RAGGED, own, rows_of, unseeded

from paddle_fused import Sampler
from paddle_fused.testing import to_tensor

pytestmark = pytest.mark.gpu


def replayed(group):
    sampler = Sampler(13, RAGGED, 64, group)
    slots = to_tensor([sampler.add([], seed=n, presence_penalty=1.0) for n in range(13)], "int64")
    logits = own(group, rows_of(13, RAGGED))
    with captured(lambda: sampler.step(logits, slots)) as replay:
        return [array for _ in range(4) for array in replay()]


def everything(group):
    return [case(group) for case in (*CASES.values(), replayed)], unseeded(group)


def test_both_ranks_get_what_one_card_does_eagerly_and_in_a_graph(tmp_path):
    (first, first_tokens), (second, second_tokens) = run_ranks(
        __file__, 2, tmp_path, backend="nccl"
    )
    for case, *results in zip((*CASES.values(), replayed), first, second):
        for result in results:
            assert_same(result, case(None))
    assert_array_equal(first_tokens, second_tokens)


if __name__ == "__main__":
    be_a_rank(everything)
