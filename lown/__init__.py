"""Fast decoding for diffusion vision-language models: look at the image only when needed."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "Cost",
    "Engine",
    "Event",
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
    from lown.decoding.result import Result, Step
    from lown.engine.engine import Engine, Event
    from lown.integrations.apply import apply
    from lown.integrations.decode import decode
    from lown.model import Model, load
    from lown.request import Request
    from lown_kernels import __version__
else:
    # Imported on first use, so that the command handles Ctrl-C before torch's long import begins.
    _HOMES = {
        "Cost": "lown.decoding.cost",
        "decode": "lown.integrations.decode",
        "Result": "lown.decoding.result",
        "Step": "lown.decoding.result",
        "Engine": "lown.engine.engine",
        "Event": "lown.engine.engine",
        "load": "lown.model",
        "Model": "lown.model",
        "apply": "lown.integrations.apply",
        "Request": "lown.request",
        "__version__": "lown_kernels",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'lown' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
