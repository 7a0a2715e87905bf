"""Which files hold the rows of a data set's folder or hub id."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePath
from typing import TypeVar

from lown.errors import check_choice
from lown.files.arrow import import_datasets
from lown.files.folders import Listing, has_media_suffix
from lown.files.table_file import BINARY_SUFFIXES, naming_failures
from lown.files.tables import JSON_SUFFIXES

_TABLE_SUFFIXES = (*BINARY_SUFFIXES, *JSON_SUFFIXES, ".csv", ".tsv")
_SAVED_TO_DISK = ("state.json", "dataset_dict.json")
_NOT_TABLES = ("config.json", "dataset_info.json", "dataset_infos.json")
# The words by which the hub's layout puts a file or a folder in a split.
_SPLIT_OF = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_FILES_SHOWN = 10
T = TypeVar("T")


def is_hub_id(name: str) -> bool:
    """Return whether a name has the form owner/name, and is not a mistyped path."""
    owner, _, rest = name.partition("/")
    has_form = re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", name) is not None
    has_file_suffix = re.search(r"\.[a-zA-Z]{2,7}$", rest) is not None
    return has_form and not has_file_suffix and not os.path.lexists(owner)


def tables_among(files: Iterable[str | Path]) -> list[str]:
    return [
        str(file)
        for file in files
        if str(file).lower().endswith(_TABLE_SUFFIXES) and PurePath(file).name not in _NOT_TABLES
    ]


def folder_files(listing: Listing, split: str | None, subset: str | None) -> list[str]:
    """Return the files of one split of a folder."""
    from huggingface_hub import DatasetCard

    folder = listing.folder
    card = folder / "README.md"
    with naming_failures(str(folder)):
        if card.is_file() and DatasetCard.load(card, ignore_metadata_errors=True).data.get(
            "configs"
        ):
            return _declared_files(str(folder.absolute()), split, subset)
        check_choice("subset", subset or "default", ["default"])
        if any((folder / name).is_file() for name in _SAVED_TO_DISK):
            saved = import_datasets().load_from_disk(str(folder))
            chosen = _choose_split(saved if isinstance(saved, dict) else {"train": saved}, split)
            return [file["filename"] for file in chosen.cache_files]
        pictures = [folder / name for name in listing.names]
        splits = _splits_by_name(folder, files_with_rows([*listing.other_files, *pictures]))
        return _choose_split(
            splits, split if split in splits else _SPLIT_OF.get(split or "", split)
        )


def hub_files(name: str, split: str | None, subset: str | None) -> list[str]:
    """Return the addresses of one split's files. Offline, these are the cache's files."""
    with naming_failures(f"the hub's data set {name}"):
        return _declared_files(name, split, subset)


def _declared_files(name: str, split: str | None, subset: str | None) -> list[str]:
    """Return the files that `datasets` finds for a split, as a card declares them."""
    datasets = import_datasets()
    if subset is None and datasets.get_dataset_default_config_name(name) is None:
        subsets = datasets.get_dataset_config_names(name)
        raise ValueError(f"give --subset, which is one of {', '.join(subsets)}")
    builder = datasets.load_dataset_builder(name, subset)
    if builder.config.data_files is None:  # the hub is out of reach, and the cache has it
        cached = _choose_split(builder.as_dataset(), split)
        return [file["filename"] for file in cached.cache_files]
    return files_with_rows(_choose_split(builder.config.data_files, split))


def files_with_rows(files: Collection[str | Path]) -> list[str]:
    """Return the pictures' `metadata` files, or else the tables, or else the pictures."""
    tables = tables_among(files)
    pictures = [str(file) for file in files if has_media_suffix(str(file))]
    metadata = [table for table in tables if PurePath(table).stem == "metadata"]
    if pictures and metadata:
        tables = metadata
    if len({PurePath(table).suffix.lower() for table in tables}) > 1:
        raise ValueError(f"there are tables of several formats: {_choose_among(tables)}")
    if not tables and not pictures:
        raise ValueError(
            f"it has no picture, and no file that ends in {', '.join(_TABLE_SUFFIXES)}"
        )
    return tables or pictures


def _splits_by_name(folder: Path, files: list[str]) -> dict[str, list[str]]:
    """Return the files by the split that their paths name. If none does, all are `train`."""
    splits = defaultdict(list)
    for file in files:
        path = Path(file).relative_to(folder).as_posix()
        shard = re.fullmatch(r"data/(\w+)-\d{5}-of-\d{5}.*", path)
        words = [_SPLIT_OF[word] for word in re.findall("[a-zA-Z]+", path) if word in _SPLIT_OF]
        splits[shard[1] if shard else next(iter(words), "")].append(file)
    if "" not in splits:
        return splits
    if len(splits) > 1:
        raise ValueError(f"only some of its files are named for a split: {_choose_among(files)}")
    return {"train": files}


def _choose_among(files: list[str]) -> str:
    shown = ", ".join(files[:_FILES_SHOWN]) + (" and more" if len(files) > _FILES_SHOWN else "")
    return f"{shown}. Name the one to read, or several with a glob in quotes"


def _choose_split(splits: Mapping[str, T], given: str | None) -> T:
    if given is None and len(splits) > 1:
        raise ValueError(f"give --split, which is one of {', '.join(map(str, splits))}")
    return splits[check_choice("split", given or next(iter(splits)), splits)]
