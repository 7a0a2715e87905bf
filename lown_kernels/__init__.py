"""The ops of LOWN's decoding step, for any masked-diffusion decoder. Needs torch alone."""

from lown_kernels.attention import attend
from lown_kernels.backends import BACKENDS, BackendError, default_backend
from lown_kernels.kv_views import KVViews
from lown_kernels.prediction import predict
from lown_kernels.ranking import select_top
from lown_kernels.selection import MAX_LENGTH, Decision, certify_and_select
from lown_kernels.version import __version__

__all__ = [
    "BACKENDS",
    "MAX_LENGTH",
    "BackendError",
    "Decision",
    "KVViews",
    "__version__",
    "attend",
    "certify_and_select",
    "default_backend",
    "predict",
    "select_top",
]
