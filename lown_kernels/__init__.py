"""Kernels for any masked-diffusion decoder: its step, and its layers. Needs torch alone."""

from lown_kernels.automaton import END_STATE, Automaton
from lown_kernels.automaton_batch import AutomatonBatch
from lown_kernels.backends import BACKENDS, backend_problem, default_backend, resolve_backend
from lown_kernels.cpu_matmul import cpu_paths
from lown_kernels.errors import BackendError
from lown_kernels.kv_views import KVViews
from lown_kernels.linear import W8A8Linear
from lown_kernels.ops.attention import attend, attend_batch, attend_each, tune_attention
from lown_kernels.ops.constrained import predict_constrained
from lown_kernels.ops.normalisation import add_rms_norm
from lown_kernels.ops.prediction import MAX_VOCAB, predict
from lown_kernels.ops.quantization import quantize_rows
from lown_kernels.ops.ranking import MAX_LENGTH, select_confident, select_top
from lown_kernels.ops.rotary import rotate_and_store
from lown_kernels.ops.selection import Decision, certify_and_select
from lown_kernels.ops.swiglu import swiglu
from lown_kernels.ops.w8a8 import tune_w8a8, w8a8_choices, w8a8_matmul
from lown_kernels.recipes import QuantizedRows
from lown_kernels.rules import ConfidenceRule, parse_rule
from lown_kernels.sizes import MAX_HEAD_DIM, next_power_of_2
from lown_kernels.version import __version__

__all__ = [
    "BACKENDS",
    "END_STATE",
    "MAX_HEAD_DIM",
    "MAX_LENGTH",
    "MAX_VOCAB",
    "Automaton",
    "AutomatonBatch",
    "BackendError",
    "ConfidenceRule",
    "Decision",
    "KVViews",
    "QuantizedRows",
    "W8A8Linear",
    "__version__",
    "add_rms_norm",
    "attend",
    "attend_batch",
    "attend_each",
    "backend_problem",
    "certify_and_select",
    "cpu_paths",
    "default_backend",
    "next_power_of_2",
    "parse_rule",
    "predict",
    "predict_constrained",
    "quantize_rows",
    "resolve_backend",
    "rotate_and_store",
    "select_confident",
    "select_top",
    "swiglu",
    "tune_attention",
    "tune_w8a8",
    "w8a8_choices",
    "w8a8_matmul",
]
