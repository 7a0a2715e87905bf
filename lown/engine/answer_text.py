"""From a response's tokens to its text, by the family's rules."""

from collections.abc import Sequence
from dataclasses import replace

from lown.decoding.result import Result
from lown.decoding.state import State
from lown.models.loaded import LoadedModel


def _shown(parts: LoadedModel, response: Sequence[int]) -> list[int]:
    """The positions whose tokens belong in the text."""
    ends = parts.ids_of(parts.family.text_ends_at)
    hidden = parts.ids_of(parts.family.hidden_from_text)
    end = next((i for i, token in enumerate(response) if token in ends), len(response))
    return [i for i in range(end) if response[i] not in hidden]


def shown_text(parts: LoadedModel, tokens: Sequence[int]) -> str:
    """The text of some tokens of a response. The model must have a tokenizer."""
    assert parts.tokenizer is not None
    return parts.tokenizer.decode([tokens[i] for i in _shown(parts, tokens)])


def _text_before_string(parts: LoadedModel, state: State) -> str | None:
    """The text up to the stop string that ended it, which may start inside a token."""
    stops = state.settings.text_stops
    if stops is None or state.stop_run_end is None:
        return None
    text = shown_text(parts, state.response[: state.stop_run_end].tolist())
    character = stops.first_character(text)
    return None if character is None else text[:character]


def result_with_text(parts: LoadedModel, state: State) -> Result:
    result = state.result()
    response = result.tokens[: state.stop_at]
    if any(token in response for token in parts.ids_of(parts.family.text_ends_at)):
        result.finish_reason = "stop"
    if parts.tokenizer is None:
        return result
    if (text := _text_before_string(parts, state)) is not None:
        result.text = text + parts.tokenizer.decode(state.settings.suffix)
    else:
        shown = [response[i] for i in _shown(parts, response)]
        result.text = parts.tokenizer.decode([*shown, *state.settings.suffix])
    return result


def cut_result(parts: LoadedModel, result: Result, length: int, suffix: Sequence[int]) -> Result:
    """Return a result as if its response had only `length` positions. It needs a tokenizer."""
    if len(result.tokens) - len(suffix) <= length:
        return result
    assert parts.tokenizer is not None
    response = result.tokens[:length]
    shown = [response[i] for i in _shown(parts, response)]
    has_ended = any(token in response for token in parts.ids_of(parts.family.text_ends_at))
    return replace(
        result,
        text=parts.tokenizer.decode([*shown, *suffix]),
        tokens=[*response, *suffix],
        finish_reason="stop" if has_ended else "length",
    )


def text_pieces(parts: LoadedModel, response: Sequence[int]) -> list[str]:
    """What each token adds to the text; without a tokenizer, its id."""
    if parts.tokenizer is None:
        return [f" {token}" for token in response]
    shown = _shown(parts, response)
    pieces = dict(zip(shown, parts.tokenizer.pieces([response[i] for i in shown]), strict=True))
    return [pieces.get(position, "") for position in range(len(response))]
