"""The Triton kernels. They compile at first use, and need no nvcc."""

from lown_kernels.gpu.attention import launch_attention, launch_batch_attention
from lown_kernels.gpu.attention_tuning import Attention, tune_attention
from lown_kernels.gpu.constrained import launch_constrained
from lown_kernels.gpu.launching import INTERPRETED, build_problem, stream_reader
from lown_kernels.gpu.normalisation import add_rms_norm
from lown_kernels.gpu.prediction import launch_prediction
from lown_kernels.gpu.quantization import quantize_rows
from lown_kernels.gpu.ranking import launch_top
from lown_kernels.gpu.rotary import rotate_and_store
from lown_kernels.gpu.selection import launch_selection
from lown_kernels.gpu.swiglu import swiglu
from lown_kernels.gpu.w8a8 import launch_w8a8
from lown_kernels.gpu.w8a8_tuning import choose_w8a8, tune_w8a8, w8a8_choices

__all__ = [
    "INTERPRETED",
    "Attention",
    "add_rms_norm",
    "build_problem",
    "choose_w8a8",
    "launch_attention",
    "launch_batch_attention",
    "launch_constrained",
    "launch_prediction",
    "launch_selection",
    "launch_top",
    "launch_w8a8",
    "quantize_rows",
    "rotate_and_store",
    "stream_reader",
    "swiglu",
    "tune_attention",
    "tune_w8a8",
    "w8a8_choices",
]
