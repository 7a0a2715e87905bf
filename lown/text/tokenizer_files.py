"""A checkpoint's tokenizer files, read as the JSON that the `tokenizers` library builds from.

transformers' own loader is not used. Version 4 fails on the files that version 5 saves, or misses
their chat template, and both renumber added tokens that follow a gap.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lown.checkpoints.files import PROCESSOR_CONFIG, read_json_object, read_optional_json
from lown.errors import check_integer
from lown.paths import existing_file

Json = dict[str, Any]
_MATCHING_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")
_BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}


@dataclass(frozen=True)
class TokenizerFiles:
    """What a folder says about its tokenizer."""

    path: Path  # the file that holds the vocabulary
    description: Json  # as in tokenizer.json, with every added token and whether it is special
    named_tokens: dict[str, str]  # such as "bos_token", for the chat template


def has_vocabulary(folder: Path, split_pattern: str | None) -> bool:
    names = ["tokenizer.json", "vocab.json", "merges.txt"] if split_pattern else ["tokenizer.json"]
    return any((folder / name).exists() for name in names)


def read_tokenizer_files(
    folders: Sequence[Path], control_tokens: Mapping[str, int], split_pattern: str | None
) -> TokenizerFiles:
    """Read the first vocabulary in these folders, with the settings beside it and before it.

    A vocabulary is `tokenizer.json` or, given the regex that splits words, `vocab.json` and
    `merges.txt`.
    """
    place = next(i for i, folder in enumerate(folders) if has_vocabulary(folder, split_pattern))
    folder = folders[place]
    path = folder / "tokenizer.json"
    usual_ids: Mapping[str, int] = {}
    if path.exists() or split_pattern is None:
        description = read_json_object(path)
    else:
        path = folder / "vocab.json"
        description = _byte_level_bpe(folder, split_pattern)
        usual_ids = control_tokens  # these two files list no control token

    listed: list[Json] = []
    named_tokens: dict[str, str] = {}
    special = set(control_tokens)
    for each in folders[: place + 1]:
        config_path = each / "tokenizer_config.json"
        config = read_optional_json(each / "special_tokens_map.json")
        config |= read_optional_json(config_path)
        with explain_unreadable(config_path):
            listed += _listed_tokens(config)
            named_tokens = _named_tokens(config) | named_tokens
            special.update(named_tokens.values(), _other_special_tokens(config))
        listed += _numbered_tokens(each / "added_tokens.json")
    with explain_unreadable(path):
        _spell_merges_as_strings(description["model"])
        _add_tokens(description, listed, special, usual_ids)
    return TokenizerFiles(path, description, named_tokens)


@contextmanager
def explain_unreadable(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # the Rust library raises bare Exceptions
        raise ValueError(f"{path} cannot be read as a tokenizer's file ({error!r})") from error


def _read_text(path: Path) -> str:
    try:
        return existing_file(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: not UTF-8 text ({error})") from error


def _byte_level_bpe(folder: Path, split_pattern: str) -> Json:
    vocabulary = read_json_object(folder / "vocab.json")
    merges = _read_merges(folder / "merges.txt", vocabulary)
    split = {
        "type": "Split",
        "pattern": {"Regex": split_pattern},
        "behavior": "Isolated",
        "invert": False,
    }
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, _BYTE_LEVEL]},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
        "decoder": _BYTE_LEVEL,
    }


def _read_merges(path: Path, vocabulary: Json) -> list[str]:
    merges = []
    for number, line in enumerate(_read_text(path).split("\n"), 1):
        pair = line.split()
        if not pair or (number == 1 and line.startswith("#version")):
            continue
        if len(pair) != 2 or any(token not in vocabulary for token in (*pair, "".join(pair))):
            raise ValueError(f"{path}: line {number} is not a merge of two tokens in vocab.json")
        merges.append(" ".join(pair))
    return merges


def _spell_merges_as_strings(model: Json) -> None:
    """Turn merges like ["a", "b"] into "a b", which the library reads before 0.20 too."""
    merges = model.get("merges") or []
    are_pairs = merges and isinstance(merges[0], list)
    if are_pairs and not any(" " in token for pair in merges for token in pair):
        model["merges"] = [" ".join(pair) for pair in merges]


def _added_token(content: str, index: int, stated: Mapping[str, Any] | None = None) -> Json:
    flags = {flag: bool((stated or {}).get(flag)) for flag in (*_MATCHING_FLAGS, "special")}
    return {"id": index, "content": content, **flags}


def _listed_tokens(config: Json) -> list[Json]:
    listed = config.get("added_tokens_decoder") or {}
    return [_added_token(token["content"], int(index), token) for index, token in listed.items()]


def _numbered_tokens(path: Path) -> list[Json]:
    return [
        _added_token(name, check_integer(f"{path}: the id of {name}", index, 0))
        for name, index in read_optional_json(path).items()
    ]


def _content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _named_tokens(config: Json) -> dict[str, str]:
    named = {key: _content(token) for key, token in config.items() if key.endswith("_token")}
    return {key: token for key, token in named.items() if isinstance(token, str)}


def _other_special_tokens(config: Json) -> Iterator[str]:
    for key in ("additional_special_tokens", "extra_special_tokens"):  # transformers 4, and 5
        tokens = config.get(key) or []
        yield from map(_content, tokens.values() if isinstance(tokens, dict) else tokens)


def read_chat_template(folder: Path) -> str | None:
    """Return a folder's chat template, from whichever file holds one. A processor's comes first."""
    if (folder / "chat_template.jinja").exists():
        return _read_text(folder / "chat_template.jinja")
    for name in ("chat_template.json", PROCESSOR_CONFIG, "tokenizer_config.json"):
        template = read_optional_json(folder / name).get("chat_template")
        with explain_unreadable(folder / name):
            if isinstance(template, list):
                template = {entry["name"]: entry["template"] for entry in template}
            if isinstance(template, dict):
                template = template["default"]
        if template:
            return str(template)
    return None


def _add_tokens(
    description: Json, listed: list[Json], special: set[str], usual_ids: Mapping[str, int]
) -> None:
    """Gather the added tokens of all the files. The first to list a token or an id decides."""
    vocabulary = description["model"]["vocab"]
    ids = vocabulary if isinstance(vocabulary, dict) else {}  # a Unigram model has a list
    taken = set(ids.values())
    candidates = [
        *(description.get("added_tokens") or []),
        *listed,
        *(_added_token(name, ids[name]) for name in sorted(special) if name in ids),
        *(_added_token(name, index) for name, index in usual_ids.items()),
    ]
    added: dict[str, Json] = {}
    for token in candidates:
        name = token["content"]
        if name in added or (name not in ids and token["id"] in taken):
            continue
        # The library renumbers an added token that is not in the vocabulary, closing any gap.
        taken.add(ids.setdefault(name, token["id"]))
        added[name] = token | {"id": ids[name], "special": token["special"] or name in special}
    description["added_tokens"] = list(added.values())
