"""The part of a growing answer that no later step can change, for streaming it."""

from collections.abc import Sequence

from lown.decoding.settings import Settings
from lown.engine.answer_text import shown_text
from lown.engine.engine import Event
from lown.models.loaded import LoadedModel

_PART_OF_A_CHARACTER = "\ufffd"


class SettledText:
    """Turns one request's events into pieces of text that join to exactly its `Result.text`.

    Tokens are unmasked in any order, so only those before the first mask count. Of these it holds
    back what may yet prove to be the start of a stop, or a part of a character.
    """

    def __init__(self, loaded: LoadedModel, settings: Settings) -> None:
        self._loaded = loaded
        self._settings = settings
        self._settled_tokens = 0
        self._given = ""

    def take(self, event: Event) -> str:
        """Return the text that this event settles, which may be empty."""
        if event.result:
            text = event.result.text or ""
            if not text.startswith(self._given):
                raise RuntimeError("the tokenizer's decoder changed text that had been streamed")
        else:
            text = self._settled_text(event.response or [])
            if not text.startswith(self._given):
                return ""
        new_text = text[len(self._given) :]
        self._given = text
        return new_text

    def _settled_text(self, response: list[int]) -> str:
        mask_id = self._settings.mask_id
        tokens = response[: response.index(mask_id)] if mask_id in response else response
        tokens = tokens[: _first_possible_stop(tuple(tokens), self._settings.stop)]
        if len(tokens) == self._settled_tokens:
            return self._given
        self._settled_tokens = len(tokens)
        text = shown_text(self._loaded, tokens).rstrip(_PART_OF_A_CHARACTER)
        if stops := self._settings.text_stops:
            text = text[: stops.first_character(text)]
            text = text[: _first_possible_stop(text, stops.strings)]
        return text


def _first_possible_stop(written: Sequence, stops: Sequence[Sequence]) -> int:
    """Return where an ending that could grow into a stop begins, or else `len(written)`."""
    first = len(written)
    for stop in stops:
        for start in range(max(len(written) - len(stop), 0), first):
            if written[start] == stop[0] and written[start:] == stop[: len(written) - start]:
                first = start
                break
    return first
