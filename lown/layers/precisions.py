"""The values of the option `quantize`, and whether each can run on a device."""

import importlib
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from lown.errors import check_choice, install_advice, is_out_of_memory, one_line
from lown.layers.eight_bit import Float8Linear, RotatedInt8Linear
from lown.layers.quantized import Int4Linear, Int8Linear, QuantizedLinear

QUANTIZED_LAYERS: dict[str, type[QuantizedLinear]] = {
    "int8": Int8Linear,
    "int4": Int4Linear,
    "fp8": Float8Linear,
    "w8a8": RotatedInt8Linear,
}
# The AMD cards that have matrix instructions, by the start of their architecture's name.
_AMD_WITH_MATRIX_CORES = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")
# NF4, the coarsest, moves a matmul of normal values by about 0.1 of its norm.
_LARGEST_TRIAL_ERROR = 0.25
_TORCHAO_NOTICES = ("Failed to load", "Skipping import of cpp extensions", "is an Enum subclass")


def device_problem(quantize: str | None, device: torch.device) -> str | None:
    """Return why the device cannot run this precision, or `None` if it can."""
    if quantize == "fp8":
        is_sm_89 = device.type == "cuda" and torch.cuda.get_device_capability(device) == (8, 9)
        if is_sm_89 and torch.__version__ < "2.7":
            return f"needs torch 2.7 or later on sm_89, and this is torch {torch.__version__}"
        return _card_problem("a GPU of compute capability 8.9 (sm_89) or later", (8, 9), device)
    if quantize != "w8a8" or device.type == "cpu":
        return None
    if device.type == "cuda" and torch.version.hip:
        card = torch.cuda.get_device_properties(device).gcnArchName
        if card.startswith(_AMD_WITH_MATRIX_CORES):
            return None
        return f"needs integer matrix cores, and {card} has none"
    # sm_75 has integer tensor cores too, but Triton does not use them.
    return _card_problem("a CPU, or the integer tensor cores of sm_80 or later", (8, 0), device)


def _card_problem(needed: str, capability: tuple[int, int], device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"needs {needed}, and the device is {device.type}"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < capability:
        return f"needs {needed}, and {torch.cuda.get_device_name(device)} is sm_{major}{minor}"
    return None


def check_quantize(quantize: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Refuse a precision that cannot run here, by trying a small layer on the device."""
    layer_class = QUANTIZED_LAYERS[check_choice("quantize", quantize, QUANTIZED_LAYERS)]
    if problem := device_problem(quantize, device):
        others = [repr(name) for name in QUANTIZED_LAYERS if not device_problem(name, device)]
        raise ValueError(f"quantize {quantize!r} {problem}; use {' or '.join(others)}")
    library = layer_class.library or "torch"
    try:
        with _without_hub_kernels() if quantize == "int4" else quiet_torchao():
            importlib.import_module(library)
        error = _trial_error(layer_class, device, dtype)
    except Exception as failure:  # the libraries' and the driver's errors have no common base
        if is_out_of_memory(failure):
            raise
        cause = one_line(failure)
        if library == "torch":
            raise ValueError(
                f"quantize {quantize!r} cannot run on {device} with torch {torch.__version__} "
                f"({cause})"
            ) from failure
        # torchao declares no torch, so pip will pair its newest with a torch that it cannot use.
        pin = ", with torchao==0.16.0" if torch.__version__ < "2.7" else ""
        raise ValueError(
            f"quantize {quantize!r} needs a {library} that runs on {device} with torch "
            f"{torch.__version__} ({cause}): {install_advice('quantize')}{pin}"
        ) from failure
    if not error <= _LARGEST_TRIAL_ERROR:  # NaN included
        raise ValueError(f"quantize {quantize!r}: {library} gave a wrong matmul on {device}")


@contextmanager
def quiet_torchao() -> Iterator[None]:
    """Hide the notices that torchao logs on import, about features that lown never uses."""

    def is_of_use(record: logging.LogRecord) -> bool:
        return not any(words in str(record.msg) for words in _TORCHAO_NOTICES)

    loggers = [logging.getLogger("torchao"), logging.getLogger("torch.utils._pytree")]
    for logger in loggers:
        logger.addFilter(is_of_use)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_of_use)


@contextmanager
def _without_hub_kernels() -> Iterator[None]:
    """Hide the package `kernels`, through which bitsandbytes asks the hub for code on some CPUs."""

    def is_of_use(record: logging.LogRecord) -> bool:
        return "kernels-community" not in str(record.msg)

    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    logger.addFilter(is_of_use)
    imported = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]  # which makes its import fail
    try:
        yield
    finally:
        del sys.modules["kernels"]
        if imported:
            sys.modules["kernels"] = imported
        logger.removeFilter(is_of_use)


class _TrialWeights:
    """A source that holds one matrix."""

    def __init__(self, matrix: Tensor) -> None:
        self._matrix = matrix

    def copy_into(self, name: str, target: Tensor, first_row: int = 0) -> None:
        target.copy_(self._matrix[first_row:][: len(target)])


def _trial_error(
    layer_class: type[QuantizedLinear], device: torch.device, dtype: torch.dtype
) -> float:
    """Return how far a small layer's matmul is from the dense one, as a share of its norm."""
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(64, 128, generator=generator, dtype=torch.float32, device="cpu")
    states = torch.randn(16, 128, generator=generator, dtype=torch.float32, device="cpu")
    with torch.device("meta"):
        layer = layer_class(128, [64])
    layer.load(_TrialWeights(matrix), ["trial"], device, dtype)
    expected = linear(states, matrix)
    actual = layer(states.to(device, dtype)).cpu().float()
    return float((actual - expected).norm() / expected.norm())
