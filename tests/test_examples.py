import re

from tests.helpers import python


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
