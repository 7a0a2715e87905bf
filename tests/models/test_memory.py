import json
from types import SimpleNamespace

import psutil
import pytest
import torch

import lown
from benchmarks.random_models import llada_v_files
from lown import devices
from lown.checkpoints.files import StoredTensor
from lown.models.loading import FAMILIES
from support.checkpoints import load_tiny, write_hollow


class WeightWasReadError(Exception):
    pass


@pytest.fixture
def large(tmp_path, monkeypatch):
    """LLaDA-V's whole shape. Reading any of its weights raises."""

    def read(*_):
        raise WeightWasReadError

    monkeypatch.setattr(StoredTensor, "read", read)
    return write_hollow(tmp_path / "large", *llada_v_files())


@pytest.fixture
def host_has(monkeypatch):
    monkeypatch.setattr(devices, "_CONTAINER_LIMITS", ())

    def set_gigabytes(count):
        memory = SimpleNamespace(available=count * 10**9)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)

    return set_gigabytes


def precisions(cli, *arguments):
    status, output, errors = cli("info", "--device", "cpu", "--json", *arguments)
    assert status == 0, errors
    rows = json.loads(output)["model"]["precisions"]
    return {row["quantize"] or row["dtype"]: row for row in rows}


def test_a_model_that_cannot_fit_is_refused_before_a_weight_is_read(large, host_has):
    host_has(20)
    message = r"33\.7 GB in float32.* 20\.0 GB free.*16\.9 GB with dtype=bfloat16.*quantize=int4"
    with pytest.raises(OSError, match=message):
        lown.load(large, "cpu")
    with pytest.raises(WeightWasReadError):
        lown.load(large, "cpu", "bfloat16")


def test_a_large_model_in_the_default_float32_is_announced(large, host_has, recwarn):
    host_has(200)
    for dtype, warnings in (("float32", 0), (None, 1)):
        with pytest.raises(WeightWasReadError):
            lown.load(large, "cpu", dtype)
        assert sum("dtype=bfloat16 quantize=int8" in str(w.message) for w in recwarn) == warnings


@pytest.mark.parametrize(("limit", "is_limited"), [("8000000000\n", True), ("max\n", False)])
def test_a_containers_limit_counts(tmp_path, host_has, monkeypatch, limit, is_limited):
    host_has(200)
    (tmp_path / "memory.max").write_text(limit)
    monkeypatch.setattr(devices, "_CONTAINER_LIMITS", [tmp_path / "memory.max"])
    assert (devices.free_bytes(torch.device("cpu")) < 8e9) == is_limited


def test_info_sizes_a_large_model_without_reading_it(cli, large, host_has):
    host_has(9)
    rows = precisions(cli, "--model", large, "--dtype", "bfloat16")
    _, shapes = llada_v_files()
    values = sum(torch.Size(shape).numel() for shape in shapes.values())
    assert (rows["float32"]["weights"], rows["float16"]["weights"]) == (4 * values, 2 * values)
    assert [row["fits"] for row in rows.values()] == [False, False, False, False, True, None, False]
    assert "sm_89" in rows["fp8"]["problem"]
    output = cli("info", "--device", "cpu", "--model", large)[1]
    assert "2929 visual tokens" in output and "| 33.7 GB |" in output


@pytest.mark.parametrize(
    ("family", "quantize"),
    [
        ("llada-v", None),
        ("lavida", "int8"),
        ("vidlada", "int4"),
        ("dream-vl", "w8a8"),
        ("mmada", "int4"),
    ],
)
def test_info_says_what_loading_then_takes(cli, tiny_folder, family, quantize):
    folder = tiny_folder(family)
    second = []
    if FAMILIES[family].image_tokenizer:
        second = ["--image-tokenizer", folder / "image_tokenizer"]
    rows = precisions(cli, "--model", folder, "--dtype", "bfloat16", *second)
    loaded = load_tiny(folder, dtype="bfloat16", quantize=quantize).parts
    weights = [*loaded.transformer.parameters(), *loaded.vision.parameters()]
    assert rows[quantize or "bfloat16"]["weights"] == sum(weight.nbytes for weight in weights)


def test_info_refuses_a_models_options_without_a_model(cli):
    status, _, errors = cli("info", "--adapter", "mine")
    assert status == 2 and "--adapter applies only with --model" in errors
