"""Stop strings, on a tokenizer whose tokens do not line up with them."""

from dataclasses import replace

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models

import lown
from lown.decoding.state import Prediction, State
from lown.engine.answer_text import result_with_text
from lown.engine.planning import make_plan
from lown.models.llada import RELEASED_IDS
from support.byte_tokenizer import write_byte_tokenizer
from support.helpers import answer, demo_request

# In the byte-level alphabet, Ġ is a space and Ċ a newline. The last two tokens split "é".
PIECES = ["The", "Ġmeaning", "Ġof", "Ġlife", ".Ċ", "Ġcaf", "Ã", "©", "<|eot_id|>"]


@pytest.fixture(scope="module")
def parts(demo, tmp_path_factory):
    folder = write_byte_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    spelled = sorted(set("".join(PIECES[:-1])) - set(PIECES))
    names = dict.fromkeys([*PIECES, *RELEASED_IDS, *spelled])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    rebuilt = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    rebuilt.pre_tokenizer = tokenizer.pre_tokenizer
    rebuilt.decoder = decoders.ByteLevel()
    rebuilt.add_special_tokens(list(RELEASED_IDS))
    rebuilt.save(str(folder / "tokenizer.json"))
    loaded = demo.parts.family.load_tokenizer(folder)
    token_ids = {name: loaded.token_id(name) for name in RELEASED_IDS}
    return replace(demo.parts, tokenizer=loaded, token_ids=token_ids)


def write_in_order(parts, order, **options):
    """Unmask PIECES one position a step, in this order, until the decode ends."""
    request = lown.Request([0], gen_length=len(PIECES), **options)
    state = State(make_plan(parts, request).settings)
    for position in order:
        if position in state.candidates:
            scores = np.zeros(len(state.candidates), np.float32)
            unmask = state.candidates == position
            state.advance(Prediction(state.candidates, scores, scores, unmask))
    assert state.done
    return result_with_text(parts, state)


@pytest.mark.parametrize("order", [range(9), range(8, -1, -1), [4, 2, 7, 0, 6, 3, 8, 5, 1]])
@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [
        (["life"], "The meaning of ", 3),
        (["\n"], "The meaning of life.", 4),
        (["ning of l", "life"], "The mea", 1),
        (["é"], "The meaning of life.\n caf", 6),
        ("The", "", 0),
        (["lime"], "The meaning of life.\n café", 8),  # the family's own stop still holds
        (["lime", [2]], "The meaning", 2),
        (["<|eot_id|>"], "The meaning of life.\n café", 8),
    ],
)
def test_a_string_matches_the_text_and_cuts_it_at_its_character(parts, order, stop, text, tokens):
    result = write_in_order(parts, order, stop=stop)
    assert (result.text, result.tokens) == (text, list(range(tokens)))
    assert result.finish_reason == "stop"


def test_a_string_ends_the_decode_as_soon_as_it_is_whole(parts):
    result = write_in_order(parts, range(9), stop="of li", suffix=[4])
    assert (result.text, len(result.trace)) == ("The meaning .\n", 4)


def test_a_string_does_not_match_across_a_mask(parts):
    result = write_in_order(parts, [1, 3, *range(9)], stop="meaning life")
    assert result.text == "The meaning of life.\n café"


@pytest.mark.parametrize("stop", [[], [[5, 5]]])
def test_ids_alone_replace_the_familys_stops(parts, stop):
    assert write_in_order(parts, range(9), stop=stop).tokens == list(range(9))


def test_a_string_that_never_comes_changes_nothing(demo):
    plain = answer(demo, demo_request())
    absent = next(word for word in ("purple", "yellow", "green") if word not in plain.text)
    assert answer(demo, demo_request(stop=[absent])).tokens == plain.tokens
