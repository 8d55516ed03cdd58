"""Prints COUNT requests for `vllm bench serve`: random text, with lengths that are drawn from lengths.json.

python make_requests.py CHECKPOINT COUNT
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

_MOST_TRIES = 10


def text_of(tokenizer: Any, plain_ids: list[int], start: list[int], tokens: int) -> str:
    """Return text of so many tokens. Decoding and encoding again changes their number, so it takes a few tries."""
    ids = start
    for _ in range(_MOST_TRIES):
        text: str = tokenizer.decode([*ids, *random.choices(plain_ids, k=max(tokens - len(ids), 0))][:tokens])
        ids = tokenizer.encode(text, add_special_tokens=False)
        if len(ids) == tokens:
            break
    return text


def main(checkpoint: str, count: str) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    load = json.loads(Path(__file__).with_name("lengths.json").read_text(encoding="utf-8"))
    plain_ids = sorted(set(range(tokenizer.vocab_size)) - set(tokenizer.all_special_ids))
    prefix = tokenizer.encode(text_of(tokenizer, plain_ids, [], load["shared_prefix"]), add_special_tokens=False)
    for prompt_tokens, answer_tokens in random.choices(load["lengths"], k=int(count)):
        own_tokens = max(prompt_tokens - tokenizer.num_special_tokens_to_add(), 1)
        prompt = text_of(tokenizer, plain_ids, prefix, own_tokens)
        print(json.dumps({"prompt": prompt, "output_tokens": answer_tokens}))


if __name__ == "__main__":
    main(*sys.argv[1:])
