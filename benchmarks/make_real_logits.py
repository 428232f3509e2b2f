"""Writes real_logits.npz: 24 next-token logit rows of SmolLM2-135M-Instruct, as bfloat16 bits.

Needs PyTorch and transformers. The model is Hugging Face's, under Apache-2.0.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Explain why the sky is blue.",
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that reverses a list.",
    "What should I cook tonight?",
]
STEPS = [0, 3, 7, 12, 18, 25]


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    torch.manual_seed(0)
    rows = []
    for prompt in PROMPTS:
        chat = [{"role": "user", "content": prompt}]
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
    bits = torch.stack(rows).bfloat16().view(torch.uint16).numpy()
    np.savez_compressed(Path(__file__).with_name("real_logits.npz"), bfloat16_bits=bits)


if __name__ == "__main__":
    main()
