"""What the manual's two longest examples compute is right, on each device."""

from types import SimpleNamespace

import numpy as np
from doc_pages import ROOT, run_page

import paddle_fused as pf
from paddle_fused.testing import activation, to_numpy, to_tensor


def test_the_decode_loop_draws_the_tokens_of_sample(place):
    page = run_page(ROOT / "docs/server.md")
    assert bool(page["graph"]) == (place == "gpu")
    if page["graph"]:
        del page["drawn"]  # it lives in the graph's memory
        page["graph"].reset()

    options = {"temperature": 0.7, "top_p": 0.9, "seed": to_tensor([1], "int64")}
    for step, (last, drawn) in enumerate(zip(page["text"][1:], page["text"][2:])):
        logits = to_tensor(page["table"][[last]])
        assert drawn == pf.sample(logits, offset=step, **options).token_ids.item()


def test_the_fp8_layer_is_within_rounding_of_a_float64_one():
    page = SimpleNamespace(**run_page(ROOT / "docs/layer.md", "In a layer of your own"))
    x, weights, ids = map(to_numpy, (page.x, page.weights, page.ids))
    inner = activation.swiglu(np.einsum("th,tkhi->tki", x, page.up_gate[ids]))
    expected = np.einsum("tk,tki,tkih->th", weights, inner, page.down[ids])

    # FP8 adds an error of about 2.6% to the gate, to the up half and to their product.
    assert np.linalg.norm(to_numpy(page.y) - expected) < 0.06 * np.linalg.norm(expected)
