"""The part of `lown info` that says what the loader took a checkpoint to be."""

import json
from typing import Any

from lown.errors import one_line
from lown.models.blank import BlankModel
from lown.text.chat import make_turns

QUESTION = "What is this?"


def checkpoint_report(name: str, blank: BlankModel) -> dict[str, Any]:
    """Return the family, the tiling, the stops and a prompt of a checkpoint that would load."""
    family = blank.family
    prompt = None
    prompt_problem = "it has no tokenizer, so it takes only token ids; --tokenizer gives it one"
    if blank.tokenizer:
        try:
            ids = blank.tokenizer.encode_chat(make_turns(QUESTION, 1, family.chat))
            prompt = blank.tokenizer.spell(ids)
        except ValueError as error:
            prompt_problem = one_line(error, None)
    return {
        "name": name,
        "family": family.name,
        "commit": blank.sources["model"].commit,
        "tiling": blank.vision.describe(),
        "mask_id": blank.token_ids[family.mask_token],
        "stops": {token: blank.token_ids[token] for token in family.stops},
        "text_ends_at": {token: blank.token_ids[token] for token in family.text_ends_at},
        "prompt": prompt,
        "prompt_problem": None if prompt else prompt_problem,
    }


def checkpoint_as_text(report: dict[str, Any]) -> str:
    def listed(tokens: dict[str, int]) -> str:
        return " or ".join(f"{token} ({index})" for token, index in tokens.items())

    stops = f"decoding stops at {listed(report['stops'])}"
    if not report["stops"]:
        stops = "none, so every position is filled"
    if report["text_ends_at"]:
        stops += f"; the text ends at {listed(report['text_ends_at'])}"
    prompt = report["prompt_problem"] or json.dumps(report["prompt"], ensure_ascii=False)
    commit = f" at commit {report['commit']}" if report["commit"] else ""
    lines = [
        f"{report['name']}{commit} passes the checks, and is of the family {report['family']}.",
        f"  tiling: {report['tiling']}",
        f"  mask id: {report['mask_id']}",
        f"  stops: {stops}",
        f"  prompt: {prompt}",
    ]
    return "\n".join(lines)
