"""The part of `lown info` that says what a model will take at each precision."""

from dataclasses import replace
from typing import Any

import torch
from PIL import Image

from lown.devices import choose_dtype, dtype_name, free_bytes
from lown.engine.picture_cache import DEFAULT_CAPACITY_BYTES
from lown.evaluation.table import markdown_table
from lown.layers.precisions import QUANTIZED_LAYERS, device_problem
from lown.models.blank import BlankModel
from lown.models.loading import gpu_dtype
from lown.models.memory import forward_bytes, gigabytes, weight_bytes
from lown.vision.encoder import ImageOptions
from lown.vision.sources import hold_image

PICTURE_SIZE = (640, 480)
PROMPT_TOKENS = 64  # a short question, in its chat template
RESPONSE_TOKENS = 128


def memory_report(
    blank: BlankModel, device: torch.device, dtype: str | None = None
) -> dict[str, Any]:
    """Return the sizes in bytes at each precision. `dtype` is for the quantised rows."""
    picture = hold_image(Image.new("RGB", PICTURE_SIZE))
    (visual,) = blank.vision.size_images([picture], ImageOptions())
    visual_tokens = visual.layout.tokens

    precisions: list[tuple[torch.dtype, str | None]] = [
        (torch.float32, None),
        (torch.bfloat16, None),
        (torch.float16, None),
    ]
    for quantize in QUANTIZED_LAYERS:
        precisions.append(
            (choose_dtype(dtype, device, gpu_dtype(blank.family, quantize)), quantize)
        )
    free = free_bytes(device)
    rows = []
    for its_dtype, its_quantize in precisions:
        row = _sizes(blank, device, its_dtype, its_quantize, visual_tokens)
        row["fits"] = None if free is None or row["problem"] else row["total"] <= free
        rows.append(row)
    return {
        "visual_tokens": visual_tokens,
        "free_bytes": free,
        "precisions": rows,
    }


def _sizes(
    blank: BlankModel,
    device: torch.device,
    dtype: torch.dtype,
    quantize: str | None,
    visual_tokens: int,
) -> dict[str, Any]:
    config = replace(blank.config, quantize=quantize)
    row = {"dtype": dtype_name(dtype), "quantize": quantize}
    try:
        weights = weight_bytes(config, blank.vision, dtype)
    except ValueError as error:  # this precision does not take the model's sizes
        sizes = dict.fromkeys(("weights", "request", "total", "cache"))
        return {**row, **sizes, "problem": str(error)}
    text_tokens = PROMPT_TOKENS + RESPONSE_TOKENS
    request = forward_bytes(config, dtype, visual_tokens + text_tokens, RESPONSE_TOKENS)
    cached_tokens = visual_tokens + 2 * text_tokens  # the view with the image, and the one without
    return {
        **row,
        "weights": weights,
        "request": request,
        "total": weights + request,
        "cache": cached_tokens * config.cached_values_per_token * dtype.itemsize,
        "problem": device_problem(quantize, device),
    }


def memory_as_text(report: dict[str, Any], device: str) -> str:
    cells = [["dtype", "quantize", "weights", "one request", "total", "its KV cache", "fits"]]
    problems = []
    for row in report["precisions"]:
        sizes = [row[name] for name in ("weights", "request", "total", "cache")]
        shown = ["-" if size is None else gigabytes(size) for size in sizes]
        fits = {True: "yes", False: "no", None: "-"}[row["fits"]]
        cells.append([row["dtype"], row["quantize"] or "-", *shown, fits])
        if row["problem"]:
            problems.append(f"{row['quantize']}: {row['problem']}.")
    width, height = PICTURE_SIZE
    free = report["free_bytes"]
    lines = [] if free is None else [f"{device} has {gigabytes(free)} free.", ""]
    lines += [
        markdown_table(cells),
        "",
        f"One request is a {width}x{height} picture ({report['visual_tokens']} visual tokens) and "
        f"{RESPONSE_TOKENS} tokens of response; its size is an estimate.",
        "The total leaves out its KV cache, which only `cache` and `prefix_lm` use, and up to "
        f"{gigabytes(DEFAULT_CAPACITY_BYTES)} of recent pictures.",
        *problems,
    ]
    return "\n".join(lines)
