import functools
import os
import shutil

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants, hf_api
from PIL import Image

import lown
from lown.cli import main
from lown.engine import picture_cache, scheduler
from lown_kernels import backends, extension
from support import checkpoints
from support.first_demo import FIRST_DEMO
from support.mock_hub import MockHub

# Must precede Triton's first import. Tests that compile kernels do so in another process.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def no_known_pictures():
    """The shared models start each test with no picture that an earlier test has shown them."""
    for cache in list(picture_cache._caches.values()):
        cache.clear()


@pytest.fixture
def without_extension(monkeypatch):
    monkeypatch.setattr(extension, "native", None)
    monkeypatch.setattr(extension, "problem", "no compiler was found")
    backends.resolve_backend.cache_clear()
    yield
    backends.resolve_backend.cache_clear()


@pytest.fixture(scope="session")
def demo():
    """The first demo model. Only the tests of the bundled model itself depend on its successor."""
    return lown.load(FIRST_DEMO, device="cpu")


@pytest.fixture(scope="session")
def bundled():
    return lown.load("demo", device="cpu")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """The folder of a family's conformance checkpoint."""

    @functools.cache
    def folder(family):
        return checkpoints.write_tiny(family, tmp_path_factory.mktemp("tiny"))

    return folder


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    """A family's conformance model."""

    @functools.cache
    def load(family, device="cpu", cuda_graphs=None):
        return checkpoints.load_tiny(tiny_folder(family), device, cuda_graphs=cuda_graphs)

    return load


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run the command line in this process; returns its status, output and error output."""
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)  # main() lifts it

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def demo_copy(tmp_path):
    return shutil.copytree(FIRST_DEMO, tmp_path / "model")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback, which the real client talks to."""
    if not hasattr(huggingface_hub, "get_cached_repo_tree"):
        pytest.skip("an older client binds its address and its cache as it is imported")
    mock = MockHub()
    template = mock.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", mock.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(hf_api.api, "endpoint", mock.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    mock.go_offline = lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    yield mock
    mock.close()


@pytest.fixture
def patient(monkeypatch):
    """However loaded the machine, a request joins as soon as there is room for it."""
    monkeypatch.setattr(scheduler, "PATIENCE_SECONDS", 60)
