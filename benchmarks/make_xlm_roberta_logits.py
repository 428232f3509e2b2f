"""Writes real_logits_xlm_roberta.npz: logit rows over 250,002 tokens, as bfloat16 bits.

Needs PyTorch and transformers. The model is Meta's, under the MIT licence. It predicts a masked
token rather than the next one, so the texts range from one obvious answer to thousands.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

MODEL = "FacebookAI/xlm-roberta-base"
TEXTS = [
    "Tonight I would like to cook some <mask> with rice.",
    "The sky is blue because the air scatters the light <mask> the sun.",
    "The old lighthouse keeper opened the door and saw a <mask> on the rocks.",
    "This Python function takes a list and <mask> it in reverse order.",
    "今天天气很好，我们一起去<mask>吧。",
    "Am Wochenende fahren wir mit dem <mask> nach Berlin.",
    "Her name was <mask> and nobody knew where she came from.",
]


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForMaskedLM.from_pretrained(MODEL, dtype=torch.float32)
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        rows = model(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id]
    bits = rows.bfloat16().view(torch.uint16).numpy()
    np.savez_compressed(Path(__file__).with_name("real_logits_xlm_roberta.npz"), bfloat16_bits=bits)


if __name__ == "__main__":
    main()
