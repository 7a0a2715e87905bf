"""A prompt as turns of text and placeholders. Typed text never becomes a placeholder."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lown.errors import notify
from lown.text.messages import Conversation, Message, parse_messages

PLACEHOLDER = -200  # stands in token ids for an image or a video; it is no token
VISUALS_ROLE = "visuals"  # marks the turn whose placeholders precede a conversation


@dataclass(frozen=True)
class ChatFormat:
    """How a family lays out a conversation."""

    template: str  # in Jinja, for a checkpoint that ships none
    system_message: str | None  # unless the messages have their own
    # The text between the placeholders that open a turn, and after the last of them.
    between_visuals: str
    after_visuals: str
    # LLaVA's inference takes the token after each placeholder for a BOS, and drops it. That is
    # followed for these two separators, but not where it would lose a word.
    drops_separators: bool = False
    strips_messages: bool = True  # removes their outer whitespace
    overrides_checkpoint: bool = False  # `template` is used even if the checkpoint ships one
    # The ids before and after each visual, for a family whose visuals precede the conversation.
    visual_markers: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    # What the family's own programs take for a placeholder. Here it is text, and draws a warning.
    typed_placeholders: tuple[str, ...] = ("<image>",)


@dataclass
class Turn:
    """One message."""

    role: str
    parts: list[str | None]  # None is a placeholder
    opening: int = 0  # how many placeholders open it


def make_turns(
    prompt: str | Sequence[Mapping] | Conversation,
    visuals: int,
    chat: ChatFormat,
    preface: str = "",
) -> list[Turn]:
    """Return a prompt's turns. Visuals that no message places open the first user turn.

    `preface` is text that follows the placeholders that open a turn.
    """
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    conversation = prompt if isinstance(prompt, Conversation) else parse_messages(prompt)
    for notice in conversation.notices:
        notify(notice)
    turns = [_as_turn(message) for message in conversation.messages]
    if turns[-1].role != "user":
        raise ValueError(
            "the last chat message must be the user's; use `draft` to start the answer"
        )
    _warn_of_typed_placeholders(turns, chat)
    if not any(None in turn.parts for turn in turns):
        first_question = next(turn for turn in turns if turn.role == "user")
        first_question.parts[:0] = [None] * visuals
    if preface and not any(turn.parts[:1] == [None] for turn in turns):
        raise ValueError("time_instruction needs the video to open its message")
    if turns[0].role != "system" and chat.system_message is not None:
        turns.insert(0, Turn("system", [chat.system_message]))
    if chat.visual_markers:
        return _with_visuals_first(turns, chat)
    return [_lay_out(turn, chat, preface) for turn in turns]


def _warn_of_typed_placeholders(turns: Sequence[Turn], chat: ChatFormat) -> None:
    texts = [part for turn in turns for part in turn.parts if part]
    for typed in chat.typed_placeholders:
        if any(typed in text for text in texts):
            notify(
                f"{typed} in a prompt is read as plain text, and marks no image: leave it out, "
                'or place an image with {"type": "image"} in a chat message'
            )


def _with_visuals_first(turns: Sequence[Turn], chat: ChatFormat) -> list[Turn]:
    """Return the turns with every placeholder moved to a turn before all the others."""
    placeholders = sum(turn.parts.count(None) for turn in turns)
    laid_out = [Turn(VISUALS_ROLE, [None] * placeholders)]
    for turn in turns:
        text = Turn(turn.role, [part for part in turn.parts if part is not None])
        laid_out.append(_lay_out(text, chat, preface=""))
    return laid_out


def _as_turn(message: Message) -> Turn:
    return Turn(message.role, [part if isinstance(part, str) else None for part in message.parts])


def _lay_out(turn: Turn, chat: ChatFormat, preface: str) -> Turn:
    """Return a turn with its texts joined, and separators after its opening placeholders."""
    opening = len(list(itertools.takewhile(lambda part: part is None, turn.parts)))
    texts = [""]  # the text before, between and after the placeholders
    if opening:
        texts += [chat.between_visuals] * (opening - 1)
        texts.append(chat.after_visuals + preface)
    for part in turn.parts[opening:]:
        if part is None:
            texts.append("")
        else:
            texts[-1] += part
    if chat.strips_messages:
        texts[0] = texts[0].lstrip()
        texts[-1] = texts[-1].rstrip()
    parts: list[str | None] = [texts[0]]
    for text in texts[1:]:
        parts += [None, text]
    return Turn(turn.role, parts, opening)
