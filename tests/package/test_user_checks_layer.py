"""`check_moe_layer` passes our layer, and fails one that is wrong. As a script, this is a rank."""

import inspect
import runpy

import numpy as np
import paddle
import pytest
from processes import ROOT, python_path

from paddle_fused import MoELayer
from paddle_fused.layer import _paddle_gate, _paddle_gemm
from paddle_fused.testing import OpChecks

pytestmark = [pytest.mark.host, pytest.mark.paddle_kernels]

SIZES = dict(shape=[2, 3, 32], intermediate_size=24, num_experts=16, top_k=4)
GPT_OSS = dict(beta=1.702, limit=7.0, up_bias=1.0, interleaved=True)
CALLS = [
    dict(capacity=5, renormalize=False, swiglu_options=GPT_OSS, num_shared_experts=2),
    dict(scoring="sigmoid", n_group=4, topk_group=3, group_score="max", routed_scale=2.5),
    dict(correction_bias=True, gate=_paddle_gate, gemm=_paddle_gemm),
    dict(num_routers=2, expert_scale=True, residual=True, return_routing=True),
    dict(
        expert_ids=np.arange(24).reshape(2, 3, 4) % 18 - 1,
        token_mask=np.arange(6).reshape(2, 3) != 4,
    ),
]

# The check sets the weights itself. The other two have tests of their own.
NOT_PLANTED = {"weight_attr", "dtype", "group"}


def defaults_of(function):
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


OF_INIT, OF_FORWARD = defaults_of(MoELayer.__init__), defaults_of(MoELayer.forward)


def check(layer=MoELayer, **call):
    checks = type("Checks", (OpChecks,), {"implementations": {"MoELayer": layer}})()
    checks.check_moe_layer(**{**SIZES, **call})


def without(options, name):
    names = {"n_group": ["n_group", "topk_group"]}.get(name, [name])
    return {key: value for key, value in options.items() if key not in names}


def ignoring(option):
    class Faulty(MoELayer):
        def __init__(self, *sizes, **options):
            if "swiglu_options" in options:
                options["swiglu_options"] = without(options["swiglu_options"], option)
            super().__init__(*sizes, **without(options, option))

        def forward(self, x, **options):
            return super().forward(x, **without(options, option))

    return Faulty


@pytest.mark.parametrize(
    "call",
    [
        *CALLS,
        dict(shape=[1, 32], top_k=1, renormalize=True),
        dict(shape=[40, 512], intermediate_size=256, capacity=8, num_shared_experts=1),
        dict(weight_attr=paddle.nn.initializer.Constant(0)),
    ],
    ids=lambda call: "-".join(call),
)
def test_our_layer_passes(call):
    check(**call)


@pytest.mark.parametrize("option", sorted({*OF_INIT, *OF_FORWARD, *GPT_OSS} - NOT_PLANTED))
def test_a_layer_that_ignores_one_option_fails(option):
    (call,) = [call for call in CALLS if option in {*call, *call.get("swiglu_options", ())}]
    with pytest.raises(AssertionError):
        check(ignoring(option), **call)


def test_a_layer_that_ignores_its_dtype_fails():
    with pytest.raises(AssertionError, match="has dtype float32, expected float16"):
        check(ignoring("dtype"), dtype="float16")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("call", CALLS[:2], ids=["gpt-oss", "deepseek"])
def test_16_bit_experts_pass(call, dtype):
    def gemm(rows, weight, counts):  # Paddle's CPU has no 16-bit matmul
        return _paddle_gemm(rows.astype("float32"), weight.astype("float32"), counts).astype(dtype)

    check(**without(call, "num_shared_experts"), dtype=dtype, gemm=gemm)


@pytest.mark.parametrize(
    "name", ["x", "router.weight", "up_gate_weight", "down_weight", "shared_down_weight"]
)
def test_a_gradient_that_is_off_by_a_thousandth_fails(name):
    class Faulty(MoELayer):
        def forward(self, x):
            if not x.stop_gradient:
                {"x": x, **dict(self.named_parameters())}[name].register_hook(lambda g: 1.001 * g)
            return super().forward(x)

    with pytest.raises(AssertionError, match=f"the gradient of MoELayer for {name}:"):
        check(Faulty, num_shared_experts=1)


def on_a_rank(group):
    check(group=group, **CALLS[0])
    with pytest.raises(AssertionError) as failure:
        check(ignoring("group"), group=group)
    return str(failure.value)


def ranks(name):
    return runpy.run_path(str(ROOT / "tests/moe/test_sharded_layer.py"))[name]


def test_a_sharded_layer_passes_and_one_that_ignores_its_group_fails(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", python_path())
    for message in ranks("run_ranks")(__file__, 2, tmp_path):
        assert "the up_gate_weight of MoELayer has shape (8, 32, 48)" in message


if __name__ == "__main__":
    ranks("be_a_rank")(on_a_rank)
