"""The Triton kernels. They compile at first use, and need no nvcc."""

from lown_kernels.gpu.launching import INTERPRETED
from lown_kernels.gpu.prediction import launch_prediction
from lown_kernels.gpu.selection import launch_selection

__all__ = ["INTERPRETED", "launch_prediction", "launch_selection"]
