"""A format for `lown.decode`, which knows the caller's tokenizer and nothing of the model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import tokenizers

from lown.decoding.settings import Settings
from lown.engine.answer_format import misfit, under_format
from lown.formats.cache import compiled
from lown.formats.options import Format
from lown.formats.vocabulary import ModelTokens


class OwnFormat:
    """Compiles a format for the width of the logits, which at first is the tokenizer's size."""

    def __init__(
        self,
        format: Format,
        tokenizer: Any,
        settings: Settings,
        options: Mapping[str, Any],
        banned: tuple[int, ...],
    ) -> None:
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        if not isinstance(backend, tokenizers.Tokenizer):
            raise ValueError(
                f"{format.option} needs tokenizer=, a fast tokenizer of transformers, a "
                f"tokenizers.Tokenizer or a Model.tokenizer, not {type(tokenizer).__name__}"
            )
        ends = tuple(stop[0] for stop in settings.stop if stop[0] not in banned)
        if not ends or any(len(stop) > 1 for stop in settings.stop):
            raise ValueError(
                f"{format.option} needs the model's end tokens as stop, each alone and not banned, "
                "as in stop=[[2]]"
            )
        vocab_size = max(backend.get_vocab_size(), max(ends) + 1)
        self._tokens = ModelTokens(backend, vocab_size, ends, banned)
        self._format = format
        self._settings = settings
        self._options = options

    @property
    def vocab_size(self) -> int:
        return self._tokens.vocab_size

    def settings_for(self, vocab_size: int) -> Settings:
        if max(self._tokens.end_tokens) >= vocab_size:
            raise ValueError(
                f"stop id {max(self._tokens.end_tokens)} is outside the {vocab_size} logits"
            )
        self._tokens = replace(self._tokens, vocab_size=vocab_size)
        self._compiled = compiled(self._format, self._tokens)
        return under_format(self._settings, self._compiled, self._options)

    def checked_text(self, tokens: Sequence[int]) -> str:
        """Return a finished answer's text, unless that does not fit the format."""
        text: str = self._tokens.tokenizer.decode(tokens, skip_special_tokens=False)
        if error := misfit(self._compiled, text):
            raise error
        return text
