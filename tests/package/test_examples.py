"""What docs/examples.md computes is right, on each device."""

from types import SimpleNamespace

import numpy as np
import pytest
from doc_pages import ROOT, run_page

import paddle_fused as pf
from paddle_fused.testing import activation, to_numpy, to_tensor


@pytest.fixture
def page(place):
    names = run_page(ROOT / "docs/examples.md")
    yield SimpleNamespace(**{name: names[name] for name in names.keys() - {"drawn"}})
    if names["graph"]:
        del names["drawn"]  # it lives in the graph's memory
        names["graph"].reset()


def test_the_decode_loop_draws_the_tokens_of_eager_calls(page, place):
    assert bool(page.graph) == (place == "gpu")
    table, tokens = to_numpy(page.table), [5, 5, 9]
    for step, drawn in enumerate(page.history):
        options = {**page.options, "offset": step}
        tokens = pf.sample(to_tensor(table[tokens]), temperature=0.8, **options).token_ids.tolist()
        assert drawn == tokens


def test_the_fp8_layer_is_within_rounding_of_a_float64_one(page):
    x, weights, ids = map(to_numpy, (page.x, page.weights, page.ids))
    inner = activation.swiglu(np.einsum("th,tkhi->tki", x, page.up_gate[ids]))
    expected = np.einsum("tk,tki,tkih->th", weights, inner, page.down[ids])

    # FP8 adds an error of about 2.6% to the gate, to the up half and to their product.
    assert np.linalg.norm(to_numpy(page.y) - expected) < 0.06 * np.linalg.norm(expected)
