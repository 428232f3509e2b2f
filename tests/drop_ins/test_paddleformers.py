"""A real client of `paddle.tensor.top_p_sampling`, in its own process as it patches Paddle."""

import importlib.util
import sys

import pytest
from processes import python_path, run

pytestmark = [pytest.mark.slow, pytest.mark.host, pytest.mark.paddle_kernels]

STEPS = 6


def client():
    import numpy as np
    import paddle
    from paddleformers.transformers import LlamaConfig, LlamaForCausalLM

    from paddle_fused import fastdeploy

    paddle.set_device("cpu")
    paddle.seed(0)
    sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=2)
    config = LlamaConfig(**sizes, num_attention_heads=4, initializer_range=0.3, fuse_rms_norm=False)
    model = LlamaForCausalLM(config)
    model.eval()
    prompt = paddle.to_tensor([[5, 9, 2], [7, 1, 30]])

    def sample(top_p):
        mask = paddle.ones_like(prompt)
        options = dict(max_new_tokens=STEPS, pad_token_id=0, eos_token_id=None, temperature=1.0)
        return model.sample_d2s(prompt, mask, mask.cumsum(1) - 1, None, top_p=top_p, **options)[0]

    def mass_before(tokens):
        """The probability of the tokens that the model prefers to each one drawn."""
        logits = model(paddle.concat([prompt, tokens], axis=1))[0][:, 2:-1]
        weights = np.exp(logits.numpy().astype(np.float64))
        drawn = np.take_along_axis(weights, tokens.numpy()[..., None], axis=-1)
        return (weights * (weights > drawn)).sum(-1) / weights.sum(-1)

    with pytest.raises(RuntimeError, match="top_p_sampling"):
        sample(0.6)
    with fastdeploy.install():
        greedy, drawn = sample(1e-6), sample(0.6)
    assert greedy.shape == drawn.shape == [2, STEPS]
    assert mass_before(greedy).max() == 0 < mass_before(drawn).max() < 0.6
    with pytest.raises(RuntimeError, match="top_p_sampling"):
        sample(0.6)
    print("sampled", drawn.tolist())


def test_sample_d2s_runs_on_the_cpu_only_while_installed(tmp_path):
    if not importlib.util.find_spec("paddleformers"):
        pytest.skip("needs paddleformers")
    assert "sampled" in run(sys.executable, __file__, cwd=tmp_path, PYTHONPATH=python_path())


if __name__ == "__main__":
    client()
