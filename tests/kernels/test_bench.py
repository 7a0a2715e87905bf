"""`python -m lown_kernels.bench`. No test here judges a time."""

import dataclasses
import json
from functools import partial

import pytest
import torch

import lown_kernels
from lown_kernels.bench import __main__ as command
from lown_kernels.bench import baselines, cases
from lown_kernels.bench.implementations import EAGER, FLOOR, LOWN, RECIPE, implementation
from lown_kernels.bench.tables import table
from lown_kernels.bench.timing import time_case

CPU = torch.device("cpu")


def case_of(op):
    return next(case for case in cases.CASES if case.op == op)


def test_every_registered_op_has_a_case():
    names = torch._C._dispatch_get_all_op_names()
    registered = {name[6:] for name in names if name.startswith("lown::")}
    assert registered == {*cases.OPS, "without_gradient", "require_zero_gradient"}  # no kernels


def test_every_baseline_does_its_ops_job(monkeypatch):
    monkeypatch.setattr(cases, "HIDDEN_SIZE", 256)
    monkeypatch.setattr(cases, "VOCAB", 1001)
    monkeypatch.setattr(cases, "BANNED", [998, 1000])
    for case in cases.CASES:
        if str(cases.LONG) not in case.size:
            result = time_case(case, CPU, [LOWN, EAGER, RECIPE], rounds=1)
            assert result["left_out"] == {}, result
            assert {LOWN, EAGER} <= result["device_us"].keys()


@pytest.mark.parametrize(("top_k", "top_p"), [(None, None), (3, None), (None, 0.6)])
def test_the_sampling_baseline_draws_from_the_ops_distribution(top_k, top_p):
    torch.manual_seed(0)
    logits = torch.tensor([0.0, 1.0, 2.0, -1.0, 0.5]).expand(20_000, 5)
    ours, _ = lown_kernels.predict(logits, temperature=1.0, top_k=top_k, top_p=top_p)
    theirs, _ = baselines.sample_eager(logits, top_k, top_p)
    torch.testing.assert_close(theirs.bincount(), ours.bincount(), atol=300, rtol=0)


def test_json_names_the_machine_and_holds_each_time(capsys):
    assert command.main(["--quick", "--json", "--device", "cpu", "--op", "select_top"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["machine"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert printed["machine"]["lown"] == lown_kernels.__version__ and printed["machine"]["device"]
    (result,) = printed["results"]
    assert list(result["device_us"]) == [LOWN, EAGER, RECIPE, FLOOR]


def test_an_op_with_a_wrong_result_is_not_timed(monkeypatch, capsys):
    right = lown_kernels.select_top

    def wrong(confidence, candidates, k, backend=None):
        return right(confidence, candidates, k + (backend != "reference"))

    monkeypatch.setattr(lown_kernels, "select_top", wrong)
    assert command.main(["--quick", "--device", "cpu", "--op", "select_top"]) == 1
    printed = capsys.readouterr()
    assert printed.out == "" and "select_top, 1 x 128: its result differs" in printed.err


def test_a_wrong_baseline_is_left_out_by_name(monkeypatch, capsys):
    monkeypatch.setattr(baselines, "select_top_eager", lambda _, candidates, k: candidates)
    assert command.main(["--quick", "--device", "cpu", "--op", "select_top"]) == 0
    printed = capsys.readouterr().out
    assert "eager is left out of select_top" in printed and "| eager |" not in printed


def test_scores_that_are_slightly_wrong_are_noticed():
    def shifted(op, **options):
        tokens, scores = op(**options)
        return tokens, scores if options else 1.001 * scores

    def make_calls(device):
        calls = cases._predict(2, "float32", "probability", device)
        return dataclasses.replace(calls, op=partial(shifted, calls.op))

    with pytest.raises(command.WrongResult):
        time_case(cases.Case("predict", "", make_calls), CPU, [LOWN], rounds=1)


def test_the_floor_reads_what_the_op_reads_and_writes():
    calls = case_of("rotate_and_store").make_calls(CPU)
    heads, rotary, _ = calls.op.args
    queries_and_keys = heads.nbytes * 2 // 3  # the values are only a view
    assert implementation(FLOOR, calls).__self__.nbytes == 2 * queries_and_keys + rotary.nbytes


def test_a_table_gives_baselines_as_multiples():
    results = [
        {"op": "a", "size": "1", "host_us": {LOWN: 2000.0, EAGER: 5000.0}},
        {"op": "b", "size": "2", "host_us": {LOWN: 4.0, RECIPE: 1.0}},
    ]
    assert table(results, "host_us").splitlines()[2:] == [
        "| `a` | 1 | 2,000.0 | 2.50 | - |",
        "| `b` | 2 | 4.0 | - | 0.25 |",
    ]


@pytest.mark.gpu
def test_a_gpu_gets_two_times_and_a_recipe_that_reads_back_gets_one():
    names = [LOWN, EAGER, RECIPE, FLOOR]
    result = time_case(case_of("select_confident"), torch.device("cuda"), names, rounds=1)
    assert list(result["host_us"]) == names and result["left_out"] == {}
    assert list(result["device_us"]) == [LOWN, EAGER, FLOOR]
