"""The example model: a small random one against NumPy, and the real one against transformers."""

import importlib
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from inputs import normal
from numpy.testing import assert_allclose

from paddle_fused.testing import to_numpy
from paddle_fused.testing._layer import layer_reference

pytestmark = pytest.mark.paddle_kernels

CONFIG = dict(
    hidden_size=48,
    intermediate_size=8,
    num_attention_heads=6,
    num_key_value_heads=2,
    num_hidden_layers=2,
    num_local_experts=32,
    num_experts_per_tok=8,
    attention_multiplier=0.25,
    embedding_multiplier=3.0,
    residual_multiplier=0.9,
    logits_scaling=0.5,
    rms_norm_eps=0.01,
    rope_theta=100.0,
    eos_token_id=0,
    max_position_embeddings=64,
)
BLOCK_SHAPES = {
    "input_layernorm": (48,),
    "post_attention_layernorm": (48,),
    "self_attn.q_proj": (48, 48),
    "self_attn.k_proj": (16, 48),
    "self_attn.v_proj": (16, 48),
    "self_attn.o_proj": (48, 48),
    "block_sparse_moe.router.layer": (32, 48),
    "block_sparse_moe.input_linear": (32, 16, 48),
    "block_sparse_moe.output_linear": (32, 48, 8),
}
PROMPT = [5, 98, 0, 41, 5]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module


@pytest.fixture(scope="module")
def weights():
    rng, shapes = np.random.default_rng(0), {"embed_tokens": (99, 48), "norm": (48,)}
    for layer in range(CONFIG["num_hidden_layers"]):
        shapes.update({f"layers.{layer}.{name}": shape for name, shape in BLOCK_SHAPES.items()})
    return {
        f"model.{name}.weight": normal(rng, *shape, scale=shape[-1] ** -0.5 if shape[1:] else 1)
        for name, shape in shapes.items()
    }


def build(example, weights, **changes):
    single = {name: values.astype(np.float32) for name, values in weights.items()}
    return example("granite").Granite({**CONFIG, **changes}, single)


def reference_logits(weights, token_ids):
    """The logits after every token, with no cache. A rotation is a complex product."""

    def weight(name):
        values = weights[f"model.{name}.weight"]
        return values.swapaxes(-1, -2) if values.ndim > 1 else values

    def norm(x, name):
        return (
            x / np.sqrt((x**2).mean(axis=1, keepdims=True) + CONFIG["rms_norm_eps"]) * weight(name)
        )

    count, residual = len(token_ids), CONFIG["residual_multiplier"]
    turns = np.exp(
        1j * np.arange(count)[:, None, None] / CONFIG["rope_theta"] ** (np.arange(4) / 4)
    )
    x = weight("embed_tokens").T[token_ids] * CONFIG["embedding_multiplier"]
    for layer in (f"layers.{index}" for index in range(CONFIG["num_hidden_layers"])):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = ((h @ weight(f"{layer}.self_attn.{n}_proj")).reshape(count, -1, 8) for n in "qkv")
        q, k = ((part[..., :4] + 1j * part[..., 4:]) * turns for part in (q, k))
        scores = np.einsum("thd,shd->hts", q, k.repeat(3, axis=1).conj()).real
        odds = np.tril(np.exp(scores * CONFIG["attention_multiplier"]))
        mixed = np.einsum(
            "hts,shd->thd", odds / odds.sum(axis=2, keepdims=True), v.repeat(3, axis=1)
        )
        x = x + residual * mixed.reshape(count, -1) @ weight(f"{layer}.self_attn.o_proj")

        state = {
            "router.weight": weight(f"{layer}.block_sparse_moe.router.layer"),
            "up_gate_weight": weight(f"{layer}.block_sparse_moe.input_linear"),
            "down_weight": weight(f"{layer}.block_sparse_moe.output_linear"),
        }
        h = norm(x, f"{layer}.post_attention_layernorm")
        x = x + residual * layer_reference(state, h, CONFIG["num_experts_per_tok"])
    return norm(x, "norm") @ weight("embed_tokens") / CONFIG["logits_scaling"]


def generate(example, model, max_tokens, prompt=PROMPT, **options):
    batching = example("batching")
    request = batching.Request(prompt, {"max_tokens": max_tokens, "stop_token_ids": [], **options})
    return [token for _, token in batching.Batcher(model).serve([request])]


def test_cached_logits_of_two_sequences_match_the_reference(example, weights):
    model, tokens = build(example, weights), [*PROMPT, 7, 7, 63, 12, 30]
    texts, piece = [tokens, tokens[::-1]], example("granite").Piece
    caches = [model.new_cache() for _ in texts]
    expected = [reference_logits(weights, text) for text in texts]
    for spans in [(0, 5), (0, 2)], [(5, 6), (2, 7)], [(6, 10), (7, 10)]:
        pieces = [
            piece(text[start:end], cache, min(end - start, 2))
            for text, cache, (start, end) in zip(texts, caches, spans)
        ]
        wanted = np.vstack([rows[start:end][-2:] for rows, (start, end) in zip(expected, spans)])
        # Fifteen float32 sums of up to 48 terms follow one another: a few hundred roundings.
        error = 2e-5 * abs(wanted).max()
        assert_allclose(to_numpy(model.next_logits(pieces)), wanted, rtol=0, atol=error)


def test_greedy_decoding_follows_the_reference_until_the_end_token(example, weights):
    tokens = generate(example, build(example, weights), 8, temperature=0)
    best = reference_logits(weights, PROMPT + tokens[:-1])[len(PROMPT) - 1 :].argmax(axis=1)
    assert tokens == best.tolist() and len(tokens) == 8 and len(set(tokens)) > 2

    batching = example("batching")
    request = batching.Request(PROMPT, {"temperature": 0})
    list(batching.Batcher(build(example, weights, eos_token_id=tokens[4])).serve([request]))
    assert (request.output, request.finished) == (tokens[: tokens.index(tokens[4]) + 1], 1)


def test_a_seed_repeats_a_text_and_each_step_draws_afresh(example, weights):
    model = build(example, weights)
    first, again, other = (generate(example, model, 6, temperature=1e6, seed=s) for s in (1, 1, 2))
    assert first == again != other and len(set(first)) > 3


class EvenTokens:
    def __init__(self):
        self.accepted = []
        self.accept = self.accepted.append

    def bitmask(self):
        return np.full(4, 0x55555555, np.int32)


def test_requests_that_share_steps_get_what_each_gets_alone(example, weights):
    model, batching = build(example, weights), example("batching")
    options = [dict(seed=n, temperature=n / 2, presence_penalty=n % 2) for n in range(5)]
    requests = [
        batching.Request(PROMPT[n:], {"max_tokens": 12 - 2 * n, "stop_token_ids": [], **own})
        for n, own in enumerate(options)
    ]
    requests[3].grammar = EvenTokens()
    order = [id(request) for request, _ in batching.Batcher(model, 3, 2).serve(requests)]

    options[3]["allowed_token_ids"] = range(0, 99, 2)
    for n, (request, own) in enumerate(zip(requests, options)):
        assert request.output == generate(example, model, 12 - 2 * n, PROMPT[n:], **own)
    assert order[:3] == [id(request) for request in requests[:3]]
    assert requests[3].grammar.accepted == requests[3].output[:-1]


@pytest.mark.parametrize(
    "tokens, drafts",
    [([1, 2, 3], []), ([1, 2, 3, 1], []), ([1, 2, 3, 4, 5, 1, 2], [3, 4]), ([7, 7, 7], [7]),
     ([1, 2, 3, 1, 2, 4, 1, 2], [4, 1]), ([0, 1, 2, 3, 1, 2, 4, 0, 1, 2], [3, 1])],
)  # fmt: skip
def test_drafts_follow_the_latest_of_the_longest_matches(example, tokens, drafts):
    assert example("prompt_lookup").look_up(tokens, 2) == drafts


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_drafts_do_not_change_a_seeded_text(example, weights, temperature, monkeypatch):
    model, batching = build(example, weights), example("batching")
    options = dict(temperature=temperature, top_p=0.9, seed=3)
    expected = generate(example, model, 20, **options)

    def two_right_then_wrong(tokens, count):
        return [*expected[len(tokens) - len(PROMPT) :][:2], 1, 1][:count]

    def with_drafts(*stop_ids):
        request = batching.Request(PROMPT, dict(options, max_tokens=20, stop_token_ids=stop_ids))
        return [token for _, token in batcher.serve([request])]

    monkeypatch.setattr(batching, "look_up", two_right_then_wrong)
    batcher = batching.Batcher(model, max_drafts=4)
    assert with_drafts() == expected
    assert 12 <= batcher.accepted < batcher.drafted
    for stop in expected[1:5]:
        assert with_drafts(stop) == expected[: expected.index(stop) + 1]


def test_weights_of_another_architecture_are_refused(example, weights):
    with pytest.raises(ValueError, match="no place for lm_head.weight"):
        build(example, {**weights, "lm_head.weight": np.zeros(1)})


@pytest.mark.slow
@pytest.mark.host
def test_the_real_model_answers_as_transformers_does(example, monkeypatch, capsys):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    script, prompt = example("generate"), "Why is the sky blue? Reply in Chinese."
    folder = script.find_model(script.MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}],
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
    )
    prompt_ids = chat["input_ids"][0].tolist()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = theirs.generate(**chat, max_new_tokens=40, do_sample=False)[0, len(prompt_ids) :]
    del theirs

    ours = script.Granite.load(folder)
    assert generate(example, ours, 40, prompt_ids, temperature=0) == expected.tolist()

    monkeypatch.setattr(script.Granite, "load", lambda folder: ours)
    arguments = ["--prompt", prompt, "--temperature", "0", "--max-tokens", "40"]
    monkeypatch.setattr(sys, "argv", ["generate.py", *arguments])
    capsys.readouterr()
    script.main()
    text, summary = capsys.readouterr().out.rsplit("\n\n", 1)
    assert text == tokenizer.decode(expected).rstrip("\ufffd")
    assert re.fullmatch(
        f"40 tokens after a prompt of {len(prompt_ids)}: .* tokens/s\n.*", summary, re.S
    )

    printed = []
    for drafts in ("0", "7"):
        monkeypatch.setattr(sys, "argv", ["generate.py", "--seed", "1", "--drafts", drafts])
        script.main()
        printed.append(capsys.readouterr().out.rsplit("\n\n", 1))
    assert printed[0][0] == printed[1][0]
    assert int(re.search(r"drafts accepted: (\d+)%", printed[1][1])[1]) > 30


@pytest.mark.slow
@pytest.mark.host
def test_the_real_model_serves_several_prompts_by_their_own_options(example, monkeypatch, capsys):
    pytest.importorskip("xgrammar")
    monkeypatch.setattr(sys, "argv", ["serve.py"])
    example("serve").main()
    city, numbers, sky, poem = re.findall(r"(?ms)^> .*?\n(.*?)\n\(\d+ tok", capsys.readouterr().out)
    assert list(map(type, json.loads(city).values())) == [str, int, bool]
    assert numbers.endswith("6, 7,") and "sky" in sky and " blue" not in sky.lower() and poem
