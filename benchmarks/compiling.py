"""Time the compiling of formats for a vocabulary of LLaDA's size.

`python -m benchmarks.compiling [--tokenizer tokenizer.json]` reports CPU time, with that of the
child process. A byte-level tokenizer is padded to 126,349 tokens with pairs of its own tokens. With
none, the tokens are the bytes and pairs of pieces of Python's own source.
"""

import argparse
import os
import random
import re
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.measuring import report_figure
from lown.formats.cache import compiled
from lown.formats.compiling import CompiledFormat
from lown.formats.options import format_of
from lown.formats.vocabulary import ModelTokens, read_vocabulary
from lown.request import Request, checked_options

VOCAB_SIZE = 126_349


def record(**properties: dict) -> dict:
    return {"type": "object", "properties": properties, "required": list(properties)}


_BOX = {"type": "array", "items": {"type": "integer"}, "minItems": 4, "maxItems": 4}
_OBJECTS = {"type": "array", "items": record(label={"type": "string"}, box=_BOX)}
BOXES_SCHEMA = record(caption={"type": "string"}, objects=_OBJECTS)
FORMATS = {
    "a string and a list of labelled boxes": {"json_schema": BOXES_SCHEMA},
    "any object": {"json_schema": {"type": "object"}},
    "a string of at most 60 characters": {"json_schema": {"type": "string", "maxLength": 60}},
    "a date, as a regex": {"regex": r"\d{4}-\d{2}-\d{2}"},
    "yes or no": {"one_of": ["yes", "no"]},
}


def large_vocabulary(path: Path | None = None) -> ModelTokens:
    """The last id is the end token."""
    if path:
        vocab = Tokenizer.from_file(str(path)).get_vocab()
        known = sorted(vocab, key=vocab.get)
    else:
        source = Path(argparse.__file__).read_text(encoding="ascii")
        pieces = set(re.findall(r" ?[A-Za-z]{1,4}|[0-9]| ?[^\w\s]{1,2}", source))
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        known = sorted({*alphabet, *(piece.replace(" ", "Ġ") for piece in pieces)})
    rng = random.Random(0)
    names = dict.fromkeys(known)
    while len(names) < VOCAB_SIZE:
        names[rng.choice(known) + rng.choice(known)] = None
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    return ModelTokens(tokenizer, VOCAB_SIZE, end_tokens=(VOCAB_SIZE - 1,), banned=())


def check_and_compile(tokens: ModelTokens, **options: object) -> CompiledFormat:
    return compiled(format_of(checked_options(Request("", **options))), tokens)


def cpu_seconds(function: Callable[[], object]) -> float:
    started = sum(os.times()[:4])
    function()
    return sum(os.times()[:4]) - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", type=Path)
    tokens = large_vocabulary(parser.parse_args().tokenizer)
    report_figure("reading the vocabulary", cpu_seconds(lambda: read_vocabulary(tokens)), "s")
    for name, options in FORMATS.items():
        run = partial(check_and_compile, tokens, **options)
        report_figure(name, cpu_seconds(run), "s")
        report_figure("  again", 1000 * min(timeit.repeat(run, number=1, repeat=50)), "ms")
        print(f"  {run().automaton}")


if __name__ == "__main__":
    main()
