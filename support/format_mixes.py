"""Seeded mixes of formats and options, and a check that knows nothing of our automata."""

import json
import random
import re
from dataclasses import replace
from types import SimpleNamespace

import jsonschema

import lown
from lown.text.chat import PLACEHOLDER
from support.byte_tokenizer import load_byte_tokenizer
from support.helpers import drain, scene
from support.requests import POLICIES

FAMILIES = ["llada-v", "lavida", "vidlada", "dream-vl", "mmada"]
_PIECES = ['{"', '":', '",', '"}', '":Ġ"', "[1,", "]}", "true", "null", "red", "yes", "12", "Ġa"]
_RECORD = {
    "type": "object",
    "properties": {"a": {"type": "string"}, "b": {"type": ["integer", "null"]}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
_POINT = {"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"]}
FORMATS = [
    {"json_schema": _RECORD},
    {"json_schema": {"type": "array", "items": _POINT, "minItems": 1, "maxItems": 3}},
    {"json_schema": {"type": "string", "minLength": 2, "maxLength": 4}},
    {"json_schema": {"anyOf": [{"enum": ["red", 1.5]}, {"type": "boolean"}]}},
    {"json_schema": {"type": "object"}},
    {"regex": r"(?a)\d{4}-\d\d-\d\d"},
    {"regex": r"(yes|no)(, [a-zé日]+)*\."},
    {"regex": r"(?s).*red"},
    {"regex": r"(ab)*"},
    {"one_of": ["yes", "yes and no", "no", "é日"]},
    {"one_of": ["only this"]},
]


def with_tokenizer(model, folder):
    """Return a conformance model with bytes and a few longer tokens, for an `Engine`."""
    tokenizer = load_byte_tokenizer(folder, _PIECES)
    return SimpleNamespace(parts=replace(model.parts, tokenizer=tokenizer), graphs=model.graphs)


def mixed_request(seed):
    rng = random.Random(seed)
    num_blocks, block_length = rng.choice([(1, 4), (1, 16), (2, 4), (4, 4), (2, 9)])
    gen_length = num_blocks * block_length
    confidence = rng.choice(["probability", "probability", "margin", "entropy"])
    rules = [None, "factor:1", "threshold:0.0001"]
    policy = rng.choice(["lown", *POLICIES])
    temperature = rng.choice([0.0, 0.0, 0.3, 2.0])
    cache = rng.choice([None, "prefix", "dual"])
    return lown.Request(
        [10, PLACEHOLDER, rng.randrange(200)],
        [scene(seed % 4).resize((32, 32))],
        **rng.choice(FORMATS),
        gen_length=gen_length,
        block_length=block_length,
        steps=num_blocks * rng.choice([1, 2, block_length]),
        max_tokens=rng.randint(max(gen_length, 16), 24),
        policy=policy,
        accept=rng.choice(["all", *rules]) if policy == "lown" else None,
        parallel=rng.choice(rules) if confidence == "probability" else None,
        confidence=confidence,
        temperature=temperature,
        top_k=rng.choice([None, 0, 1, 5]),
        top_p=rng.choice([None, None, 0.5]) if temperature else None,
        seed=seed,
        cache=cache,
        refresh_interval=rng.choice([2, 32]) if cache else 32,
        prefix_lm=rng.random() < 0.2,
        prune=rng.choice([None, None, None, "redvtp:0.5"]),
    )


def answers(model, requests, batch_size=8):
    """Return each request's result, or its error."""
    engine = lown.Engine(model, batch_size)
    ids = [engine.add(request) for request in requests]
    outcomes = drain(engine)
    return [outcomes[request_id] for request_id in ids]


def fits(request, outcome):
    if isinstance(outcome, Exception):
        return False
    if request.one_of:
        return outcome.text in request.one_of
    if request.regex:
        return re.fullmatch(request.regex, outcome.text) is not None
    try:
        jsonschema.validate(json.loads(outcome.text), request.json_schema)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True
