"""Small generated checkpoints of four MoE families, whose tokens are single characters.

Random weights would never repeat themselves, end, or agree with a draft. So each head favours the
next character in a cycle of five. Attention and the experts are strong enough to overrule it often.
"""

import json
import string
import zlib

import numpy as np

SPECIAL = ["<unk>", "<s>", "</s>"]
LETTERS = string.ascii_letters + string.digits[:8]
ENDING = "{|}"  # each of these surely leads to the next, and the last to the end of the text
TOKENS = [*SPECIAL, *LETTERS, *ENDING]
END, CYCLE = 2, 5

VOCABULARY = 128  # with padding, as in real models
HIDDEN, HEADS, KV_HEADS, HEAD, INNER, EXPERTS, LAYERS = 128, 2, 1, 64, 64, 16, 2
RANK, ROTATED = 32, 16  # of DeepSeek's latent attention

COMMON = {
    "hidden_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD,
    "intermediate_size": INNER,
    "moe_intermediate_size": INNER,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "torch_dtype": "float32",
    "bos_token_id": 1,
    "eos_token_id": END,
    "pad_token_id": 0,
}
GROUPED = {
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": 4,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
    "topk_method": "noaux_tc",
}
CONFIGS = {
    "ernie": {
        "architectures": ["Ernie4_5_MoeForCausalLM"],
        "model_type": "ernie4_5_moe",
        "moe_num_experts": EXPERTS,
        "moe_k": 4,
        "moe_num_shared_experts": 1,
        "moe_layer_start_index": 1,
        "moe_use_aux_free": True,
    },
    "qwen3": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_experts": EXPERTS,
        "num_experts_per_tok": 4,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [0],
    },
    "glm": {
        **GROUPED,
        "architectures": ["Glm4MoeForCausalLM"],
        "model_type": "glm4_moe",
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.5,
        "attention_bias": False,
        "use_qk_norm": False,
        "partial_rotary_factor": 1.0,
        "num_nextn_predict_layers": 1,
    },
    "deepseek": {
        **GROUPED,
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "num_key_value_heads": HEADS,
        "q_lora_rank": RANK,
        "kv_lora_rank": RANK,
        "qk_nope_head_dim": HEAD - ROTATED,
        "qk_rope_head_dim": ROTATED,
        "v_head_dim": HEAD - ROTATED,
        "rope_scaling": {"type": "yarn", "factor": 1, "original_max_position_embeddings": 256},
    },
}


class Weights(dict):
    """Tensors by name, in Hugging Face's layout. Each depends on its name alone."""

    def normal(self, name, *shape):
        return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)

    def linear(self, name, outputs, inputs, gain=1):
        self[f"{name}.weight"] = self.normal(name, outputs, inputs) * gain / inputs**0.5

    def norm(self, name, width=HIDDEN):
        self[f"{name}.weight"] = 1 + 0.1 * self.normal(name, width)

    def mlp(self, name, gain):
        self.linear(f"{name}.gate_proj", INNER, HIDDEN)
        self.linear(f"{name}.up_proj", INNER, HIDDEN)
        self.linear(f"{name}.down_proj", HIDDEN, INNER, gain)

    def moe(self, name, family):
        self.linear(f"{name}.gate", EXPERTS, HIDDEN)
        for expert in range(EXPERTS):
            self.mlp(f"{name}.experts.{expert}", gain=1)
        if family != "qwen3":
            self.mlp(f"{name}.shared_experts", gain=0.3)
            bias = 0.05 * self.normal(name, EXPERTS)
            if family == "ernie":
                self[f"{name}.moe_statics.e_score_correction_bias"] = bias[None]
            else:
                self[f"{name}.gate.e_score_correction_bias"] = bias

    def attention(self, name, family):
        if family == "deepseek":
            plain = HEAD - ROTATED
            self.linear(f"{name}.q_a_proj", RANK, HIDDEN)
            self.linear(f"{name}.q_b_proj", HEADS * HEAD, RANK, gain=2)
            self.linear(f"{name}.kv_a_proj_with_mqa", RANK + ROTATED, HIDDEN)
            self.linear(f"{name}.kv_b_proj", HEADS * 2 * plain, RANK)
            self.linear(f"{name}.o_proj", HIDDEN, HEADS * plain, gain=0.8)
            self.norm(f"{name}.q_a_layernorm", RANK)
            self.norm(f"{name}.kv_a_layernorm", RANK)
            return
        self.linear(f"{name}.q_proj", HEADS * HEAD, HIDDEN, gain=2)
        self.linear(f"{name}.k_proj", KV_HEADS * HEAD, HIDDEN)
        self.linear(f"{name}.v_proj", KV_HEADS * HEAD, HIDDEN)
        self.linear(f"{name}.o_proj", HIDDEN, HEADS * HEAD, gain=0.8)
        if family == "qwen3":
            self.norm(f"{name}.q_norm", HEAD)
            self.norm(f"{name}.k_norm", HEAD)

    def layer(self, name, family, sparse):
        self.norm(f"{name}.input_layernorm")
        self.norm(f"{name}.post_attention_layernorm")
        self.attention(f"{name}.self_attn", family)
        if sparse:
            self.moe(f"{name}.mlp", family)
        else:
            self.mlp(f"{name}.mlp", gain=0.5)

    def embeddings_and_head(self, vocabulary):
        embeddings = self.normal("embeddings", VOCABULARY, HIDDEN)
        letters = len(SPECIAL) + np.arange(len(LETTERS))
        ending = [TOKENS.index(character) for character in ENDING]
        head = np.zeros_like(embeddings)
        head[letters] = 1.2 * self.normal("head", len(letters), HIDDEN) / HIDDEN**0.5
        successors = np.roll(letters.reshape(-1, CYCLE), -1, axis=1).ravel()
        head[successors] += 5 * embeddings[letters] / HIDDEN
        head[[*ending[1:], END]] = 6 * embeddings[ending] / HIDDEN
        embeddings[ending] *= 10
        # One feature marks the letters, and keeps all else from being drawn after them.
        embeddings[:, 0], head[:, 0] = 0, -4
        embeddings[letters, 0], head[letters, 0] = 5, 0
        self["model.embed_tokens.weight"] = embeddings[:vocabulary]
        self["lm_head.weight"] = head[:vocabulary]
        self.norm("model.norm")

    def mtp_input(self, token_norm, hidden_norm, projection):
        """It passes the token on, with a little of the target's hidden state."""
        self.norm(token_norm)
        self.norm(hidden_norm)
        self.linear(projection, HIDDEN, 2 * HIDDEN, gain=0.2)
        self[f"{projection}.weight"] += np.eye(HIDDEN, 2 * HIDDEN)


def make_weights(family, vocabulary):
    weights = Weights()
    weights.embeddings_and_head(vocabulary)
    for layer in range(LAYERS):
        weights.layer(f"model.layers.{layer}", family, sparse=layer > 0)
    if family == "ernie":
        weights.layer("model.mtp_block.0", family, sparse=False)
        weights.mtp_input(*(f"model.mtp_{x}.0" for x in ("emb_norm", "hidden_norm", "linear_proj")))
    if family == "glm":
        name = f"model.layers.{LAYERS}"
        weights.layer(name, family, sparse=True)
        weights.mtp_input(f"{name}.enorm", f"{name}.hnorm", f"{name}.eh_proj")
        weights.norm(f"{name}.shared_head.norm")
        weights[f"{name}.shared_head.head.weight"] = weights["lm_head.weight"]
    return {name: np.float32(tensor) for name, tensor in weights.items()}


def write_sentencepiece(folder):
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model = ModelProto()
    model.trainer_spec.model_type = model.trainer_spec.CHAR
    model.normalizer_spec.add_dummy_prefix = False
    piece = ModelProto.SentencePiece
    for token in TOKENS:
        kind = piece.CONTROL if token in SPECIAL else piece.NORMAL
        model.pieces.add(piece=token, type=piece.UNKNOWN if token == "<unk>" else kind)
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    return "Ernie4_5_Tokenizer"


def write_fast_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models

    vocabulary = {token: index for index, token in enumerate(TOKENS)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    return "PreTrainedTokenizerFast"


def write_checkpoint(family, folder, vocabulary=VOCABULARY):
    """ERNIE's and GLM's include an MTP layer."""
    from safetensors.numpy import save_file

    weights = make_weights(family, vocabulary)
    save_file(weights, folder / "model.safetensors")
    write_tokenizer = write_sentencepiece if family == "ernie" else write_fast_tokenizer
    files = {
        "config": {**COMMON, **CONFIGS[family], "vocab_size": vocabulary},
        "generation_config": {"eos_token_id": END, "pad_token_id": 0},
        "model.safetensors.index": {"weight_map": dict.fromkeys(weights, "model.safetensors")},
        "tokenizer_config": {
            "tokenizer_class": write_tokenizer(folder),
            **dict(zip(["unk_token", "bos_token", "eos_token"], SPECIAL)),
            **dict.fromkeys(["pad_token", "cls_token", "sep_token", "mask_token"], "<unk>"),
            "clean_up_tokenization_spaces": False,
            "chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}",
        },
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder
