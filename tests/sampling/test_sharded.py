"""A vocabulary over real processes on gloo. Run as a script, this file is one of the ranks."""

from unittest import mock

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from op_table import assert_same
from paddle.distributed.communication.group import Group
from ranks import be_a_rank, run_ranks
from sharded_cases import CASES, own, read, strided, unseeded

from paddle_fused import Sampler, sample
from paddle_fused.testing import to_tensor

pytestmark = [pytest.mark.host, pytest.mark.paddle_kernels]
CASES = {**CASES, "a strided view": strided}


def spread(*halves):
    """Two ranks' columns, each followed by masked ones so that any group can split them."""
    return np.array([[value for half in halves for value in (*half, *[-np.inf] * 4)]])


def known_values(group):
    def on(logits, **options):
        return read(sample(own(group, logits), group=group, **options))

    zeros, last_hundred = np.zeros([9, 1032]), np.tile(np.arange(1200) // 1100 * 1e-3, (9, 1))
    return {
        "best": on(spread([1, 2], [0, 5]), temperature=0.0)[0],
        "tie": on(spread([1, 4], [4, 2]), temperature=0.0)[0],
        "nucleus": on(zeros, vocab_size=1024, top_p=0.75, max_kept=800)[2:4],
        "top-k": on(last_hundred, top_k=100, max_kept=101)[2],
        "padding": on(spread([0, 0], [-np.inf] * 2), num_logprobs=0)[2],
    }


def refusals(group):
    """What each rank says when the last makes a mistake, and what the next call then gives."""
    is_wrong, logits = group.rank == group.nranks - 1, own(group, np.eye(9, 48))
    sampler = Sampler(9, 48, 8, group)
    slots = [sampler.add([], temperature=0.0, max_tokens=1) for _ in range(9)]
    mistakes = {
        "top_p": lambda: sample(logits, top_p=1 + is_wrong, group=group),
        "logits": lambda: sample(None if is_wrong else logits, group=group),
        "num_logprobs": lambda: sample(logits, num_logprobs="2" if is_wrong else 2, group=group),
        "slots": lambda: sampler.step(logits, slots[is_wrong:]),
        "rows": lambda: sample(own(group, np.eye(9 - is_wrong, 48)), group=group),
        "dtype": lambda: sample(logits.astype("float16") if is_wrong else logits, group=group),
        "reports": lambda: sample(logits, max_kept=1 + is_wrong, group=group),
    }
    said = {}
    for name, mistake in mistakes.items():
        with pytest.raises((TypeError, ValueError)) as error:
            mistake()
        said[name] = str(error.value)
    return said, sampler.step(logits, slots).token_ids.tolist()


def in_a_subgroup(group):
    """Its ranks have other numbers in the world. A second gloo group would race on Paddle's store,
    so this one borrows the connections of the first."""
    ranks = [rank + 10 for rank in group.ranks]
    with pytest.raises(ValueError, match="not a rank of the group"):
        sample(to_tensor([[0.0]]), group=Group(-1, 7, ranks))
    assert sample(to_tensor([[0.0]]), group=paddle.distributed.new_group([0])).valid.item()
    with mock.patch("paddle.distributed.get_rank", lambda: ranks[group.rank]):
        return CASES["Sampler"](Group(group.rank, 7, ranks, group.process_group))


def translated(group):
    sampler = Sampler(9, 12, 8, group)
    slots = to_tensor(
        [sampler.add([], temperature=0.0, presence_penalty=9) for _ in range(9)], "int64"
    )

    def step(logits):
        worst = sample(-logits, temperature=0.0, group=group).token_ids
        return sampler.step(logits * 1, slots).token_ids[:, 0] + 100 * worst

    compiled = paddle.jit.to_static(step, full_graph=False)
    return [compiled(own(group, np.tile(-np.arange(12), (9, 1)))).tolist() for _ in range(3)]


def everything(group):
    results = {name: case(group) for name, case in CASES.items()}
    others = known_values, refusals, unseeded, in_a_subgroup, translated
    return results | {work.__name__: work(group) for work in others}


@pytest.fixture(scope="module", params=[2, 3, 4])
def ranks(request, tmp_path_factory):
    return run_ranks(__file__, request.param, tmp_path_factory.mktemp("ranks"))


def test_every_rank_gets_what_one_card_does(ranks):
    for name, case in CASES.items():
        expected = case(None)
        for results in ranks:
            assert_same(results[name], expected)
    for results in ranks:
        assert_same(results["in_a_subgroup"], CASES["Sampler"](None))


def test_ids_and_filters_span_the_ranks(ranks):
    for known in (results["known_values"] for results in ranks):
        assert (known["best"].item(), known["tie"].item()) == (7, 1)
        assert_array_equal(known["nucleus"][0], [[*range(768), *[-1] * 32]] * 9)
        assert_array_equal(known["nucleus"][1], 768)
        assert_array_equal(known["top-k"], [[*range(1100, 1200), -1]] * 9)
        assert_allclose(known["padding"], [-np.log(2)], rtol=1e-6)


def test_unseeded_rows_agree_across_ranks_and_differ_from_each_other(ranks):
    tokens = ranks[0]["unseeded"]
    for results in ranks:
        assert_array_equal(results["unseeded"], tokens)
    assert len(set(tokens)) >= len(tokens) - 6  # 48 draws from 1,536 repeat less than one


def test_translated_bytecode_leaves_the_calls_eager(ranks):
    for results in ranks:
        assert results["translated"] == [[1100 + step] * 9 for step in range(3)]


def test_a_mistake_on_one_rank_raises_on_all_and_changes_nothing(ranks):
    *others, (said, _) = (results["refusals"] for results in ranks)
    for name in "top_p", "logits", "num_logprobs", "slots":
        assert name in said[name]
    for name in "rows", "dtype", "reports":
        assert "other shapes, dtypes or reports" in said[name]
    for told, _ in others:
        assert all(f"rank {len(others)} refused" in message for message in told.values())
    assert all(results["refusals"][1] == [[row] for row in range(9)] for results in ranks)


if __name__ == "__main__":
    be_a_rank(everything)
