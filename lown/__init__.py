"""Fast decoding for diffusion vision-language models: look at the image only when needed."""

from lown.decoding.cost import Cost
from lown.decoding.custom import decode
from lown.decoding.result import Result, Step
from lown.models.loading import load
from lown.models.model import Model
from lown.models.upstream import apply
from lown.request import Request
from lown_kernels import __version__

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
