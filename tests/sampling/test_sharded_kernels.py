"""The kernels and the calls that a sharded vocabulary takes over NCCL, with threads for ranks."""

import numpy as np
import paddle
import pytest
from backend import EMULATED
from numpy.testing import assert_array_equal
from op_table import assert_same
from ranks import run_threads
from sampling_inputs import real_logits
from sharded_cases import ALL_REPORTS, CASES, own, read, sampled, served, unseeded, verified

from paddle_fused import Sampler, sample
from paddle_fused.testing import to_tensor


def assert_like_one_card(case, count):
    expected = case(None)
    for results in run_threads(count, case):
        assert_same(results, expected)


@pytest.mark.parametrize("count", [3] if EMULATED else [2, 3, 4])
@pytest.mark.parametrize("name", CASES)
def test_every_rank_gets_what_one_card_does(name, count):
    assert_like_one_card(CASES[name], count)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("vocab", [32_000, 103_424, 129_280, 151_936, 201_088, 262_400])
def test_so_do_eight_ranks_at_a_models_vocabulary(vocab):
    assert_like_one_card(sampled(67, vocab, "bfloat16", edited=True, **ALL_REPORTS), 8)
    assert_like_one_card(verified(5, vocab, packed=True), 8)


@pytest.mark.gpu
@pytest.mark.large
def test_so_does_a_sampler_over_eight_ranks():
    assert_like_one_card(served(32_000, with_drafts=True), 8)


@pytest.mark.large
def test_so_do_a_real_models_rows():
    def case(group):
        logits = own(group, np.tile(real_logits(), (6, 1)), "bfloat16")
        return read(sample(logits, top_p=0.95, seed=1, offset=0, group=group))

    assert_like_one_card(case, 8)


def test_unseeded_rows_agree_across_ranks():
    first, second = run_threads(2, unseeded)
    assert_array_equal(first, second)
    assert len(set(first)) >= len(first) - 6  # 48 draws from 1,536 repeat less than one


def test_unseeded_rows_differ_across_ranks_that_share_a_generator_state():
    def work(group):
        logits = own(group, np.zeros([16, 4096]))
        paddle.seed(0)
        return sample(logits, group=group).token_ids.tolist()

    tokens, _ = run_threads(2, work)
    assert len(set(tokens)) >= 14


@pytest.mark.parametrize(
    "rows, seed, calls",
    [
        (7, 1, ["all_gather"]),
        (7, None, ["all_gather", "all_gather"]),
        (8, 1, ["all_to_all", "all_gather"]),
        (0, None, []),
    ],
)
def test_a_call_makes_at_most_two_collectives(rows, seed, calls):
    def work(group):
        sample(own(group, np.zeros([rows, 16])), seed=seed, offset=0, group=group)
        return [name for name, _ in group.process_group.received]

    assert run_threads(2, work) == [calls] * 2


@pytest.mark.host
@pytest.mark.parametrize("rows, count", [(64, 8), (66, 8), (256, 8), (65, 4), (65, 2)])
def test_a_rank_receives_about_its_share_of_a_gathers_bytes(rows, count):
    def work(group):
        sample(to_tensor(np.zeros([rows, 32_000 // count]), "float16"), group=group)
        return sum(size for _, size in group.process_group.received)

    gather = rows * 32_000 * 2 * (count - 1) // count
    assert max(run_threads(count, work)) <= 1.1 / count * gather


def test_a_rank_that_refuses_leaves_none_waiting_and_its_rows_without_a_token():
    def work(group):
        logits = own(group, np.eye(8, 16))
        if group.rank == 1:
            with pytest.raises(ValueError, match="top_p"):
                sample(logits, top_p=2.0, group=group)
            valid = None
        else:
            valid = sample(logits, group=group).valid.tolist()
        return valid, sample(logits, temperature=0.0, group=group).token_ids.tolist()

    (valid, first), (_, second) = run_threads(2, work)
    assert valid == [True] * 4 + [False] * 4
    assert first == second == list(range(8))


def test_a_group_of_one_is_one_card():
    assert_like_one_card(CASES["Sampler"], 1)


@pytest.mark.host
def test_what_cannot_be_sharded_is_refused():
    with pytest.raises(
        TypeError, match="sample: group must be a paddle.distributed group, got int"
    ):
        sample(to_tensor([[0.0]]), group=2)

    def work(group):
        with pytest.raises(ValueError, match="at least 9 columns over all ranks, got 8"):
            Sampler(1, 9, 8, group).step(to_tensor(np.zeros([1, 4])), [0])
        with pytest.raises(ValueError, match="4194304 tokens, got 2097153 on each of 2 ranks"):
            sample(to_tensor(np.zeros([1, 2**21 + 1])), group=group)
        return group

    group, _ = run_threads(2, work)

    def draw(logits):
        return sample(logits, group=group).token_ids

    with pytest.raises(NotImplementedError, match="eager mode"):
        paddle.jit.to_static(draw, full_graph=True)(to_tensor([[0.0]]))
