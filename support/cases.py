"""Each family's conformance cases, as requests."""

from dataclasses import replace

import pytest

import lown
from support.checkpoints import DATA, read

FAMILIES = ("llada-v", "lavida", "vidlada", "dream-vl", "mmada")


def params(*families, file="cases"):
    return [
        pytest.param(family, case, id=f"{family}-{case['name']}")
        for family in families
        for case in read(family, file)
    ]


def named(family, name):
    return next(case for case in read(family, "cases") if case["name"] == name)


def request(family, case, **changes):
    changes = {"accept": "all"} | changes  # the stored traces follow the paper's rule
    if "options" in case:  # they are already `generate`'s arguments
        files = [DATA / family / name for name in case["options"].get("images", [])]
        return lown.Request(case["input_ids"], **case["options"] | {"images": files} | changes)
    given = case["generation"]
    files = [DATA / family / name for name in case.get("images", case.get("frames"))]
    mode = case.get("visual_mode", "video" if family == "vidlada" else "anyres")
    options = {"video": files} if mode == "video" else {"images": files}
    if mode in ("anyres", "pad"):
        options["image_mode"] = mode
    if family == "lavida":
        block, ratio = given["block_length"], given["step_ratio"]
        steps = int(block * ratio) if ratio else min(given["step_per_block"] or block, block)
        options["steps"] = steps * given["gen_length"] // block
        options["schedule"] = f"shift:{given['shift']}" if given["shift"] else given["schedule"]
        options["prefix_lm"] = given["prefix_lm"]
    else:
        options |= {
            "steps": given["steps"],
            "stop": given["stop_sequences"],
            "suffix": given["suffix_ids"],
        }
    if "prefix_refresh_interval" in given:
        options |= {"cache": "prefix", "refresh_interval": given["prefix_refresh_interval"]}
        options["parallel"] = given["threshold"] and f"factor:{given['threshold']}"
    made = lown.Request(
        case["input_ids"],
        gen_length=given["gen_length"],
        block_length=given["block_length"],
        draft=given.get("draft_tokens"),
        **options,
    )
    return replace(made, **changes)


def check_lown(result, expected):
    keys = ("block", "need", "route", "positions", "tokens")
    assert [[getattr(step, key) for key in keys] for step in result.trace] == [
        [step[key] for key in keys] for step in expected["trace"]
    ]
    assert result.tokens == expected["tokens"]
    assert result.cost.full_forwards == expected["full_forwards"]
    # TEXT-ONLY is skipped where a block's first step, which has no anchor, takes the whole block.
    blocks = [step["block"] for step in expected["trace"]]
    skipped = sum(blocks.count(block) == 1 for block in set(blocks))
    assert result.cost.text_forwards == max(expected["text_forwards"] - skipped, 0)
