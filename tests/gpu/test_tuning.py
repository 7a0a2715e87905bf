"""The int8 matmul's tuning. A scripted clock says which tile is the fastest."""

import json

import pytest
import torch

import lown
from lown_kernels import W8A8Linear, tune_w8a8

pytestmark = pytest.mark.gpu
tuning = pytest.importorskip("lown_kernels.gpu.tuning")
SHAPE = (48, 128)


class Card:
    """Takes 1 ms under a tile of 64 by 64, 2 under any other, and `dense_ms` in 16 bits."""

    dense_ms = 3.0
    timings = 0

    def milliseconds(self, matmul):
        self.timings += 1
        if matmul.func is torch.mm:
            return self.dense_ms
        return 1.0 if matmul.args[-1][:2] == (64, 64) else 2.0


def restart():
    tuning._timings.clear()


@pytest.fixture
def card(monkeypatch, tmp_path):
    card = Card()
    monkeypatch.setenv("LOWN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "_MIN_WEIGHTS_TO_TIME", 64 * 64)
    monkeypatch.setattr(tuning, "_timings", {})
    monkeypatch.setattr(tuning, "_milliseconds", card.milliseconds)
    return card


def chosen(num_rows):
    weight = torch.empty(SHAPE, dtype=torch.int8, device="cuda")
    return tuning.choose_tile(num_rows, weight, torch.float16)


def test_the_first_matmul_tunes_once_and_changes_no_bit(card, caplog):
    dense, rows = torch.nn.Linear(128, 48).half(), torch.randn(70, 128).half()
    expected = W8A8Linear.from_linear(dense)(rows)
    layer = W8A8Linear.from_linear(dense.cuda())
    generator_state = torch.cuda.get_rng_state()
    assert torch.equal(layer(rows.cuda()).cpu(), expected)
    assert torch.equal(torch.cuda.get_rng_state(), generator_state)
    assert chosen(33)[:2] == chosen(1024)[:2] == (64, 64)
    assert chosen(32).block_m == 32 and chosen(10**6).block_m >= 128

    timings = card.timings
    restart()
    speedups = tune_w8a8([SHAPE], "cuda")
    assert (speedups[128], speedups[3072], card.timings) == (3.0, 1.5, timings)
    assert caplog.text.count("lown is tuning") == 1


def test_the_real_clock(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "_timings", {})
    monkeypatch.setattr(tuning, "TIMED_ROWS", (32,))
    assert tune_w8a8([(2048, 2000), (64, 64)], "cuda")[32] > 0
    assert [path.name.split("-")[1] for path in tmp_path.iterdir()] == ["2048x2048"]


def test_a_card_on_which_eight_bits_lose_is_told_at_every_start(card):
    card.dense_ms = 1.5
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"0\.75 times the speed of those in float16"):
            tune_w8a8([SHAPE], "cuda")
        restart()


def test_a_capture_is_not_interrupted_to_tune(card):
    layer = W8A8Linear.from_linear(torch.nn.Linear(128, 48).half().cuda())
    rows, graph = torch.randn(5, 128).half().cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = layer(rows)
    graph.replay()
    assert card.timings == 0 and torch.equal(result, layer(rows))


@pytest.mark.parametrize("damage", ["cut", "not a list", "another tile", "no time"])
def test_a_damaged_file_is_made_again(card, tmp_path, damage):
    tune_w8a8([SHAPE], "cuda")
    (path,) = (tmp_path / "cache").iterdir()
    whole = path.read_text()
    first, *others = json.loads(whole)
    damaged = {
        "cut": whole[:50],
        "not a list": "7",
        "another tile": json.dumps([first | {"tile": [8] * 6}, *others]),
        "no time": json.dumps([first | {"ms": 0}, *others]),
    }
    path.write_text(damaged[damage])
    restart()
    tune_w8a8([SHAPE], "cuda")
    assert path.read_text() == whole


def test_a_folder_that_cannot_be_written_costs_only_a_warning(card, tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    with pytest.warns(UserWarning, match="set LOWN_CACHE_DIR"):
        assert tune_w8a8([SHAPE], "cuda")[128] == 3.0


def test_a_tile_that_computes_wrongly_is_never_chosen(card, monkeypatch):
    def launch(*arguments):
        *_, result, tile = arguments
        if tile[:2] != (64, 64):
            tuning.reference.w8a8_matmul(*arguments[:5], result)

    monkeypatch.setattr(tuning, "launch_w8a8", launch)
    monkeypatch.setattr(tuning, "_working_tiles", tuning._working_tiles.__wrapped__)
    with pytest.warns(UserWarning, match="block_m=64, block_n=64.* did not match"):
        assert chosen(64)[:2] != (64, 64)


def test_loading_tunes_every_matmul_and_info_shows_the_ratio(card, cli, monkeypatch):
    from lown.cli import info

    model = lown.load("demo", "cuda", quantize="w8a8")
    timings = card.timings
    assert timings and model.generate("What?", gen_length=2).tokens and card.timings == timings
    monkeypatch.setattr(info, "_LLADA_V_SIZES", model.parts.transformer.config.layer_sizes)
    assert "3072 rows at LLaDA-V's widths: 1.50 times the speed of float16" in cli("info")[1]
