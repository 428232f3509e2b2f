"""`MoELayer` against the expert blocks of transformers, with the manual's map of their weights."""

import importlib
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from processes import ROOT

import paddle_fused as pf
from paddle_fused.testing import to_numpy, to_tensor

pytestmark = [pytest.mark.slow, pytest.mark.host, pytest.mark.paddle_kernels]

SIZES = dict(hidden_size=32, num_experts_per_tok=4, num_attention_heads=4, num_key_value_heads=4)
GROUPED = dict(n_routed_experts=16, moe_intermediate_size=24, routed_scaling_factor=2.5)
BLOCKS = {
    "mixtral": ("MixtralSparseMoeBlock", dict(num_local_experts=8, intermediate_size=24)),
    "qwen3_moe": ("Qwen3MoeSparseMoeBlock", dict(num_experts=16, moe_intermediate_size=24)),
    "glm4_moe": ("Glm4MoeMoE", dict(GROUPED, n_group=1, topk_group=1, n_shared_experts=1)),
    "deepseek_v3": ("DeepseekV3MoE", dict(GROUPED, n_group=4, topk_group=2, n_shared_experts=2)),
}


def manuals_function():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/layer.md").read_text(), re.DOTALL)
    names = {"np": np, "pf": pf}
    exec(next(block for block in blocks if "def from_transformers" in block), names)
    return names["from_transformers"]


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("family", BLOCKS)
def test_outputs_and_gradients_agree(family, renormalize):
    import torch
    from transformers import AutoConfig

    name, options = BLOCKS[family]
    if family != "mixtral":
        options = dict(options, norm_topk_prob=renormalize)
    config = AutoConfig.for_model(family, **SIZES, **options, experts_implementation="eager")
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    block = getattr(module, name)(config).eval()
    torch.manual_seed(0)
    for tensor in block.state_dict().values():
        tensor.normal_(0, 0.2)

    x, d_out = np.random.default_rng(0).standard_normal((2, 3, 11, 32), np.float32)
    theirs, ours = torch.tensor(x, requires_grad=True), to_tensor(x, stop_gradient=False)
    layer = manuals_function()(
        config, {key: value.numpy() for key, value in block.state_dict().items()}
    )
    expected, out = block(theirs), layer(ours)
    expected.backward(torch.tensor(d_out))
    out.backward(to_tensor(d_out))
    for got, wanted in [
        (out, expected.detach()),
        (ours.grad, theirs.grad),
        (layer.router.weight.grad, block.gate.weight.grad.T),
        (layer.up_gate_weight.grad, block.experts.gate_up_proj.grad.mT),
    ]:
        assert_allclose(to_numpy(got), wanted.numpy(), rtol=1e-4, atol=1e-4)
