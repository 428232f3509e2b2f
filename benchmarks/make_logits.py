"""Writes one model's logit rows to its real_logits*.npz, as bfloat16 bits.

Needs PyTorch and transformers. SmolLM2 is Hugging Face's, under Apache-2.0. XLM-RoBERTa is Meta's
and GPT-2 OpenAI's, both under the MIT licence.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

REQUESTS = [
    "Explain why the sky is blue.",
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that reverses a list.",
    "What should I cook tonight?",
]
STEPS = [0, 3, 7, 12, 18, 25]
GAPS = [
    "Tonight I would like to cook some <mask> with rice.",
    "The sky is blue because the air scatters the light <mask> the sun.",
    "The old lighthouse keeper opened the door and saw a <mask> on the rocks.",
    "This Python function takes a list and <mask> it in reverse order.",
    "今天天气很好，我们一起去<mask>吧。",
    "Am Wochenende fahren wir mit dem <mask> nach Berlin.",
    "Her name was <mask> and nobody knew where she came from.",
]
PROSE = [
    "The city council voted on Tuesday to repair the old bridge, which has been closed to traffic "
    "since a storm damaged it last winter.",
    "When she got home that evening, the kitchen light was on and someone had left a letter on the "
    "table next to her keys.",
    "Plants turn sunlight into sugar, and in doing so they release the oxygen that nearly all "
    "animals need in order to live.",
    "I bought this laptop two months ago for work, and so far the battery has lasted much longer "
    "than I had expected it to.",
]
POSITIONS = [4, 9, 14, 19]


def smollm2() -> torch.Tensor:
    """A chat model, along its own replies."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    torch.manual_seed(0)
    rows = []
    for request in REQUESTS:
        chat = [{"role": "user", "content": request}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        length = STEPS[-1] + 1
        reply = model.generate(
            **inputs,
            do_sample=True,
            min_new_tokens=length,
            max_new_tokens=length,
            output_logits=True,
            return_dict_in_generate=True,
        )
        rows += [reply.logits[step][0] for step in STEPS]
    return torch.stack(rows)


def xlm_roberta() -> torch.Tensor:
    """It predicts a masked token, so the texts range from one obvious answer to thousands."""
    name = "FacebookAI/xlm-roberta-base"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForMaskedLM.from_pretrained(name, dtype=torch.float32)
    inputs = tokenizer(GAPS, padding=True, return_tensors="pt")
    return model(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id]


def gpt2() -> torch.Tensor:
    """A base model, which is far less sure of the next token than a chat model."""
    name = "openai-community/gpt2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    rows = torch.cat(
        [model(**tokenizer(text, return_tensors="pt")).logits[0, POSITIONS] for text in PROSE]
    )
    # Its logits lie near -100, where bfloat16's steps of 0.5 would leave only a few dozen values.
    return rows - rows.mean(1, keepdim=True)


SOURCES = {
    "smollm2": (smollm2, "real_logits.npz"),
    "xlm-roberta": (xlm_roberta, "real_logits_xlm_roberta.npz"),
    "gpt2": (gpt2, "real_logits_gpt2.npz"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SOURCES)
    make, file = SOURCES[parser.parse_args().model]
    with torch.no_grad():
        bits = make().bfloat16().view(torch.uint16).numpy()
    np.savez_compressed(Path(__file__).with_name(file), bfloat16_bits=bits)


if __name__ == "__main__":
    main()
