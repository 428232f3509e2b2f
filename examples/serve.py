"""Serves several prompts at once, each with its own options, and one under a JSON schema.

The first run downloads 2.7 GB. It needs: pip install ".[generate]" xgrammar
"""

from __future__ import annotations

import argparse
import json
import logging
from typing import Any

import numpy as np
import xgrammar
from batching import Batcher, Request
from generate import MODEL, as_chat, find_model
from granite import Granite
from numpy.typing import NDArray
from tokenizers import Tokenizer

CITY = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 20},
        "population": {"type": "integer"},
        "is_capital": {"type": "boolean"},
    },
    "required": ["name", "population", "is_capital"],
}
ENDS = {1: "a stop", 2: "its length", 3: "no token left"}


class JsonGrammar:
    def __init__(self, schema: dict[str, Any], tokenizer: Tokenizer, model: Granite) -> None:
        tokens = [tokenizer.id_to_token(token) for token in range(tokenizer.get_vocab_size())]
        vocabulary = xgrammar.TokenizerInfo(
            tokens,
            xgrammar.VocabType.BYTE_LEVEL,
            vocab_size=len(model.embedding),
            stop_token_ids=[model.config["eos_token_id"]],
        )
        compiler = xgrammar.GrammarCompiler(vocabulary)
        grammar = compiler.compile_json_schema(json.dumps(schema), any_whitespace=False)
        self.matcher = xgrammar.GrammarMatcher(grammar)
        self.mask = xgrammar.allocate_token_bitmask(1, vocabulary.vocab_size)

    def bitmask(self) -> NDArray[np.int32]:
        self.matcher.fill_next_token_bitmask(self.mask)
        return self.mask[0].numpy()

    def accept(self, token: int) -> None:
        self.matcher.accept_token(token)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on Hugging Face")
    parser.add_argument("--max-requests", type=int, default=3, help="the others wait for a slot")
    options = parser.parse_args()

    logging.disable(logging.INFO)  # with Paddle imported, every HTTP request would be logged
    folder = find_model(options.model)
    tokenizer, model = Tokenizer.from_file(str(folder / "tokenizer.json")), Granite.load(folder)

    def ids(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False).ids

    wanted: dict[str, dict[str, Any]] = {
        "Describe Paris in JSON.": {"temperature": 0.7, "seed": 1},
        "Count from 1 to 20, with commas.": {"temperature": 0.0, "stop_sequences": [ids(" 7,")]},
        "What colour is a clear sky? Answer in a sentence.": {
            "temperature": 0.0,
            "bad_words_ids": [ids(" blue"), ids(" Blue")],
        },
        "Write a line of a poem on rain.": {"top_p": 0.9, "repetition_penalty": 1.2, "seed": 2},
    }
    requests = [
        Request(ids(as_chat(folder, prompt)), {"max_tokens": 48, **own})
        for prompt, own in wanted.items()
    ]
    requests[0].grammar = JsonGrammar(CITY, tokenizer, model)

    for _ in Batcher(model, options.max_requests, max_drafts=3).serve(requests):
        print(".", end="", flush=True)
    for prompt, request in zip(wanted, requests):
        text, end = tokenizer.decode(request.output), ENDS[request.finished]
        print(f"\n\n> {prompt}\n{text}\n({len(request.output)} tokens, ended by {end})", end="")
    print()


if __name__ == "__main__":
    main()
