"""OpenAI's `logprobs`: an entry for each token of a reply's text, sent with that text."""

from itertools import accumulate
from typing import Any

from lown.engine.answer_text import text_pieces
from lown.engine.engine import Event
from lown.models.loaded import LoadedModel


class SettledLogprobs:
    """Turns one choice's events into entries that no later step can change."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._logprobs: dict[int, float | None] = {}  # by position
        self._num_settled = 0  # tokens

    def take(self, event: Event, text: str, reply_start: int) -> list[dict[str, Any]]:
        """Return the entries of the tokens that have become a whole part of the settled `text`.

        The client wrote the text before `reply_start` itself.
        """
        tokens = self._written_tokens(event)
        offsets = [0, *accumulate(map(len, text_pieces(self._loaded, tokens)))]
        entries = []
        for last in range(self._num_settled, len(tokens)):
            # A token with no text, such as a character's first byte, waits for one that has some.
            if not offsets[last] < offsets[last + 1] <= len(text):
                continue
            for position in range(self._num_settled, last + 1):
                piece = text[max(offsets[position], reply_start) : offsets[position + 1]]
                logprob = self._logprobs.get(position)
                if logprob is not None:  # or else the client gave the token
                    entries.append(_entry(piece, logprob))
            self._num_settled = last + 1
        return entries

    def _written_tokens(self, event: Event) -> list[int]:
        """Note an event's logprobs, and return the response up to its first mask."""
        if event.result:
            self._logprobs = dict(enumerate(event.result.logprobs))
            return event.result.tokens
        assert event.step is not None and event.response is not None
        self._logprobs.update(zip(event.step.positions, event.step.logprobs, strict=True))
        response, mask_id = event.response, self._loaded.mask_id
        return response[: response.index(mask_id)] if mask_id in response else response


def _entry(piece: str, logprob: float) -> dict[str, Any]:
    return {"token": piece, "logprob": logprob, "bytes": list(piece.encode()), "top_logprobs": []}
