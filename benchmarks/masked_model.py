"""How often a real masked model fills a schema rightly, with the format and without it.

`python -m benchmarks.masked_model [--cases 102] [--windows 2 4 8]` downloads ModernBERT-base, which
was never trained to answer. After one example, it must turn "Maria is 41 and lives in Rome." into
JSON, two tokens a step. A line break or the separator ends the answer.
"""

import argparse
import functools
import json
import random
from collections.abc import Callable
from unittest import mock

import jsonschema
import torch
from torch import Tensor
from transformers import AutoModelForMaskedLM, AutoTokenizer

import lown
from benchmarks.compiling import record
from benchmarks.measuring import report_figure
from lown.decoding import window

MODEL = "answerdotai/ModernBERT-base"
NAMES = ["Maria", "John", "Anna", "David", "Sofia", "Peter", "Laura", "Omar", "Helen", "Kenji"]
CITIES = ["Rome", "Paris", "London", "Berlin", "Madrid"]
SCHEMA = record(name={"type": "string"}, age={"type": "integer"}, city={"enum": CITIES})
EXAMPLE = {"name": "Tom", "age": 30, "city": "Paris"}
LENGTHS = (24, 32, 40)


def sentence(person: dict) -> str:
    return "{name} is {age} and lives in {city}.\n".format(**person)


def parsed(text: str) -> dict | None:
    """Return the answer's record, or `None` if it does not fit the schema."""
    try:
        answer = json.loads(text)
        jsonschema.validate(answer, SCHEMA)
    except (ValueError, jsonschema.ValidationError):
        return None
    return answer


def answerer() -> Callable[..., str]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForMaskedLM.from_pretrained(MODEL).eval()
    ends = [tokenizer.sep_token_id, *tokenizer.encode("\n", add_special_tokens=False)]

    @functools.lru_cache(maxsize=64)  # the windows share a case's first steps
    def logits_of(prompt: tuple[int, ...], response: tuple[int, ...]) -> Tensor:
        ids = torch.tensor([[*prompt, *response, tokenizer.sep_token_id]])
        hidden = model.model(ids).last_hidden_state[0, len(prompt) : -1]
        return model.decoder(model.head(hidden))

    def answer(person: dict, length: int, has_format: bool, may_grow: bool) -> str:
        text = f"{sentence(EXAMPLE)}{json.dumps(EXAMPLE)}\n{sentence(person)}"
        prompt = tuple(tokenizer.encode(text)[:-1])
        result = lown.decode(
            lambda response, _: logits_of(prompt, tuple(response.tolist())),
            mask_id=tokenizer.mask_token_id,
            gen_length=length,
            max_tokens=4 * length if may_grow else None,
            steps=length // 2,
            stop=[[end] for end in ends],
            policy="baseline",
            device="cpu",
            **({"json_schema": SCHEMA, "tokenizer": tokenizer} if has_format else {}),
        )
        return tokenizer.decode(result.tokens)

    return answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=102)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--windows", type=int, nargs="+", default=[0, window.WINDOW], metavar="N",
                        help="the windows to compare, in which 0 is no format")  # fmt: skip
    parser.add_argument("--grow", action="store_true", help="let a response grow fourfold")
    args = parser.parse_args()

    answer = answerer()
    rng = random.Random(args.seed)
    fitting = dict.fromkeys(args.windows, 0)
    right = dict.fromkeys(args.windows, 0)
    for case in range(args.cases):
        person = {"name": rng.choice(NAMES), "age": rng.randint(18, 90), "city": rng.choice(CITIES)}
        for size in args.windows:
            with mock.patch.object(window, "WINDOW", size):
                text = answer(person, LENGTHS[case % len(LENGTHS)], size > 0, args.grow)
            fitting[size] += parsed(text) is not None
            right[size] += parsed(text) == person
            print(case, size, parsed(text) == person, repr(text), flush=True)
    for size in args.windows:
        name = f"a window of {size}" if size else "no format"
        report_figure(f"{name}, fit the schema", fitting[size], f"of {args.cases}")
        report_figure(f"{name}, all fields right", right[size], f"of {args.cases}")


if __name__ == "__main__":
    main()
