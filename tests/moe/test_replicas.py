"""`choose_replicas`: the map, the balance, the counts and bad tables."""

import numpy as np
import pytest
from inputs import zeros

from paddle_fused import choose_replicas
from paddle_fused.testing import OpChecks, to_numpy, to_tensor


def choose(ids, replicas, num_physical, **options):
    chosen = choose_replicas(
        to_tensor(ids, "int64"), to_tensor(replicas, "int32"), num_physical, **options
    )
    return [to_numpy(part).tolist() for part in chosen]


def test_the_map_is_applied_once_and_not_to_padding():
    assert choose([[0, 1, -1]], [3, 0, 1], 4) == [[[3, 0, -1]], [1, 0, 0, 1], [1, 1, 0]]


@pytest.mark.parametrize(
    "shape, experts, physical",
    [
        ((0, 2), 3, 4),
        ((1, 8), 256, 288),
        ((384, 8), 64, 64),
        ((385, 8), 8, 40),
        ((900, 7), 4000, 4096),
    ],
)
def test_each_choice_goes_to_a_copy_of_its_expert(shape, experts, physical):
    OpChecks().check_choose_replicas(shape, experts, physical)


@pytest.mark.parametrize("copies", [2, 3, 4])
def test_consecutive_tokens_take_the_copies_in_turn(copies):
    chosen = np.reshape(
        choose(np.zeros((60 * copies, 1)), [range(copies)], copies)[0], (60, copies)
    )
    assert (np.sort(chosen) == np.arange(copies)).all()


@pytest.mark.parametrize("copies", [2, 3, 4])
def test_tokens_at_any_spacing_spread_no_worse_than_by_fair_dice(copies):
    """Over 64 uses at each spacing up to 300, which has the Fibonacci numbers 89, 144 and 233."""
    chosen = np.ravel(choose(np.zeros((64 * 300, 1)), [range(copies)], copies)[0])
    counts = np.array(
        [np.bincount(chosen[::step][:64], minlength=copies) for step in range(1, 301)]
    )
    deviations = (counts - 64 / copies) / np.sqrt(64 / copies * (1 - 1 / copies))
    assert abs(deviations).max() < 4.5 and deviations.var() < 1.25


def test_an_offset_continues_the_batch_and_spreads_single_tokens():
    table = [[0, 1, 2]]
    whole = choose(np.zeros((30, 1)), table, 3)[0]
    assert whole == [choose([[0]], table, 3, offset=step)[0][0] for step in range(30)]
    assert whole[7:] == choose(np.zeros((23, 1)), table, 3, offset=to_tensor([7], "int32"))[0]
    assert sorted(np.bincount(np.ravel(whole))) >= [9, 9, 9]


def test_wrong_ids_and_wrong_table_entries_give_minus_one():
    ids = [[0, 1, 2, 3, 4, 2**32, -(2**63)]]
    chosen = choose(ids, [[-1, 0], [2, -1], [-7, -1], [1, -1]], 2)
    assert chosen == [[[-1, -1, -1, 1, -1, -1, -1]], [0, 1], [1, 1, 1, 1]]


@pytest.mark.parametrize(
    "error, message, changes",
    [
        (ValueError, "expert_ids must have shape", {"expert_ids": ((4,), "int64")}),
        (ValueError, "replicas must have shape", {"replicas": ((2, 2, 2), "int32")}),
        (ValueError, "the length of replicas must be in", {"replicas": ((0, 2), "int32")}),
        (TypeError, "replicas must be int32", {"replicas": ((2, 2), "float32")}),
        (ValueError, "num_physical must be in", {"num_physical": 4097}),
        (ValueError, "offset must hold one value", {"offset": ((2,), "int32")}),
        (TypeError, "offset cannot be", {"offset": 0.5}),
    ],
)
def test_bad_arguments_are_refused(error, message, changes):
    good = {"expert_ids": ((2, 2), "int64"), "replicas": ((2, 2), "int32"), "num_physical": 4}
    arguments = {
        name: zeros(*value[0], dtype=value[1]) if isinstance(value, tuple) else value
        for name, value in {**good, **changes}.items()
    }
    with pytest.raises(error, match=f"choose_replicas: .*{message}"):
        choose_replicas(**arguments)
