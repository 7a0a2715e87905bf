"""The choice that follows from a card's timings."""

import pytest

from lown_kernels.choices import Timing


@pytest.mark.parametrize(
    ("ms", "choice"),
    [
        ({"safe": 1.0}, ("safe", None, None)),
        ({"safe": 1.0, "new": 2.0, "newest": 1.5}, ("safe", "newest", 1.5)),
        ({"safe": 1.0, "new": 0.98}, ("safe", "new", 0.98)),
        ({"safe": 1.04, "new": 1.0}, ("new", "safe", 1.04)),
        ({"safe": 2.0, "new": 1.0, "newest": 0.99}, ("new", "newest", 0.99)),
    ],
)
def test_the_fastest_is_chosen_unless_a_safer_one_is_within_noise(ms, choice):
    assert Timing(ms, {}, None).choose() == choice


def test_a_plan_is_counted_once_over_all_the_calls():
    timing = Timing({"safe": 2.0, "plans": 1.0}, {"plans": 50.0}, None)
    assert timing.choose(calls=25) == ("safe", "plans", 1.5)
    assert timing.choose(calls=200) == ("plans", "safe", 1.6)
