"""The text in which a saved program holds a call's options, and the version that it carries."""

import numpy as np
import paddle
import pytest
from op_table import read

from paddle_fused._library import OPS, eager_name, library
from paddle_fused.testing import to_tensor


def run_saved(op, text, *inputs, tensors=None):
    """As Paddle's executors run a saved call."""
    run = paddle.base.core.eager._run_custom_op
    return read(run(eager_name(OPS[op].name), *inputs, tensors, text))


def ids(values):
    return to_tensor(values, "int64")


def test_options_are_saved_as_this_text():
    x = to_tensor([1.0])
    values = dict(a=None, b=x, c="raw", d=[1, -2], e=True, f=2.0, g=0.1, h=-np.inf, i=2**64 + 5)
    assert library.pack("gelu_tanh", {"input": x, **values})[2] == (
        "version=3;a=None;b=tensor;c='raw';d=[1, -2];e=True;f=2.0;g=0.1;h=-inf;"
        "i=1.8446744073709552e+19%5;end;"
    )


@pytest.mark.parametrize("frame", ["{}", "version=3;{}end;"], ids=["2", "3"])
@pytest.mark.parametrize(
    "entry", ["beta=l.7", "beta=1,7", "beta=", "beta", "=1", "beta=1-2", "beta='a", "beta=[1, x]"]
)
def test_a_damaged_value_is_refused(entry, frame):
    x = to_tensor([0.0, 1.0])
    assert run_saved("swiglu", frame.format("beta=1.7;"), x)[0] == [0]
    with pytest.raises(ValueError, match="swiglu: the saved options are damaged"):
        run_saved("swiglu", frame.format(f"{entry};"), x)


def test_a_text_that_is_cut_short_anywhere_is_refused():
    text, x = "version=3;beta=1.7;limit=3;end;", to_tensor([0.0, 1.0])
    for length in range(1, len(text)):
        with pytest.raises(ValueError, match="damaged"):
            run_saved("swiglu", text[:length], x)


def test_a_call_of_a_later_release_is_refused():
    with pytest.raises(ValueError, match="a later release"):
        run_saved("swiglu", "version=4;end;", to_tensor([0.0, 1.0]))


@pytest.mark.parametrize(
    "op, text",
    [
        ("sample", "seed=7;"),
        ("sample", "logprobs_mode='processed';num_logprobs=None;"),
        ("sample", "token_lens=-1;repetition=inf;min_new_tokens=2;banned_lens=1;"),
        ("quantize", "format='nvfp4';"),
        ("swigluoai", "alpha=1.0;limit=0.0;type='norm';"),
    ],
)
def test_a_call_of_version_2_may_do_what_is_now_refused(op, text):
    x = to_tensor(np.ones((1, 16)))
    assert len(run_saved(op, text, x)[0]) == 1
    with pytest.raises(ValueError, match=f"{op}: "):
        run_saved(op, f"version=3;{text}end;", x)


def test_verify_of_version_2_counts_the_placeholder_and_holds_no_stop_id():
    logits, drafts = to_tensor([[[0.0, 9.0], [-np.inf, -np.inf]]]), ids([[1]])
    outputs = run_saved("verify", "top_k=1;", logits, drafts)
    assert [part.tolist() for part in outputs[:3]] == [[[1, 0]], [2], [False]]
    text = "top_k=1;min_new_tokens=5;stop_ids=tensor;"
    assert run_saved("verify", text, logits, drafts, tensors=[ids([1])])[0].tolist() == [[1, -1]]


def test_errors_of_version_2_name_the_caller():
    text = "caller='moe_topk_select logits=gating_logits top_k=moe_topk';top_k=3;"
    with pytest.raises(ValueError, match="moe_topk_select: moe_topk must be in"):
        run_saved("route", text, to_tensor([[0.0, 1.0]]))
