"""From a conversation's turns to token ids, through a chat template. Typed text stays text."""

import functools
import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence

from lown.text.chat import PLACEHOLDER, VISUALS_ROLE, ChatFormat, Turn
from lown.text.templates import MARKER, MARKER_PATTERN, ChatTemplate

_OPENING = PLACEHOLDER - 1  # stands for a placeholder that opens its turn, until it is encoded
_AFTER_SYSTEM_TEXT = "\n\n"  # where it opens the user's message


class ChatEncoder:
    """Lays out prompts for one tokenizer.

    Args:
        encode: returns the ids of ordinary text, with no control token among them.
        control_ids: the id of each special token that the template may write.
        absent_controls: the family's control tokens that the tokenizer lacks.
    """

    def __init__(
        self,
        template: ChatTemplate,
        chat: ChatFormat,
        encode: Callable[[str], list[int]],
        control_ids: Mapping[str, int],
        absent_controls: Collection[str],
    ) -> None:
        self._template = template
        self._chat = chat
        self._encode = encode
        self._control_ids = control_ids
        self._absent_controls = absent_controls
        self._trims_messages = functools.cache(template.trims_messages)

    def check(self) -> None:
        """Raise if the template cannot be followed, and warn if it needs another tokenizer."""
        template = self._template
        self._trims_messages()
        if problem := self._absent_control(template.render(template.question_roles)):
            warnings.warn(f"{problem}. Until then it takes only token ids", stacklevel=2)
        image_text = template.image_text().strip()
        if image_text and image_text not in self._chat.typed_placeholders:
            raise ValueError(
                f"{template.origin}: the chat template writes an image as {image_text[:100]!r}, "
                "but images can be placed only as the family's own code places them"
            )

    def closing_ids(self) -> list[int]:
        """Return the special tokens with which the template ends the assistant's message."""
        # Some templates open the next turn even when they are not asked to.
        ending, next_role, _ = self._template.answer_ending().partition("assistant")
        ids = [self._control_ids[text] for text in self._split(ending) if text in self._control_ids]
        return ids[:-1] if next_role else ids

    def encode(self, turns: Sequence[Turn]) -> list[int]:
        """Return a prompt's ids, with `PLACEHOLDER` for each visual."""
        ids: list[int] = []
        if self._chat.visual_markers and turns[0].role == VISUALS_ROLE:
            before, after = self._chat.visual_markers
            ids = [*before, PLACEHOLDER, *after] * len(turns[0].parts)
            turns = turns[1:]
        follows_opening = False
        encode = functools.cache(self._encode)  # every turn repeats the template's own text
        for run in self._runs(turns):
            if isinstance(run, int):
                follows_opening = run == _OPENING
                ids.append(PLACEHOLDER if follows_opening else run)
                continue
            tokens = encode(run)
            # A tokenizer that skips whitespace has no token for the separator, and so loses none.
            if follows_opening and self._chat.drops_separators and self._encode(run[:1]):
                tokens = tokens[1:]
            ids += tokens
        return ids

    def _runs(self, turns: Sequence[Turn]) -> list[str | int]:
        """Return the prompt as runs of text, between the ids of control tokens and placeholders."""
        rendered = self._template.render([turn.role for turn in turns])
        if problem := self._absent_control(rendered):
            raise ValueError(problem)
        texts = self._split(rendered)
        written = set(texts)

        meanings: dict[str, Sequence[str | int]] = {}
        for name in written & self._control_ids.keys():
            meanings[name] = [self._control_ids[name]]
        # Only a system message can have been left out. It then opens the first user message.
        left_out: list[str | int] = []
        for index, turn in enumerate(turns):
            marker = MARKER.format(index)
            meanings[marker] = _with_placeholder_ids(turn, self._trims_messages())
            is_familys_own_or_empty = turn.parts in ([self._chat.system_message], [""])
            if marker not in written and not is_familys_own_or_empty:
                left_out += [*meanings[marker], _AFTER_SYSTEM_TEXT]
        first_question = MARKER.format([turn.role for turn in turns].index("user"))
        meanings[first_question] = [*left_out, *meanings[first_question]]

        runs: list[str | int] = []
        for text in texts:
            for piece in meanings.get(text, [text]):
                if isinstance(piece, str) and runs and isinstance(runs[-1], str):
                    runs[-1] += piece
                else:
                    runs.append(piece)
        return runs

    def _split(self, rendered: str) -> list[str]:
        """Return the rendered text in pieces, with each control token and marker on its own."""
        names = sorted((name for name in self._control_ids if name in rendered), key=len)
        # One pattern finds every turn: an alternative for each would take quadratic time.
        alternatives = [*map(re.escape, reversed(names)), MARKER_PATTERN]
        return re.split(f"({'|'.join(alternatives)})", rendered)

    def _absent_control(self, rendered: str) -> str | None:
        """Return what is wrong, if the template wrote a token that the tokenizer lacks."""
        for name in self._absent_controls:
            if name in rendered:
                return (
                    f"{self._template.origin}: the chat template needs {name}, which the tokenizer "
                    "lacks; give this model's own as tokenizer= (--tokenizer)"
                )
        return None


def _with_placeholder_ids(turn: Turn, trim: bool) -> list[str | int]:
    pieces: list[str | int] = []
    for index, part in enumerate(turn.parts):
        if part is not None:
            pieces.append(part)
        elif index < 2 * turn.opening:  # texts and placeholders alternate
            pieces.append(_OPENING)
        else:
            pieces.append(PLACEHOLDER)
    if trim and isinstance(pieces[0], str):
        pieces[0] = pieces[0].lstrip()
    if trim and isinstance(pieces[-1], str):
        pieces[-1] = pieces[-1].rstrip()
    return pieces
