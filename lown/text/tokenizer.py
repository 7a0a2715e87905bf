"""A checkpoint's tokenizer and chat template, used so that typed text stays text."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import tokenizers

from lown.errors import check_ids
from lown.text.chat import PLACEHOLDER, VISUALS_ROLE, ChatFormat, Turn
from lown.text.templates import render_chat
from lown.text.tokenizer_files import TokenizerFiles, explain_unreadable, read_tokenizer_files

_CONTENT = "\ue000{}\ue001"  # stands for a turn's content while the template is rendered
_OPENING = PLACEHOLDER - 1  # stands for a placeholder that opens its turn, until it is encoded
_ID_LIMIT = 2**32


class Tokenizer:
    """Text to token ids and back. It is `Model.tokenizer`.

    Args:
        folder: the checkpoint's.
        control_tokens: the family's own, with their usual ids. Only these are hidden from text.
        chat: the family's chat format.
        split_pattern: the regex that splits words, if the files may be vocab.json and merges.txt.
        first_image_id: ids from this one up are an image's codes, and no text.
    """

    def __init__(
        self,
        folder: Path,
        control_tokens: Mapping[str, int],
        chat: ChatFormat,
        split_pattern: str | None = None,
        first_image_id: int | None = None,
    ) -> None:
        files = read_tokenizer_files(folder, control_tokens, split_pattern)
        self._folder = folder
        self._chat = chat
        self._named_tokens = files.named_tokens
        self._template = chat.template
        if files.chat_template and not chat.overrides_checkpoint:
            self._template = files.chat_template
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

    def _render(self, turns: Sequence[Turn]) -> list[str | int]:
        """The prompt as runs of text, between the ids of control tokens and placeholders."""
        messages = [
            {"role": turn.role, "content": _CONTENT.format(i)} for i, turn in enumerate(turns)
        ]
        try:
            rendered = render_chat(self._template, messages, self._named_tokens)
        except Exception as error:  # a template may raise anything
            raise ValueError(f"{self._folder}: the chat template failed ({error})") from error
        for name in self._absent_controls:
            if name in rendered:
                raise ValueError(
                    f"{self._folder}: the chat template needs {name}, which the tokenizer lacks; "
                    "use this model's own tokenizer"
                )

        meanings: dict[str, Sequence[str | int]] = {}
        for name, token_id in self.control_ids.items():
            if name in rendered:
                meanings[name] = [token_id]
        # One pattern finds every turn: an alternative for each would take quadratic time.
        names = map(re.escape, sorted(meanings, key=len, reverse=True))
        markers = "|".join([*names, _CONTENT.format("[0-9]+")])
        for index, turn in enumerate(turns):
            meanings[_CONTENT.format(index)] = _with_placeholder_ids(turn)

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


def _with_placeholder_ids(turn: Turn) -> list[str | int]:
    pieces: list[str | int] = []
    for index, part in enumerate(turn.parts):
        if part is not None:
            pieces.append(part)
        elif index < 2 * turn.opening:  # texts and placeholders alternate
            pieces.append(_OPENING)
        else:
            pieces.append(PLACEHOLDER)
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
