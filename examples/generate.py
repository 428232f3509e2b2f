"""Answers a prompt with a real MoE model, built on MoELayer and Sampler.

The first run downloads 2.7 GB. It needs: pip install ".[generate]"
"""

from __future__ import annotations

import argparse
import json
import logging
import time
from pathlib import Path

from batching import Batcher, Request
from granite import Granite
from huggingface_hub import snapshot_download
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

# Most of the answer repeats the question, which is where prompt lookup helps.
PROMPT = '''Rename the variable `total` to `subtotal` in this function. Reply with the code alone.

def invoice_amount(items, tax_rate, discount=0.0):
    """Returns what a customer owes for a list of items."""
    total = 0.0
    for item in items:
        if item.quantity < 0:
            raise ValueError("a quantity cannot be negative")
        total += item.price * item.quantity
    return round(total * (1 - discount) * (1 + tax_rate), 2)'''


def find_model(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))


def as_chat(folder: Path, prompt: str) -> str:
    template = json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template).render(
        messages=[{"role": "user", "content": prompt}],
        add_generation_prompt=True,
        strftime_now=time.strftime,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on Hugging Face")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.7, help="0 is greedy")
    parser.add_argument("--top-k", type=int, default=0)
    parser.add_argument("--top-p", type=float, default=0.9)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--drafts", type=int, default=7, help="the most a step looks up; 0 is none")
    options = vars(parser.parse_args())
    if not 0 <= options["drafts"] <= 255:
        parser.error("--drafts must be in [0, 255]")

    logging.disable(logging.INFO)  # with Paddle imported, every HTTP request would be logged
    folder = find_model(options.pop("model"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = tokenizer.encode(as_chat(folder, options.pop("prompt")), add_special_tokens=False).ids
    model = Granite.load(folder)
    batcher = Batcher(model, max_drafts=options.pop("drafts"))

    text = DecodeStream(skip_special_tokens=True)  # holds back the first bytes of a character
    times = [time.perf_counter()]
    for _, token in batcher.serve([Request(prompt, options)]):
        if token == model.config["eos_token_id"]:
            continue
        times.append(time.perf_counter())
        print(text.step(tokenizer, token) or "", end="", flush=True)

    count = len(times) - 1
    print(f"\n\n{count} tokens after a prompt of {len(prompt)}", end="")
    if count > 1:
        rate = (count - 1) / (times[-1] - times[1])
        print(f": the first in {times[1] - times[0]:.1f} s, then {rate:.1f} tokens/s", end="")
    print()
    if batcher.drafted:
        rate = batcher.accepted / batcher.drafted
        print(f"{batcher.accepted} of {batcher.drafted} drafts accepted: {rate:.0%}")


if __name__ == "__main__":
    main()
