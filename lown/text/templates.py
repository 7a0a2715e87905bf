"""Chat templates: Jinja in a sandbox, with the settings and helpers that transformers gives it."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

# Training marks the assistant's text with these tags. They add nothing to a prompt.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")


def render_chat(
    template: str, messages: Sequence[Mapping[str, str]], named_tokens: Mapping[str, str]
) -> str:
    """The messages, and then the opening of the assistant's turn."""
    return _compiled(template).render(named_tokens, messages=messages, add_generation_prompt=True)


@functools.lru_cache(maxsize=16)
def _compiled(template: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(_GENERATION_TAG.sub(r"\1with\2", template))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
