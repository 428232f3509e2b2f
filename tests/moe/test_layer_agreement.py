"""The ranks of a `MoELayer` must hold the same tokens and router, or all of them raise.

Run as a script, this file is one of the ranks. They meet every case in turn, so one that left them
out of step would spoil the rest.
"""

import re
from itertools import combinations
from unittest import mock

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose
from test_sharded_layer import be_a_rank, make_layer, run_ranks

from paddle_fused import _agreement
from paddle_fused.testing import to_numpy, to_tensor

pytestmark = [pytest.mark.host, pytest.mark.paddle_kernels]
OPTIONS = dict(num_shared_experts=1, correction_bias=True, capacity=6)
X = np.random.default_rng(0).standard_normal((6, 16)).astype(np.float32)
IDS = np.arange(18).reshape(6, 3) % 8
MASK = np.array([True, True, False, True, False, True])
WEIGHTS = ["router.weight", "router.correction_bias", "shared_up_gate_weight", "shared_down_weight"]


def nudged(values):
    """With the last element one float32 further."""
    values = values.astype(np.float32)
    values.flat[-1] = np.nextafter(values.flat[-1], np.float32(np.inf))
    return values


# What the message names, and then what ranks 0 and 1 pass, beside `x=X`.
DIFFERENCES = {
    "values": ("values of x", {}, dict(x=X + 1)),
    "one bit": ("values of x", {}, dict(x=nudged(X))),
    "order": ("values of x", {}, dict(x=X[::-1].copy())),
    "count": ("shape or dtype of x", {}, dict(x=X[:5])),
    "no tokens": ("shape or dtype of x", dict(x=X[:0]), {}),
    "shape": ("shape or dtype of x", {}, dict(x=X.reshape(2, 3, 16))),
    "ids": ("expert_ids", dict(expert_ids=IDS), dict(expert_ids=IDS[:, ::-1].copy())),
    "ids on one rank": ("expert_ids", {}, dict(expert_ids=IDS)),
    "mask": ("token_mask", dict(token_mask=MASK), dict(token_mask=MASK[::-1].copy())),
    "mask on one rank": ("token_mask", dict(token_mask=MASK), {}),
}
# What rank 1 alone passes, and its own error.
REFUSALS = {
    "width": (dict(x=X[:, :8]), "ValueError: MoELayer: the last axis of x"),
    "list": (dict(x=X.tolist()), "TypeError: MoELayer: x must be"),
    "ids": (dict(expert_ids=IDS[:2]), "ValueError: MoELayer: expert_ids must have shape"),
}


def outcome(layer, **arguments):
    """The result, or the text of the error."""
    arguments = {
        name: paddle.to_tensor(value) if isinstance(value, np.ndarray) else value
        for name, value in {"x": X, **arguments}.items()
    }
    try:
        return to_numpy(layer(**arguments))
    except (TypeError, ValueError) as error:
        return f"{type(error).__name__}: {error}"


def first_and_later_calls(group, arguments):
    layer = make_layer(group, **OPTIONS)
    with paddle.no_grad():
        outcomes = [outcome(layer, **arguments) for _ in range(2)]  # a failure is no first call
    layer(to_tensor(X))
    return [*outcomes, outcome(layer, **arguments)]


def after_drift(group, name):
    layer = make_layer(group, **OPTIONS)
    layer(to_tensor(X))
    weight = layer.state_dict()[name]
    if group.rank:
        weight.set_value(nudged(to_numpy(weight)))
    return outcome(layer)


def after_paddles_clipping(group):
    layer = make_layer(group, **OPTIONS)
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.SGD(1.0, layer.parameters(), grad_clip=clip)
    layer(to_tensor(X)).square().sum().backward()
    optimizer.step()
    return outcome(layer)


def count_collectives(group):
    """Beside the sum of the results, at each of three calls without gradients and one with."""
    layer, counts = make_layer(group, **OPTIONS), []
    for training in False, False, False, True:
        spy = mock.patch.object(
            paddle.distributed, "all_gather", wraps=paddle.distributed.all_gather
        )
        with spy as gather, paddle.set_grad_enabled(training):
            layer(to_tensor(X))
        counts.append(gather.call_count)
    return counts


def harmless_differences(rank):
    """Arguments that differ by rank in nothing that the layer reads."""
    x, ids = X.copy(), IDS.astype([np.int32, np.int64][rank])
    x[~MASK], ids[~MASK] = [np.nan, 7][rank], rank
    x = to_tensor(x.T.copy()).T if rank else to_tensor(x)
    return dict(x=x, expert_ids=ids, token_mask=MASK[:, None] if rank else MASK)


def every_case(group):
    def fresh(**options):
        return make_layer(group, **OPTIONS, **options)

    rank, results = group.rank, {}
    for name, (_, *arguments) in DIFFERENCES.items():
        results["differ", name] = first_and_later_calls(group, arguments[rank])
    for name, (arguments, _) in REFUSALS.items():
        results["refuse", name] = outcome(fresh(), **(arguments if rank else {}))
    results.update({name: after_drift(group, name) for name in WEIGHTS})
    results["clipped"] = after_paddles_clipping(group)
    results["frozen"] = outcome(fresh(), x=to_tensor(X, stop_gradient=bool(rank)))
    results["gate"] = outcome(fresh(gate=lambda x, weight: (-1) ** rank * x @ weight))
    results["harmless"] = outcome(fresh(), **harmless_differences(rank))
    results["nan"] = outcome(fresh(), x=np.where(MASK[:, None], X, np.float32("nan")))
    paddle.set_flags({"FLAGS_use_stride_kernel": False})
    results["no views"] = [outcome(fresh(), x=x) for x in (X, nudged(X) if rank else X)]
    paddle.set_flags({"FLAGS_use_stride_kernel": True})
    results["collectives"] = count_collectives(group)
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks(__file__, 2, tmp_path_factory.mktemp("ranks"))


def assert_names(message, subject):
    assert re.match(f"ValueError: MoELayer: ranks 0 and 1 .*differ in [^.]*{subject}", str(message))


@pytest.mark.parametrize("case", DIFFERENCES)
def test_every_rank_refuses_other_tokens(ranks, case):
    for results in ranks:
        for message in results["differ", case]:
            assert_names(message, DIFFERENCES[case][0])


@pytest.mark.parametrize("case", REFUSALS)
def test_a_rank_that_refuses_its_arguments_leaves_none_waiting(ranks, case):
    first, second = (results["refuse", case] for results in ranks)
    assert first.startswith("ValueError: MoELayer: rank 1 of the group raised")
    assert second.startswith(REFUSALS[case][1])


@pytest.mark.parametrize("case", [*WEIGHTS, "clipped"])
def test_every_rank_refuses_weights_that_drifted_apart(ranks, case):
    for results in ranks:
        assert_names(results[case], "router.weight" if case == "clipped" else case)
        assert "moe.ClipGradByGlobalNorm" in results[case]


def test_every_rank_refuses_tokens_that_need_a_gradient_on_one_only(ranks):
    for results in ranks:
        assert_names(results["frozen"], "gradients")


def test_every_rank_refuses_gates_that_choose_other_experts(ranks):
    for results in ranks:
        assert_names(results["gate"], "chosen experts")


def test_padding_and_layout_may_differ(ranks):
    expected = outcome(make_layer(None, **OPTIONS), expert_ids=IDS, token_mask=MASK)
    for results in ranks:
        assert_allclose(results["harmless"], expected, rtol=1e-5, atol=1e-5)


def test_a_nan_on_every_rank_is_no_difference(ranks):
    for results in ranks:
        assert np.isfinite(results["nan"]).all(axis=1).tolist() == MASK.tolist()


def test_the_check_works_with_paddles_views_turned_off(ranks):
    for results in ranks:
        same, other = results["no views"]
        assert_allclose(same, outcome(make_layer(None, **OPTIONS)), rtol=1e-5, atol=1e-5)
        assert_names(other, "values of x")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_checksum_reads_every_element_and_its_position(monkeypatch, dtype):
    monkeypatch.setattr(_agreement, "_CHUNK", 8)  # two rows at a time, and then one
    ones = np.eye(20).reshape(20, 5, 4)
    arrays = [*ones, *-ones, *(first + second for first, second in combinations(ones, 2))]
    sums = {int(_agreement.checksum(to_tensor(array, dtype))) for array in arrays}
    assert len(sums) == len(arrays)


def test_the_check_is_one_collective_that_inference_pays_once(ranks):
    assert [results["collectives"] for results in ranks] == [[1, 0, 0, 1]] * 2


if __name__ == "__main__":
    be_a_rank(every_case)
