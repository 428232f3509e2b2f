"""examples/generate.py from prompt to printed text, on a tiny model that the test makes."""

import json
import re
import sys

import ml_dtypes
import numpy as np
import pytest
from processes import ROOT, python_path, run

tokenizers = pytest.importorskip("tokenizers", reason="needs the `generate` extra")
safetensors = pytest.importorskip("safetensors.numpy", reason="needs the `generate` extra")

pytestmark = [pytest.mark.host, pytest.mark.paddle_kernels]

# Like Granite's, it needs `strftime_now` and trimmed blocks.
CHAT_TEMPLATE = """\
{% for message in messages %}
  {% if strftime_now("%Y") %}
<|role|>{{ message.role }}:{{ message.content }}<|end|>
  {% endif %}
{% endfor %}
{% if add_generation_prompt %}<|reply|>{% endif %}"""
SPECIAL_TOKENS = ["<|role|>", "<|reply|>", "<|pause|>", "<|end|>"]
WIDTH = 256 + len(SPECIAL_TOKENS)  # of the vocabulary, the model and its expert


def byte_tokenizer():
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(byte_level.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


def weights_that_recite(token_ids):
    """Embeddings are one-hot, and the one expert adds the next token's. No token may repeat."""
    one_hot, successors = np.eye(WIDTH), np.zeros([WIDTH, WIDTH])
    successors[token_ids[1:], token_ids[:-1]] = 1
    block = {
        "input_layernorm": np.ones(WIDTH),
        "post_attention_layernorm": np.ones(WIDTH),
        **{f"self_attn.{name}_proj": np.zeros([WIDTH, WIDTH]) for name in "qkvo"},
        "block_sparse_moe.router.layer": np.zeros([1, WIDTH]),
        "block_sparse_moe.input_linear": np.concatenate([one_hot, one_hot])[None],
        "block_sparse_moe.output_linear": successors[None],
    }
    weights = {f"layers.0.{name}": values for name, values in block.items()}
    weights.update(embed_tokens=one_hot, norm=np.ones(WIDTH))
    return {f"model.{name}.weight": w.astype(ml_dtypes.bfloat16) for name, w in weights.items()}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), byte_tokenizer()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))

    token_ids = tokenizer.encode("<|reply|>Sky<|pause|> 蓝é<|end|>").ids
    safetensors.save_file(weights_that_recite(token_ids), folder / "model.safetensors")
    counts = "attention_heads key_value_heads hidden_layers local_experts experts_per_tok".split()
    config = {
        **{f"num_{name}": 1 for name in counts},
        **{f"{name}_multiplier": 1.0 for name in ("attention", "embedding", "residual")},
        **dict(hidden_size=WIDTH, intermediate_size=WIDTH, eos_token_id=token_ids[-1]),
        **dict(
            logits_scaling=1.0, rms_norm_eps=1e-6, rope_theta=100.0, max_position_embeddings=512
        ),
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    "max_tokens, text, count",
    [(20, "Sky 蓝é", 10), (7, "Sky ", 7)],
    ids=["to_the_end_token", "cut_inside_a_character"],
)
def test_a_prompt_is_answered_in_whole_characters(model, max_tokens, text, count):
    arguments = "--model", model, "--prompt", "Hué?", "--max-tokens", max_tokens
    command = sys.executable, ROOT / "examples/generate.py", *arguments
    output = run(*command, cwd=model, PYTHONPATH=python_path(), PYTHONUTF8=1)
    prompt_length = len("user:Hué?\n".encode()) + 3  # and three special tokens
    summary = rf"{count} tokens after a prompt of {prompt_length}: .* tokens/s"
    assert re.search(rf"(?m)^{text}\n\n{summary}$", output), output


@pytest.mark.parametrize(
    "drafts, last_line", [(0, ".* tokens/s"), (3, "3 of 6 drafts accepted: 50%")]
)
def test_drafts_from_the_prompt_leave_the_text_as_it_is(model, drafts, last_line):
    arguments = "--model", model, "--prompt", "Sky, 蓝!", "--drafts", drafts
    command = sys.executable, ROOT / "examples/generate.py", *arguments
    output = run(*command, cwd=model, PYTHONPATH=python_path(), PYTHONUTF8=1)
    assert "Sky 蓝é\n\n10 tokens" in output and re.search(rf"(?m)^{last_line}$", output), output
