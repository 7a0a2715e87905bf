"""Fast decoding for diffusion vision-language models: look at the image only when needed."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "Cost",
    "Model",
    "Request",
    "Result",
    "Step",
    "__version__",
    "apply",
    "decode",
    "load",
]

if TYPE_CHECKING:
    from lown.decoding.cost import Cost
    from lown.decoding.custom import decode
    from lown.decoding.result import Result, Step
    from lown.models.loading import load
    from lown.models.model import Model
    from lown.models.upstream import apply
    from lown.request import Request
    from lown_kernels import __version__
else:
    # Imported on first use, so that the command handles Ctrl-C before torch's long import begins.
    _HOMES = {
        "Cost": "lown.decoding.cost",
        "decode": "lown.decoding.custom",
        "Result": "lown.decoding.result",
        "Step": "lown.decoding.result",
        "load": "lown.models.loading",
        "Model": "lown.models.model",
        "apply": "lown.models.upstream",
        "Request": "lown.request",
        "__version__": "lown_kernels",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'lown' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
