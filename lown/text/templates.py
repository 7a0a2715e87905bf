"""Chat templates: Jinja in a sandbox, with the settings and helpers that transformers gives it.

transformers' own renderer is not used, since 4.39 lacks tags and helpers that later templates use.
"""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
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
Content = Callable[[str], object]  # makes a message's content from its text


class ChatTemplate:
    """A template, rendered with `MARKER` for each message's text.

    Args:
        source: the template, in Jinja.
        named_tokens: its variables, such as `bos_token`.
        origin: names it in errors.
        question_roles: the roles of the shortest conversation, on which it is tried.
    """

    def __init__(
        self,
        source: str,
        named_tokens: Mapping[str, str],
        origin: str,
        question_roles: Sequence[str],
    ) -> None:
        self._source = source
        self._named_tokens = named_tokens
        self.origin = origin
        self.question_roles = question_roles

    def render(self, roles: Sequence[str], opens_answer: bool = True) -> str:
        """Return a conversation, and then the opening of the assistant's turn.

        Raises if the template leaves out any message but a system message.
        """
        return self._render(roles, opens_answer)[0]

    def _render(self, roles: Sequence[str], opens_answer: bool) -> tuple[str, Content]:
        """Return the conversation, and the form of content that the template took."""
        markers = _markers(roles)
        without_system = None
        errors = []
        # A tokenizer's template takes a message's content as text, and a processor's as parts.
        for form in (_as_text, _as_parts):
            try:
                rendered = self._run(roles, [form(marker) for marker in markers], opens_answer)
            except ValueError as error:
                errors.append(error)
                continue
            written = set(re.findall(MARKER_PATTERN, rendered))
            dropped = {
                role for role, text in zip(roles, markers, strict=True) if text not in written
            }
            if not dropped:
                return rendered, form
            if dropped == {"system"}:
                without_system = without_system or (rendered, form)
            else:
                role = min(dropped - {"system"})
                errors.append(self._error(f"leaves out the {role}'s message"))
        if without_system:
            return without_system
        raise errors[0]

    def _run(self, roles: Sequence[str], contents: Sequence[object], opens_answer: bool) -> str:
        messages = [
            {"role": role, "content": content}
            for role, content in zip(roles, contents, strict=True)
        ]
        try:
            return _compiled(self._source).render(
                self._named_tokens, messages=messages, add_generation_prompt=opens_answer
            )
        except Exception as error:  # a template may raise anything
            raise self._error(f"failed ({error})") from error

    def _error(self, what_it_does: str) -> ValueError:
        return ValueError(f"{self.origin}: the chat template {what_it_does}")

    def trims_messages(self) -> bool:
        """Return whether it strips a question's text. Raises if it changes the text otherwise.

        Prompts are rendered with markers, so such a change would be lost in silence.
        """
        roles = self.question_roles
        *earlier, marker = _markers(roles)
        with_marker, form = self._render(roles, opens_answer=True)
        contents = [form(text) for text in (*earlier, _TRIAL_TEXT)]
        with_text = _without_digits(self._run(roles, contents, opens_answer=True))
        if with_text == _without_digits(with_marker.replace(marker, _TRIAL_TEXT)):
            return False
        if with_text == _without_digits(with_marker.replace(marker, _TRIAL_TEXT.strip())):
            return True
        raise self._error("changes a message's text, which is not supported")

    def answer_ending(self) -> str:
        """Return what it writes after the assistant's message, or "" if it writes no answer."""
        roles = [*self.question_roles, "assistant"]
        try:
            rendered = self.render(roles, opens_answer=False)
        except ValueError:
            return ""
        return rendered.rpartition(_markers(roles)[-1])[2]

    def image_text(self) -> str:
        """Return what it writes for an image before a question, or "" if it knows no images."""
        roles = self.question_roles
        contents = [_as_parts(marker) for marker in _markers(roles)]
        try:
            plain = self._run(roles, contents, opens_answer=True)
            contents[-1].insert(0, {"type": "image"})
            with_image = self._run(roles, contents, opens_answer=True)
        except ValueError:
            return ""
        if _without_digits(plain) != _without_digits(self.render(roles)):
            return ""  # it printed the list of parts as if it were text
        before, _, after = plain.partition(_markers(roles)[-1])
        return re.sub(MARKER_PATTERN, "", with_image.removeprefix(before).removesuffix(after))


def _markers(roles: Sequence[str]) -> list[str]:
    return [MARKER.format(index) for index in range(len(roles))]


def _as_text(text: str) -> str:
    return text


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _without_digits(text: str) -> str:
    """Drop the digits, since a template may write the time, which changes between renderings."""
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
