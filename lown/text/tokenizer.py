"""A checkpoint's tokenizer, used so that typed text never becomes a control token."""

import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import tokenizers

from lown.errors import check_ids
from lown.text.chat import PLACEHOLDER, ChatFormat, Turn
from lown.text.chat_encoder import ChatEncoder
from lown.text.templates import ChatTemplate
from lown.text.tokenizer_files import (
    TokenizerFiles,
    explain_unreadable,
    read_chat_template,
    read_tokenizer_files,
)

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
        self._with_controls = _build(files)
        self._text_only = _build(files)
        self._text_only.encode_special_tokens = True  # spell them out like any other text
        self.size = 1 + max(self._with_controls.get_vocab().values())

        # Every special token, a fine-tune's included. Typed text becomes none of them.
        self.control_ids: dict[str, int] = {}
        unknown = files.description["model"].get("unk_token")
        for added in files.description["added_tokens"]:
            if added["special"] and added["content"] != unknown:
                self.control_ids[added["content"]] = added["id"]
        self._control_names = {index: name for name, index in self.control_ids.items()}

        origin = files.path.parent
        if template is None and not chat.overrides_checkpoint:
            template, origin = _first_template(folders) or (None, origin)
        roles = ["user"] if chat.system_message is None else ["system", "user"]
        self.chat_encoder = ChatEncoder(
            ChatTemplate(template or chat.template, files.named_tokens, str(origin), roles),
            chat,
            self.encode,
            self.control_ids,
            absent_controls=[name for name in control_tokens if name not in self.control_ids],
        )

        self.hidden_ids = {
            index for index, name in self._control_names.items() if name in control_tokens
        }
        if chat.visual_markers:
            self.hidden_ids.update(*chat.visual_markers)
        self._text_id_limit = first_image_id or _ID_LIMIT
        # A trace asks for the pieces of nearly the same response at every step.
        decode = functools.partial(self._with_controls.decode, skip_special_tokens=False)
        self._decode_window = functools.lru_cache(maxsize=2**14)(decode)

    @property
    def backend_tokenizer(self) -> tokenizers.Tokenizer:
        """The library's own tokenizer, under the name that transformers gives it."""
        return self._with_controls

    def token_id(self, name: str) -> int | None:
        return self._with_controls.token_to_id(name)

    def token_name(self, token_id: int) -> str | None:
        return self._with_controls.id_to_token(token_id)

    def spell(self, ids: Sequence[int]) -> str:
        """Return the text of a prompt's ids with every token shown, and "<image>" for a visual."""
        texts = []
        for is_visual, run in itertools.groupby(ids, lambda token: token == PLACEHOLDER):
            tokens = list(run)
            text = (
                "<image>" * len(tokens) if is_visual else self._with_controls.decode(tokens, False)
            )
            texts.append(text)
        return "".join(texts)

    def encode(self, text: str) -> list[int]:
        """Return the ids of ordinary text, in which a control token's name is spelled out."""
        ids = self._text_only.encode(_checked(text), add_special_tokens=False).ids
        for index in ids:
            if name := self._control_names.get(index):
                raise ValueError(f"this tokenizer cannot spell {name} as plain text: remove it")
        return ids

    def encode_with_controls(self, text: str) -> list[int]:
        return self._with_controls.encode(_checked(text), add_special_tokens=False).ids

    def encode_chat(self, turns: Sequence[Turn]) -> list[int]:
        """Return a conversation's ids, with `PLACEHOLDER` for each visual."""
        return self.chat_encoder.encode(turns)

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of a list, array or tensor of ids, less the family's control tokens."""
        ids = check_ids("ids", ids, highest=_ID_LIMIT - 1)
        shown = [i for i in ids if i < self._text_id_limit and i not in self.hidden_ids]
        return self._with_controls.decode(shown, skip_special_tokens=False)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Return what each token adds to the text. A split character goes to its last token."""
        pieces = [""] * len(ids)
        # Hidden tokens are left out first, or a run of masks would be decoded again at each.
        places = [
            p for p, i in enumerate(ids) if i < self._text_id_limit and i not in self.hidden_ids
        ]
        visible = tuple(int(ids[place]) for place in places)
        context = shown = 0
        for end, place in enumerate(places, 1):
            before = self._decode_window(visible[context:shown])
            after = self._decode_window(visible[context:end])
            if len(after) > len(before) and (not after.endswith("\ufffd") or end == len(places)):
                pieces[place] = after[len(before) :]
                context, shown = shown, end
        return pieces


def _first_template(folders: Sequence[Path]) -> tuple[str, Path] | None:
    """Return the first chat template in these folders, with its folder."""
    for folder in folders:
        if template := read_chat_template(folder):
            return template, folder
    return None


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
