import os

import pytest
import torch

from lown_kernels import backends, extension

# Must precede Triton's first import. Tests that compile kernels do so in another process.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption(
        "--rehearse-gpu",
        action="store_true",
        help="without a GPU, run the GPU tests' code on the CPU and Triton's interpreter",
    )


def pytest_collection_modifyitems(config, items):
    if not torch.cuda.is_available() and not config.getoption("--rehearse-gpu"):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def without_extension(monkeypatch):
    monkeypatch.setattr(extension, "native", None)
    monkeypatch.setattr(extension, "problem", "no compiler was found")
    backends.resolve_backend.cache_clear()
    yield
    backends.resolve_backend.cache_clear()
