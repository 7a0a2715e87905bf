"""A checkpoint's tokenizer and chat template, used so that typed text stays text."""

import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from lown.errors import check_ids
from lown.text.chat import PLACEHOLDER, ChatFormat, Turn

_CONTENT = "\ue000{}\ue001"  # stands for a turn's content while the template is rendered
_OPENING = PLACEHOLDER - 1  # stands for a placeholder that opens its turn, until it is encoded


class Tokenizer:
    """Text to token ids and back. It is `Model.tokenizer`."""

    def __init__(self, folder: Path, control_tokens: Collection[str], chat: ChatFormat) -> None:
        import tokenizers
        from transformers import PreTrainedTokenizerFast

        self._chat = chat
        self._path = folder / "tokenizer.json"
        try:
            # The class directly: the automatic one would follow the config's `auto_map`.
            self._fast = PreTrainedTokenizerFast.from_pretrained(str(folder))
        except Exception as error:  # the Rust library raises bare Exceptions
            raise ValueError(
                f"{self._path} or tokenizer_config.json cannot be read ({error})"
            ) from error
        self._whole = self._fast.backend_tokenizer
        self._whole.no_truncation()
        self._whole.no_padding()

        description = json.loads(self._whole.to_str())
        for added in description["added_tokens"]:
            added["special"] |= added["content"] in control_tokens
        unknown = description["model"].get("unk_token")
        special = [added for added in description["added_tokens"] if added["special"]]
        self.control_ids: dict[str, int] = {
            a["content"]: a["id"] for a in special if a["content"] != unknown
        }
        self._controls = {index: name for name, index in self.control_ids.items()}
        self._plain = tokenizers.Tokenizer.from_str(json.dumps(description))
        self._plain.encode_special_tokens = True  # spell them out like any other text
        self.size = 1 + max(self._whole.get_vocab().values())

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
            template = self._fast.chat_template or self._chat.template
            rendered = self._fast.apply_chat_template(
                messages, chat_template=template, tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # a template may raise anything
            raise ValueError(f"{self._path.parent}: the chat template failed ({error})") from error

        meanings: dict[str, Sequence[str | int]] = {}
        for name, token_id in self.control_ids.items():
            if name in rendered:
                meanings[name] = [token_id]
        for index, turn in enumerate(turns):
            meanings[_CONTENT.format(index)] = _with_placeholder_ids(turn)
        markers = "|".join(map(re.escape, sorted(meanings, key=len, reverse=True)))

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
        """The text of a list, an array or a tensor of ids, without control tokens."""
        shown = [i for i in check_ids("ids", ids, highest=2**32 - 1) if i not in self._controls]
        return self._whole.decode(shown, skip_special_tokens=False)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """What each token adds to the text. A character split over tokens goes to the last."""
        pieces, context, shown = [], 0, 0
        for end in range(1, len(ids) + 1):
            before, after = self.decode(ids[context:shown]), self.decode(ids[context:end])
            if len(after) > len(before) and (not after.endswith("\ufffd") or end == len(ids)):
                pieces.append(after[len(before) :])
                context, shown = shown, end
            else:
                pieces.append("")
        return pieces


def _with_placeholder_ids(turn: Turn) -> list[str | int]:
    pieces: list[str | int] = []
    for index, part in enumerate(turn.parts):
        if part is not None:
            pieces.append(part)
        elif turn.parts[:index].count(None) < turn.opening:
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
