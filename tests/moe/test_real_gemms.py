"""`MoELayer` on DeepGEMM and on PyTorch's grouped GEMM, against float64."""

import importlib

import numpy as np
import paddle
import pytest
from layers import bare_layer, errors_by_token, fp8_reference, state_of
from op_table import captured
from processes import ROOT

import paddle_fused as pf
from paddle_fused.testing import gemms, round_to, to_numpy, to_tensor
from paddle_fused.testing._layer import layer_reference

pytestmark = pytest.mark.gpu
HIDDEN, INNER, EXPERTS, TOP_K = 512, 384, 16, 4


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def bridge(torch, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    with paddle.no_grad():
        yield importlib.import_module("benchmarks.gemms")


def product_of(bridge, multiply, dtype):
    """A function that returns a Paddle tensor, from one that returns PyTorch's."""
    write = bridge.for_paddle(lambda out, *inputs: out.copy_(multiply(*inputs)))

    def product(rows, weight, *more):
        out = paddle.empty([*rows.shape[:-1], weight.shape[-1]], dtype)
        write(out, rows, weight, *more)
        return out

    return product


def make_layer(bridge, **options):
    gate = product_of(bridge, lambda x, weight: (x.float()[..., None] * weight).sum(1), "float32")
    return bare_layer(HIDDEN, INNER, EXPERTS, TOP_K, gate, dtype="bfloat16", **options)


def poison_free_memory():
    """0xff is NaN in FP8, in bfloat16 and in float32."""
    sizes = [1 << bits for bits in range(10, 24)] * 3
    used = [paddle.to_tensor(np.full(size, 255, np.uint8)) for size in sizes]
    del used


def run_twice(layer, count):
    """Inputs, outputs and routings: of an eager call, and of its graph on other tokens."""
    random = np.random.default_rng(count)
    first, second = round_to(random.standard_normal((2, count, HIDDEN)), "bfloat16")
    x = to_tensor(first, "bfloat16")
    poison_free_memory()
    out, routing = layer(x, residual=x, return_routing=True)
    yield first, to_numpy(out), routing

    results = []
    with captured(
        lambda: results.extend(layer(x, residual=x, return_routing=True)), "relaxed"
    ) as replay:
        x.copy_(to_tensor(second, "bfloat16"), True)
        replay()
        yield second, to_numpy(results[0]), results[1]
        results.clear()


@pytest.mark.parametrize("count", [1, 37, 301])
@pytest.mark.parametrize("layout", ["masked", "prefix sums", "row experts"])
def test_the_fp8_layer_on_deep_gemm(bridge, layout, count):
    real = bridge.of_deep_gemm(pytest.importorskip("deep_gemm"))
    real.pop("contiguous" if layout == "masked" else "masked")
    layer = make_layer(bridge)
    state = state_of(layer)
    layer.to_fp8(**real, prefix_sums=layout == "prefix sums")
    for x, out, routing in run_twice(layer, count):
        exact = layer_reference(state, x, TOP_K, expert_ids=to_numpy(routing.expert_ids))
        assert errors_by_token(out - x, exact).max() < 0.1
        # The GEMM's own sums move some values across a rounding to FP8.
        assert errors_by_token(out - x, fp8_reference(layer, x, routing)).max() < 0.03


@pytest.mark.parametrize("count", [1, 37, 301])
@pytest.mark.parametrize("capacity", [None, 304], ids=["contiguous", "masked"])
def test_the_bfloat16_layer_on_pytorchs_grouped_gemm(torch, bridge, capacity, count):
    def multiply(rows, weight, counts):
        ends = None if capacity else counts.cumsum(0, dtype=torch.int32)
        return torch._grouped_mm(rows, weight, ends)

    layer = make_layer(bridge, capacity=capacity, gemm=product_of(bridge, multiply, "bfloat16"))
    for x, out, routing in run_twice(layer, count):
        exact = layer_reference(state_of(layer), x, TOP_K, expert_ids=to_numpy(routing.expert_ids))
        assert errors_by_token(out, exact + x).max() < 2**-7


def test_one_ranks_prefix_sums_on_deep_gemm(bridge):
    """Most choices are another rank's, and one local expert has none."""
    gemm = bridge.of_deep_gemm(pytest.importorskip("deep_gemm"))["contiguous"]
    fp8, random = make_layer(bridge).to_fp8(contiguous=gemm).fp8, np.random.default_rng(0)
    ids = random.choice(np.setdiff1d(np.arange(4 * EXPERTS), EXPERTS + 3), (333, TOP_K))
    q, scale = pf.quantize(
        to_tensor(random.standard_normal((333, HIDDEN)), "bfloat16"), "fp8_block"
    )
    options = dict(align=128, scale_layout="column_major", return_ends=True, first_expert=EXPERTS)
    poison_free_memory()
    sent = pf.dispatch(q, to_tensor(ids, "int64"), EXPERTS, x_scale=scale, **options)

    outputs = []
    for each in gemm, gemms.contiguous:
        out = paddle.empty([sent.x.shape[0], 2 * INNER], "bfloat16")
        weight = fp8.up_gate_weight, fp8.up_gate_scale
        each((sent.x, sent.x_scale), weight, out, sent.ends, use_psum_layout=True)
        outputs.append(to_numpy(pf.combine(out, sent.slots, to_tensor(np.ones(ids.shape)))))
    assert errors_by_token(*outputs).max() < 2**-7
