"""The int8 matmul's tuning. A scripted clock says which candidate is the fastest."""

import json
import math

import pytest
import torch

import lown
from lown_kernels import BackendError, W8A8Linear, tune_w8a8, w8a8_choices
from support.first_demo import FIRST_DEMO

pytestmark = pytest.mark.gpu
tuner = pytest.importorskip("lown_kernels.gpu.tuner")
tuning = pytest.importorskip("lown_kernels.gpu.w8a8_tuning")
SHAPE = (48, 128)


def offered():
    return tuning.candidates_for(tuning.architecture(torch.device("cuda", 0)))


class Card:
    """Takes 1 ms with its favourite, 2 with any other candidate, and `dense_ms` in 16 bits."""

    dense_ms = 3.0
    timings = 0

    def __init__(self):
        self.favourite = offered()[2]  # a tile of 64 by 64

    def milliseconds(self, matmul):
        self.timings += 1
        if matmul.func is torch.mm:
            return self.dense_ms
        return 1.0 if matmul.args == (self.favourite,) else 2.0


def restart():
    tuner._timings.clear()
    tuning._chosen.clear()


@pytest.fixture
def untuned(monkeypatch, tmp_path):
    monkeypatch.setenv("LOWN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tuner, "_timings", {})
    monkeypatch.setattr(tuning, "_chosen", {})
    monkeypatch.setattr(tuning, "_untimed", {})


@pytest.fixture
def card(monkeypatch, untuned):
    card = Card()
    monkeypatch.setattr(tuning, "_MIN_WEIGHTS_TO_TIME", 64 * 64)
    # Fewer sizes and rows, since the dry run interprets every check.
    monkeypatch.setattr(tuning, "TIMED_ROWS", {32: 29, 128: 67, 3072: 131})
    monkeypatch.setattr(tuner, "_device_ms", card.milliseconds)
    return card


def chosen(num_rows, shape=SHAPE):
    weight = torch.empty(shape, dtype=torch.int8, device="cuda")
    return tuning.choose_w8a8(num_rows, weight, torch.float16)


def assert_a_layer_gives_the_bits_of_the_cpu(num_rows):
    dense, rows = torch.nn.Linear(128, 48).half(), torch.randn(num_rows, 128).half()
    expected = W8A8Linear.from_linear(dense)(rows)
    assert torch.equal(W8A8Linear.from_linear(dense.cuda())(rows.cuda()).cpu(), expected)


def spoil(monkeypatch, fault, is_spoilt):
    """Make the launches go wrong for which `is_spoilt(candidate, values)` holds."""
    real_launch = tuning.launch_w8a8

    def launch(values, *arguments):
        *_, result, candidate = arguments
        if not is_spoilt(candidate, values):
            real_launch(values, *arguments)
        elif fault == "raises":
            raise RuntimeError("out of resource")
        elif fault == "one wrong value":
            real_launch(values, *arguments)
            result[-1, -1] += 1

    monkeypatch.setattr(tuning, "launch_w8a8", launch)


def test_the_first_matmul_tunes_once_and_changes_no_bit(card, caplog):
    generator_state = torch.cuda.get_rng_state()
    assert_a_layer_gives_the_bits_of_the_cpu(70)
    assert torch.equal(torch.cuda.get_rng_state(), generator_state)
    assert chosen(33) == chosen(128) == card.favourite
    assert chosen(32) == chosen(10**6) == offered()[0]  # the favourite does not suit these

    timings = card.timings
    restart()
    speedups = tune_w8a8([SHAPE], "cuda")
    assert (speedups[128], speedups[3072], card.timings) == (3.0, 1.5, timings)
    assert caplog.text.count("lown is tuning") == 1


@pytest.mark.parametrize("place", range(10))
def test_each_candidate_can_be_chosen_and_gives_the_same_bits(card, monkeypatch, place):
    if place >= len(offered()):
        pytest.skip("this card has fewer candidates")
    card.favourite = offered()[place]
    monkeypatch.setattr(tuning, "TIMED_ROWS", {512: 67})  # which every tile suits
    assert chosen(5) == card.favourite
    name, _, speedup = w8a8_choices(SHAPE, "cuda")[512]
    assert (name, speedup) == (str(card.favourite), 2.0)
    assert_a_layer_gives_the_bits_of_the_cpu(5)


def test_no_tile_divides_the_rows_that_are_timed_and_the_timings_are_few():
    assert all(rows % 16 for rows in tuning.TIMED_ROWS.values())
    matmul = tuning.Matmul(SHAPE, torch.float16, torch.device("cuda", 0))
    assert sum(len(matmul.case(size).runs) + 1 for size in matmul.sizes) <= 72


def test_the_real_clock(tmp_path, monkeypatch, untuned):
    monkeypatch.setattr(tuning, "_MIN_WEIGHTS_TO_TIME", 64 * 65)
    monkeypatch.setattr(tuning, "TIMED_ROWS", {32: 29})
    assert 0 < tune_w8a8([(48, 100), (64, 64)], "cuda")[32] < math.inf
    assert [path.name.split("-")[1] for path in (tmp_path / "cache").iterdir()] == ["48x128"]


def test_a_card_on_which_eight_bits_lose_is_told_at_every_start(card):
    card.dense_ms = 1.5
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"0\.75 times the speed of those in float16"):
            tune_w8a8([SHAPE], "cuda")
        restart()


@pytest.mark.parametrize("place", [6, -1])  # torch's matmul, and a tile with descriptors if any
def test_a_graph_replays_the_other_kinds_of_candidate(card, place):
    card.favourite = offered()[min(place, len(offered()) - 1)]
    layer = W8A8Linear.from_linear(torch.nn.Linear(128, 48).half().cuda())
    rows, graph = torch.randn(129, 128).half().cuda(), torch.cuda.CUDAGraph()
    expected = layer(-rows)
    with torch.cuda.graph(graph):
        result = layer(rows)
    rows.neg_()
    graph.replay()
    assert chosen(129) == card.favourite and torch.equal(result, expected)


def test_a_capture_is_not_interrupted_to_tune(card):
    layer = W8A8Linear.from_linear(torch.nn.Linear(128, 48).half().cuda())
    rows, graph = torch.randn(5, 128).half().cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = layer(rows)
        with pytest.raises(RuntimeError, match="cannot be tuned during a CUDA graph's capture"):
            tune_w8a8([SHAPE], "cuda")
    graph.replay()
    assert card.timings == 0 and torch.equal(result, layer(rows))


@pytest.mark.parametrize("damage", ["cut", "a number", "another tile", "no time", "no size"])
def test_a_damaged_file_is_made_again(card, tmp_path, damage):
    tune_w8a8([SHAPE], "cuda")
    (path,) = (tmp_path / "cache").iterdir()
    whole = path.read_text()
    damaged = {
        "cut": whole[:50],
        "a number": "7",
        "another tile": whole.replace("tile 64x64", "tile 8x8"),
        "no time": whole.replace("1.0", "0"),
        "no size": json.dumps({"32": json.loads(whole)["32"]}),
    }
    assert damaged[damage] != whole
    path.write_text(damaged[damage])
    restart()
    tune_w8a8([SHAPE], "cuda")
    assert path.read_text() == whole


def test_a_folder_that_cannot_be_written_costs_only_a_warning(card, tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    with pytest.warns(UserWarning, match="set LOWN_CACHE_DIR"):
        assert tune_w8a8([SHAPE], "cuda")[128] == 3.0


@pytest.mark.parametrize("fault", ["raises", "writes nothing", "one wrong value"])
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_candidate_that_goes_wrong_is_never_chosen(card, monkeypatch, fault, is_stored):
    if is_stored:
        assert chosen(64) == card.favourite
        restart()
    spoil(monkeypatch, fault, lambda candidate, _: candidate == card.favourite)
    problem = "failed .out of resource" if fault == "raises" else "did not match"
    with pytest.warns(UserWarning, match=f"running without .* {card.favourite} {problem}"):
        assert chosen(64) == offered()[0]


def test_a_tile_that_is_wrong_only_at_one_real_width_is_never_chosen(card, monkeypatch):
    def is_spoilt(candidate, values):
        return candidate == card.favourite and values.shape[1] == 1088

    spoil(monkeypatch, "one wrong value", is_spoilt)
    with pytest.warns(UserWarning, match="did not match"):
        tune_w8a8([SHAPE, (16, 1088)], "cuda")
    assert chosen(64) == chosen(64, (16, 1088)) == offered()[0]


def test_a_candidate_that_fails_while_it_is_timed_is_never_chosen(card, monkeypatch):
    def milliseconds(matmul):
        if matmul.args == (card.favourite,) and card.timings > 16:  # after it has won once
            raise torch.OutOfMemoryError("out of memory")
        return card.milliseconds(matmul)

    card.favourite = tuning.INT_MM
    monkeypatch.setattr(tuner, "_device_ms", milliseconds)
    with pytest.warns(UserWarning, match="_int_mm failed .out of memory"):
        tune_w8a8([SHAPE, (64, 128)], "cuda")
    assert chosen(32) == offered()[0]


@pytest.mark.parametrize("shape", [SHAPE, (8, 128)], ids=["timed", "too small to time"])
def test_torchs_matmul_runs_when_no_tile_does(card, monkeypatch, shape):
    spoil(monkeypatch, "raises", lambda candidate, _: candidate != tuning.INT_MM)
    with pytest.warns(UserWarning, match="running without some kernels for w8a8_matmul"):
        assert chosen(70, shape) == tuning.INT_MM


@pytest.mark.parametrize("shape", [SHAPE, (8, 128)], ids=["timed", "too small to time"])
def test_it_is_an_error_if_nothing_runs(card, monkeypatch, shape):
    spoil(monkeypatch, "raises", lambda *_: True)
    with pytest.raises(BackendError, match=r"no kernel for w8a8_matmul runs.*out of resource"):
        chosen(70, shape)


def test_loading_tunes_every_matmul_and_info_shows_the_ratio(card, cli, monkeypatch):
    from lown.cli import info

    model = lown.load(FIRST_DEMO, "cuda", quantize="w8a8")
    timings = card.timings
    assert timings and model.generate("What?", gen_length=2).tokens and card.timings == timings
    monkeypatch.setattr(info, "_LLADA_V_SIZES", model.parts.transformer.config.layer_sizes)
    monkeypatch.setattr(info, "RELEASED_TOWER", model.parts.vision.config)
    output = cli("info")[1]
    assert "3072 rows at LLaDA-V's widths: 1.50 times the speed of float16" in output
    assert f"128 rows: {card.favourite}, 2.00 times the speed of {offered()[0]}" in output
    tuned = json.loads(cli("info", "--json")[1])["tuned"]
    assert tuned["w8a8_matmul, 64x64"]["128"]["speedup"] == 2.0
