"""A checkpoint's tokenizer and chat template, used so that typed text stays text."""

import functools
import itertools
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import tokenizers

from lown.errors import check_ids, notify
from lown.text.chat import PLACEHOLDER, VISUALS_ROLE, ChatFormat, Turn
from lown.text.templates import MARKER, MARKER_PATTERN, ChatTemplate
from lown.text.tokenizer_files import (
    TokenizerFiles,
    explain_unreadable,
    read_chat_template,
    read_tokenizer_files,
)

_OPENING = PLACEHOLDER - 1  # stands for a placeholder that opens its turn, until it is encoded
_ID_LIMIT = 2**32


class Tokenizer:
    """Text to token ids and back. It is `Model.tokenizer`.

    Args:
        folders: those that hold its files. An earlier one's replace a later one's.
        control_tokens: the family's own, with their usual ids. Only these are hidden from text.
        chat: the family's chat format.
        split_pattern: the regex that splits words, if the files may be vocab.json and merges.txt.
        first_image_id: ids from this one up are an image's codes, and no text.
        template: a chat template that replaces the folders' and the family's.
    """

    def __init__(
        self,
        folders: Path | Sequence[Path],
        control_tokens: Mapping[str, int],
        chat: ChatFormat,
        split_pattern: str | None = None,
        first_image_id: int | None = None,
        template: str | None = None,
    ) -> None:
        folders = [folders] if isinstance(folders, Path) else folders
        files = read_tokenizer_files(folders, control_tokens, split_pattern)
        self._chat = chat
        origin = files.path.parent
        if template is None and not chat.overrides_checkpoint:
            for origin in folders:
                if template := read_chat_template(origin):
                    break
        self._template = ChatTemplate(template or chat.template, files.named_tokens, str(origin))
        self._whole = _build(files)
        self._plain = _build(files)
        self._plain.encode_special_tokens = True  # spell them out like any other text
        self.size = 1 + max(self._whole.get_vocab().values())

        # Every special token, a fine-tune's included. Typed text becomes none of them.
        self.control_ids: dict[str, int] = {}
        unknown = files.description["model"].get("unk_token")
        for added in files.description["added_tokens"]:
            if added["special"] and added["content"] != unknown:
                self.control_ids[added["content"]] = added["id"]
        self._controls = {index: name for name, index in self.control_ids.items()}
        self._absent_controls = [name for name in control_tokens if name not in self.control_ids]

        self._hidden = {index for index, name in self._controls.items() if name in control_tokens}
        if chat.visual_markers:
            self._hidden.update(*chat.visual_markers)
        self._text_id_limit = first_image_id or _ID_LIMIT
        # A trace asks for the pieces of nearly the same response at every step.
        decode = functools.partial(self._whole.decode, skip_special_tokens=False)
        self._decode_window = functools.lru_cache(maxsize=2**14)(decode)

    def token_id(self, name: str) -> int | None:
        return self._whole.token_to_id(name)

    def token_name(self, token_id: int) -> str | None:
        return self._whole.id_to_token(token_id)

    def spell(self, ids: Sequence[int]) -> str:
        """Return the text of a prompt's ids with every token shown, and "<image>" for a visual."""
        texts = []
        for is_visual, run in itertools.groupby(ids, lambda token: token == PLACEHOLDER):
            tokens = list(run)
            text = "<image>" * len(tokens) if is_visual else self._whole.decode(tokens, False)
            texts.append(text)
        return "".join(texts)

    def encode(self, text: str) -> list[int]:
        """Ordinary text: the name of a control token is spelled out."""
        ids = self._plain.encode(_checked(text), add_special_tokens=False).ids
        for index in ids:
            if index in self._controls:
                raise ValueError(
                    f"this tokenizer cannot spell {self._controls[index]} as plain text: remove it"
                )
        return ids

    def encode_with_controls(self, text: str) -> list[int]:
        return self._whole.encode(_checked(text), add_special_tokens=False).ids

    def check_template(self) -> None:
        """Raise if the chat template cannot write a question. Warn if it needs absent tokens."""
        roles = self._opening_roles
        self._trims_messages  # noqa: B018 (it raises for a template that changes the text)
        if problem := self._absent_control(self._template.render(roles)):
            warnings.warn(f"{problem}. Until then it takes only token ids", stacklevel=2)

    @property
    def _opening_roles(self) -> list[str]:
        return ["user"] if self._chat.system_message is None else ["system", "user"]

    @functools.cached_property
    def _trims_messages(self) -> bool:
        return self._template.trims_messages(self._opening_roles)

    def closing_ids(self) -> list[int]:
        """Return the special tokens with which the chat template ends the assistant's message."""
        roles = [*self._opening_roles, "assistant"]
        try:
            rendered = self._template.render(roles, opens_answer=False)
        except ValueError:  # some templates write only a question
            return []
        ending = rendered.rpartition(MARKER.format(len(roles) - 1))[2]
        # Some templates open the next turn even when they are not asked to.
        ending, next_role, _ = ending.partition("assistant")
        ids = [token for token in self.encode_with_controls(ending) if token in self._controls]
        return ids[:-1] if next_role else ids

    def _absent_control(self, rendered: str) -> str | None:
        """Return what is wrong, if the template wrote a token that this tokenizer lacks."""
        for name in self._absent_controls:
            if name in rendered:
                return (
                    f"{self._template.origin}: the chat template needs {name}, which the tokenizer "
                    "lacks; give this model's own as tokenizer= (--tokenizer)"
                )
        return None

    def _render(self, turns: Sequence[Turn]) -> list[str | int]:
        """Return the prompt as runs of text, between the ids of control tokens and placeholders."""
        rendered = self._template.render([turn.role for turn in turns])
        if problem := self._absent_control(rendered):
            raise ValueError(problem)
        written = set(re.findall(MARKER_PATTERN, rendered))
        for index, turn in enumerate(turns):
            is_default = turn.parts == [self._chat.system_message]
            if MARKER.format(index) not in written and not is_default:
                notify("this model's chat template leaves out system messages")

        meanings: dict[str, Sequence[str | int]] = {}
        for name, token_id in self.control_ids.items():
            if name in rendered:
                meanings[name] = [token_id]
        # One pattern finds every turn: an alternative for each would take quadratic time.
        names = map(re.escape, sorted(meanings, key=len, reverse=True))
        markers = "|".join([*names, MARKER_PATTERN])
        for index, turn in enumerate(turns):
            meanings[MARKER.format(index)] = _with_placeholder_ids(turn, self._trims_messages)

        runs: list[str | int] = []
        for text in re.split(f"({markers})", rendered):
            for piece in meanings.get(text, [text]):
                if isinstance(piece, str) and runs and isinstance(runs[-1], str):
                    runs[-1] += piece
                else:
                    runs.append(piece)
        return runs

    def encode_chat(self, turns: Sequence[Turn]) -> list[int]:
        ids: list[int] = []
        if self._chat.visual_markers and turns[0].role == VISUALS_ROLE:
            before, after = self._chat.visual_markers
            ids = [*before, PLACEHOLDER, *after] * len(turns[0].parts)
            turns = turns[1:]
        follows_opening = False
        for run in self._render(turns):
            if isinstance(run, int):
                follows_opening = run == _OPENING
                ids.append(PLACEHOLDER if follows_opening else run)
                continue
            tokens = self.encode(run)
            # A tokenizer that skips whitespace has no token for the separator, and so loses none.
            if follows_opening and self._chat.drops_separators and self.encode(run[:1]):
                tokens = tokens[1:]
            ids += tokens
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """The text of a list, an array or a tensor of ids, less the family's control tokens."""
        ids = check_ids("ids", ids, highest=_ID_LIMIT - 1)
        shown = [i for i in ids if i < self._text_id_limit and i not in self._hidden]
        return self._whole.decode(shown, skip_special_tokens=False)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """What each token adds to the text. A character split over tokens goes to the last."""
        pieces = [""] * len(ids)
        # Hidden tokens are left out first, or a run of masks would be decoded again at each.
        places = [p for p, i in enumerate(ids) if i < self._text_id_limit and i not in self._hidden]
        visible = tuple(int(ids[place]) for place in places)
        context = shown = 0
        for end, place in enumerate(places, 1):
            before = self._decode_window(visible[context:shown])
            after = self._decode_window(visible[context:end])
            if len(after) > len(before) and (not after.endswith("\ufffd") or end == len(places)):
                pieces[place] = after[len(before) :]
                context, shown = shown, end
        return pieces


def _build(files: TokenizerFiles) -> tokenizers.Tokenizer:
    with explain_unreadable(files.path):
        built = tokenizers.Tokenizer.from_str(json.dumps(files.description))
    # An older library skips this setting, and would split some words differently.
    ignores_merges = files.description["model"].get("ignore_merges")
    if ignores_merges and not hasattr(built.model, "ignore_merges"):
        raise ValueError(f"{files.path} sets ignore_merges, which needs tokenizers 0.19.1 or later")
    built.no_truncation()
    built.no_padding()
    return built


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


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise ValueError(f"text must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"the text is not valid Unicode at character {error.start}; use UTF-8"
        ) from None
    return text
