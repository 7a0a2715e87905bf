"""A request's format, compiled for a loaded model and checked against the request's stops."""

import reprlib
from collections.abc import Mapping
from typing import Any

from lown.decoding.settings import Settings
from lown.formats.cache import compiled
from lown.formats.compiling import CompiledFormat
from lown.formats.options import format_of
from lown.formats.vocabulary import ModelTokens
from lown.models.loaded import LoadedModel


def plan_format(loaded: LoadedModel, options: Mapping[str, Any]) -> CompiledFormat | None:
    """Return the format among a request's checked options. A new one may take seconds."""
    format = format_of(options)
    if format is None:
        return None
    if loaded.tokenizer is None:
        raise ValueError(
            f"{format.option} needs a tokenizer, and the checkpoint has no tokenizer.json: load it "
            "with tokenizer= (--tokenizer)"
        )
    stops = options["stop"]
    if stops is not None and not (stops and all(isinstance(stop, str) for stop in stops)):
        raise ValueError(
            f"{format.option} needs the model's own end of turn, so stop cannot be empty or hold "
            "token ids"
        )

    family, config = loaded.family, loaded.transformer.config
    ends = loaded.ids_of((*family.stops, *family.text_ends_at))
    tokens = ModelTokens(
        loaded.tokenizer.backend_tokenizer,
        config.vocab_size,
        end_tokens=tuple(token for token in ends if token not in loaded.banned_ids),
        banned=(*loaded.token_ids.values(), *loaded.tokenizer.hidden_ids),
        id_limit=min(config.embedding_rows, family.first_image_id or config.vocab_size),
    )
    result = compiled(format, tokens)
    for stop in stops or ():
        if result.text_automaton.may_contain(stop):
            raise ValueError(
                f"the stop {stop[:50]!r} could cut short an answer that fits {format.option}: "
                "leave it out"
            )
    return result


def under_format(
    settings: Settings, format: CompiledFormat, options: Mapping[str, Any]
) -> Settings:
    """Return the settings that decode in a format, unless they leave it too little room."""
    is_fixed = options["gen_length"] and not options["max_tokens"]
    format.check_room(settings.max_tokens, "gen_length" if is_fixed else "max_tokens")
    return settings.with_automaton(format.automaton)


def misfit(format: CompiledFormat | None, text: str | None) -> ValueError | None:
    """Return the error for a finished answer whose text does not fit its format."""
    if format is None or format.fits(text or ""):
        return None
    return ValueError(f"the answer does not fit {format.option}: {reprlib.repr(text)}")
