"""The cases of `python -m lown_kernels.bench`, for pytest-benchmark: `pytest benchmarks`.

Use it to compare two commits, with `--benchmark-save` and `--benchmark-compare`. Each time is the
whole call's, with the wait for a GPU included.
"""

import pytest
import torch

from lown_kernels.bench.cases import CASES
from lown_kernels.bench.implementations import IMPLEMENTATIONS, check_result, implementation

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.op}, {case.size}")
@torch.inference_mode()
def test_op(benchmark, case, name):
    torch.manual_seed(0)
    calls = case.make_calls(DEVICE)
    call = implementation(name, calls)
    if call is None:
        pytest.skip(f"{case.op} has no {name}")
    check_result(name, call(), calls)

    def finished_call():
        call()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()

    benchmark.group = f"{case.op}, {case.size}"
    benchmark(finished_call)
