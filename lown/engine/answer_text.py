"""From a response's tokens to its text, by the family's rules."""

from collections.abc import Sequence

from lown.decoding.result import Result
from lown.decoding.state import State
from lown.models.loaded import LoadedModel


def shown_positions(loaded: LoadedModel, response: Sequence[int]) -> list[int]:
    """Return the positions whose tokens belong in the text."""
    ends = loaded.ids_of(loaded.family.text_ends_at)
    hidden = loaded.ids_of(loaded.family.hidden_from_text)
    end = next((i for i, token in enumerate(response) if token in ends), len(response))
    return [i for i in range(end) if response[i] not in hidden]


def shown_text(loaded: LoadedModel, tokens: Sequence[int]) -> str:
    """Return the text of some tokens of a response. The model must have a tokenizer."""
    assert loaded.tokenizer is not None
    return loaded.tokenizer.decode([tokens[i] for i in shown_positions(loaded, tokens)])


def _text_before_string(loaded: LoadedModel, state: State) -> str | None:
    """Return the text before the stop string that ended it, or None if no string did."""
    stops = state.settings.text_stops
    if stops is None or state.stop_run_end is None or not state.has_stopped:
        return None
    text = shown_text(loaded, state.response[: state.stop_run_end].tolist())
    character = stops.first_character(text)
    return None if character is None else text[:character]


def result_with_text(loaded: LoadedModel, state: State) -> Result:
    """Return a finished request's result, with its text."""
    result = state.result()
    response = result.tokens[: state.answer_end]
    if loaded.tokenizer is None:
        return result
    if (text := _text_before_string(loaded, state)) is not None:
        result.text = text + loaded.tokenizer.decode(state.settings.suffix)
    else:
        shown = [response[i] for i in shown_positions(loaded, response)]
        result.text = loaded.tokenizer.decode([*shown, *state.settings.suffix])
    return result


def text_pieces(loaded: LoadedModel, response: Sequence[int]) -> list[str]:
    """Return what each token adds to the text or, without a tokenizer, its id."""
    if loaded.tokenizer is None:
        return [f" {token}" for token in response]
    shown = shown_positions(loaded, response)
    pieces = dict(zip(shown, loaded.tokenizer.pieces([response[i] for i in shown]), strict=True))
    return [pieces.get(position, "") for position in range(len(response))]
