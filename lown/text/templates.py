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
_TRIAL_TEXT = ' What is "this"?\nA & B \n'

# Stands for a message's text while a template is rendered, so that typed text stays text.
MARKER = "\ue000{}\ue001"
MARKER_PATTERN = MARKER.format("[0-9]+")


class ChatTemplate:
    """A template that is sure to write each message. `origin` names it in errors."""

    def __init__(self, text: str, named_tokens: Mapping[str, str], origin: str) -> None:
        self._text = text
        self._named_tokens = named_tokens
        self.origin = origin

    def render(self, roles: Sequence[str], opens_answer: bool = True) -> str:
        """Return a conversation with `MARKER` for each message's text, and the answer's opening.

        Raises if the template leaves out any message but a system message.
        """
        markers = [MARKER.format(index) for index in range(len(roles))]
        return self._render(roles, markers, opens_answer)[0]

    def _render(
        self, roles: Sequence[str], markers: Sequence[str], opens_answer: bool
    ) -> tuple[str, bool]:
        """Return the conversation, and whether its texts had to be given as lists of parts."""
        renderings = []
        failure = None
        # A tokenizer's template takes a message's content as text, and a processor's as parts.
        for as_parts in (False, True):
            try:
                rendered = self._run(roles, markers, as_parts, opens_answer)
            except ValueError as error:
                failure = failure or error
                continue
            written = set(re.findall(MARKER_PATTERN, rendered))
            dropped = [
                role for role, text in zip(roles, markers, strict=True) if text not in written
            ]
            if not dropped:
                return rendered, as_parts
            renderings.append((dropped, rendered, as_parts))

        for dropped, rendered, as_parts in renderings:
            if set(dropped) == {"system"}:
                return rendered, as_parts
        if failure:
            raise failure
        role = next(role for role in renderings[0][0] if role != "system")
        raise ValueError(f"{self.origin}: the chat template leaves out the {role}'s message")

    def _run(
        self, roles: Sequence[str], texts: Sequence[str], as_parts: bool, opens_answer: bool
    ) -> str:
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if as_parts else text}
            for role, text in zip(roles, texts, strict=True)
        ]
        try:
            return _compiled(self._text).render(
                self._named_tokens, messages=messages, add_generation_prompt=opens_answer
            )
        except Exception as error:  # a template may raise anything
            raise ValueError(f"{self.origin}: the chat template failed ({error})") from error

    def trims_messages(self, roles: Sequence[str]) -> bool:
        """Return whether it strips the last message's text. Raises if it changes it otherwise.

        Prompts are rendered with markers, so such a change would be lost in silence.
        """
        markers = [MARKER.format(index) for index in range(len(roles))]
        with_markers, as_parts = self._render(roles, markers, opens_answer=True)
        with_text = self._run(roles, [*markers[:-1], _TRIAL_TEXT], as_parts, opens_answer=True)
        for is_trimmed, text in ((False, _TRIAL_TEXT), (True, _TRIAL_TEXT.strip())):
            if _without_digits(with_markers.replace(markers[-1], text)) == _without_digits(
                with_text
            ):
                return is_trimmed
        raise ValueError(
            f"{self.origin}: the chat template changes a message's text, which is not supported"
        )


def _without_digits(text: str) -> str:
    """A template may write the time, which differs between two renderings."""
    return re.sub(r"[0-9]", "", text)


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
