"""Rows that lie a stride apart are read where they are, by the direct entry."""

import numpy as np
import paddle
import pytest
from inputs import DTYPES
from op_table import assert_same, read

import paddle_fused as pf
from paddle_fused import _paddle
from paddle_fused import fastdeploy as fd
from paddle_fused._library import library
from paddle_fused.testing import to_tensor


@pytest.fixture(autouse=True)
def no_copy_and_no_dispatch(monkeypatch):
    def refuse(*_):
        raise AssertionError("the call left the direct entry, or copied a view")

    monkeypatch.setattr(_paddle, "_run_with_autograd", refuse)
    library.connect(_paddle._GRAPH_TYPES, paddle.is_grad_enabled, refuse)
    yield
    library.connect(_paddle._GRAPH_TYPES, paddle.is_grad_enabled, _paddle.copy_view)


def view_of(values, dtype, gap, filler):
    """The first columns of a wider tensor."""
    rows, width = np.shape(values)
    wider = to_tensor(np.c_[values, np.full((rows, gap), filler)], dtype)
    return paddle.as_strided(wider, [rows, width], [width + gap, 1])


CALLS = {
    "greedy": lambda x: pf.sample(x, temperature=0),
    "sample": lambda x: pf.sample(x, top_p=0.9, seed=1, offset=0),
    "logprobs": lambda x: pf.sample(x, top_k=9, seed=1, offset=0, num_logprobs=2),
    "edits": lambda x: pf.sample(
        x, seed=1, offset=0, penalties=pf.Penalties(ids(), 0, 9.0), num_logprobs=9
    ),
    "sampling_probs": lambda x: pf.sampling_probs(x, penalties=pf.Penalties(ids(), 0, 9.0)),
    "top_p_sampling": lambda x: pf.top_p_sampling(x, to_tensor([0.5] * 3), seed=1),
    "compute_logprobs": fd.compute_logprobs,
}


def ids():
    return to_tensor(np.arange(0, 1024, 2), "int64")


@pytest.mark.parametrize("gap", [1, 8])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CALLS)
def test_a_view_of_logits(name, dtype, gap):
    values = np.random.default_rng(0).random((3, 1024))
    got = CALLS[name](view_of(values, dtype, gap, filler=99))
    assert_same(read(got), read(CALLS[name](to_tensor(values, dtype))))


def test_views_of_id_lists():
    lists = view_of([[0], [1]], "int64", 2, filler=2)
    logits = to_tensor([[3, 3, 2]] * 2)
    for options in (
        dict(banned_ids=lists),
        dict(penalties=pf.Penalties(lists, 0, 2.0)),
        dict(penalties=pf.Penalties(to_tensor([-1], "int64"), 1, 2.0, prompt_ids=lists)),
    ):
        probs = read(pf.sampling_probs(logits, **options))[0]
        assert probs.argsort(axis=1).tolist() == [[0, 2, 1], [1, 2, 0]]


@pytest.mark.parametrize("gap", [1, 8])
def test_views_of_what_verify_reads(gap):
    rng = np.random.default_rng(0)
    logits, probs = 9 * rng.random((5, 3, 256)), rng.random((5, 2, 256)) / 128
    drafts = logits[:, :2].argmax(axis=2)

    def stacked_view(values):
        wider = to_tensor(np.pad(values, [(0, 0), (0, 0), (0, gap)], constant_values=99))
        return paddle.as_strided(wider, values.shape, wider.get_strides())

    views = stacked_view(logits), view_of(drafts, "int64", gap, 0), stacked_view(probs)
    fresh = to_tensor(logits), to_tensor(drafts, "int64"), to_tensor(probs)
    got, expected = (
        read(pf.verify(x, d, draft_probs=q, seed=1, offset=0)) for x, d, q in (views, fresh)
    )
    assert_same(got, expected)
    assert expected[1].max() == 3


def test_column_major_scales():
    x = to_tensor(448 * np.kron([[1, 2], [4, 8]] * 2, np.ones(128)))
    rows, scales = pf.quantize(x, "fp8_block", scale_layout="column_major")
    experts = to_tensor([[1], [0], [1], [0]], "int32")
    sent = pf.dispatch(rows, experts, 2, 2, x_scale=scales)
    assert read(sent.x_scale)[0].tolist() == [[[4, 8]] * 2, [[1, 2]] * 2]
