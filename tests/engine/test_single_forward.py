"""Forwards outside a decode give what the decode's own forwards give."""

import numpy as np
import pytest

from lown.engine.single_forward import Snapshot
from support.helpers import answer, demo_request, forwards_of


@pytest.mark.parametrize("options", [{}, {"temperature": 3.0, "seed": 1}])
def test_a_snapshot_follows_a_decode_token_by_token(demo, options):
    # This policy keeps one noise for all steps, and each step writes one token.
    request = demo_request(gen_length=12, policy="routing", stop=[], **options)
    forwards = forwards_of(demo.parts, request)
    snapshot = Snapshot.of(forwards.sequence.state)
    trace = answer(demo, request).trace
    for step in trace:
        ((position,), (token,)) = step.positions, step.tokens
        if step.route == "full":
            tokens, log_confidence = forwards.predict("full", snapshot)
            index = snapshot.candidates.tolist().index(position)
            assert tokens[index] == token
            assert np.exp(log_confidence[index]) == pytest.approx(step.confidences[0], rel=1e-4)
        snapshot = snapshot.with_token(position, token)
    assert sum(step.route == "full" for step in trace) > 1
    assert (forwards.sequence.state.response == demo.mask_id).all()
