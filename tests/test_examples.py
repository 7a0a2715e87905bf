import re

import pytest

from support.helpers import python


def test_the_two_ways_to_lown_agree_and_look_less(pytestconfig):
    outputs = [
        python(pytestconfig.rootpath / "examples" / name)
        for name in ("own_loop.py", "own_model.py")
    ]
    assert [done.returncode for done in outputs] == [0, 0], [done.stderr for done in outputs]
    plain, with_ops, with_decode = re.findall(
        r"(\d+) FULL forwards, (.*)", outputs[0].stdout + outputs[1].stdout
    )
    assert with_ops == with_decode
    assert int(with_ops[0]) < int(plain[0]) == 16


def test_a_cached_step_of_ones_own_matches_the_whole_forward(pytestconfig):
    done = python(pytestconfig.rootpath / "examples" / "own_cache.py")
    assert done.stdout.startswith("32 rows ran instead of 330"), done.stderr
    assert float(done.stdout.split()[-1]) < 1e-5


@pytest.mark.slow
def test_a_policy_of_ones_own_is_lown_until_its_cap(pytestconfig):
    done = python(pytestconfig.rootpath / "examples" / "own_policy.py")
    lown, uncapped, *capped = re.findall(r"(\d+) FULL forwards, (.*)", done.stdout)
    assert uncapped == lown, done.stderr
    assert [int(looks) for looks, _ in capped] == [2, 1] and int(lown[0]) > 2


def test_only_the_kept_positions_give_the_text_only_view(pytestconfig):
    done = python(pytestconfig.rootpath / "examples" / "own_positions.py")
    assert done.returncode == 0 and "identical" not in done.stderr, done.stderr
    kept, renumbered = map(float, re.findall(r"\d\.\de[-+]\d+", done.stdout))
    assert kept < 1e-5 and renumbered > 1e-2


def test_a_llama_on_the_kernels_alone_stays_near_the_plain_one(pytestconfig):
    done = python("-X", "importtime", pytestconfig.rootpath / "examples" / "own_llama.py")
    assert 0 < float(done.stdout.split()[-1]) < 0.02, done.stderr[-2000:]
    assert "999" not in done.stdout.splitlines()[0]
    assert not re.search(r"\| +(lown|transformers)$", done.stderr, re.MULTILINE)
