"""Parquet, Arrow, webdataset and hub data sets, streamed as rows through `datasets`."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lown.errors import check_choice, install_advice, one_line
from lown.files.folders import has_media_suffix
from lown.files.tables import Row, named_fields

_LOADERS_BY_SUFFIX = {
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".tar": "webdataset",
    ".tar.gz": "webdataset",
}
# A folder of pictures with one of these is a data set, whose rows that file lists.
_METADATA_FILES = ("metadata.jsonl", "metadata.csv")
_SAVED_TO_DISK = ("state.json", "dataset_dict.json")
_ROWS_PER_BATCH = 64


@dataclass(frozen=True)
class DataSet:
    """Where a data set is. `name` is how the user gave it."""

    name: str
    folder: Path  # the paths in its rows start here
    loader: str  # a folder, a hub id, or the name of one of the library's formats
    files: tuple[Path, ...] = ()  # for a format


def format_of(path: Path) -> str | None:
    """Return the library's name for a file's format, or None for a file of text."""
    with path.open("rb") as file:
        head = file.read(263)
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):
        return "arrow"
    if head[257:] == b"ustar\0":
        return "webdataset"
    return _format_by_suffix(path)


def _format_by_suffix(path: Path) -> str | None:
    name = path.name.lower()
    return next((loader for end, loader in _LOADERS_BY_SUFFIX.items() if name.endswith(end)), None)


def is_data_set_folder(files: Iterable[Path]) -> bool:
    """Return whether a folder with these files is in one of the library's layouts."""
    return any(_format_by_suffix(file) or file.name in _METADATA_FILES for file in files)


def holds_tables(files: Iterable[Path]) -> bool:
    """Return whether the library could find rows among files that are not pictures."""
    return any(file.suffix.lower() in (".jsonl", ".csv", ".tsv", ".zip") for file in files)


def shards_among(name: str, folder: Path, files: Iterable[Path]) -> DataSet | None:
    """Return the data set whose shards are among the files that a glob matched, if there is one."""
    formats = {file: loader for file in files if (loader := _format_by_suffix(file))}
    loaders = sorted(set(formats.values()))
    if len(loaders) > 1:
        raise ValueError(f"{name}: this matches files of several formats ({', '.join(loaders)})")
    return DataSet(name, folder, loaders[0], tuple(formats)) if loaders else None


def is_hub_id(name: str) -> bool:
    """Return whether a name has the form owner/name, and is not a mistyped path."""
    owner, _, rest = name.partition("/")
    has_form = re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", name) is not None
    has_file_suffix = re.search(r"\.[a-zA-Z]{2,7}$", rest) is not None
    return has_form and not has_file_suffix and not os.path.lexists(owner)


def stream_rows(data_set: DataSet, split: str | None, subset: str | None) -> Iterator[Row]:
    """Yield the rows of one split, with their pictures undecoded. Rows count from 1."""
    try:
        import datasets
    except ImportError:
        raise ValueError(
            f"{data_set.name}: to read this data set, {install_advice('data')}"
        ) from None
    # Otherwise the library reports each opening of a local file to its makers.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    if data_set.files and (split or subset):
        raise ValueError(f"{data_set.name}: only a folder or a hub id has splits and subsets")
    if any(Path(data_set.loader, name).is_file() for name in _SAVED_TO_DISK):
        rows = _saved_rows(data_set, split, subset)
    else:
        rows = _loaded_rows(data_set, split, subset)
    for number, fields in enumerate(rows, 1):
        try:
            yield Row(number, _tidied(fields, data_set.folder))
        except ValueError as error:
            yield Row(number, error)


def _saved_rows(data_set: DataSet, split: str | None, subset: str | None) -> Iterator[dict]:
    """Yield the rows of a folder that `save_to_disk` wrote. Its files are mapped, not read."""
    import datasets

    _choose("subset", subset, ["default"], data_set)
    with _explaining_failures(data_set):
        saved = datasets.load_from_disk(data_set.loader)
    splits = saved if isinstance(saved, datasets.DatasetDict) else {"train": saved}
    chosen = splits[_choose("split", split, splits, data_set)]
    with _explaining_failures(data_set):
        yield from _rows_of(chosen.to_iterable_dataset())


def _loaded_rows(data_set: DataSet, split: str | None, subset: str | None) -> Iterator[dict]:
    import datasets

    if not data_set.files:
        with _explaining_failures(data_set):
            subsets = datasets.get_dataset_config_names(data_set.loader)
        subset = _choose("subset", subset, subsets, data_set)
    patterns = [glob.escape(str(file.absolute())) for file in data_set.files]
    with _explaining_failures(data_set):
        builder = datasets.load_dataset_builder(
            data_set.loader, subset, data_files=patterns or None
        )
    split = _choose("split", split, list(map(str, builder.config.data_files)), data_set)
    files = builder.config.data_files[split]
    with _explaining_failures(data_set):
        if builder.name == "parquet" and all(map(os.path.isfile, files)):
            for batch in _parquet_batches(files):
                yield from _rows_of(batch)
            return
        for fields in _rows_of(builder.as_streaming_dataset(split)):
            yield _with_fetched_picture(fields) if builder.name == "imagefolder" else fields


def _parquet_batches(files: Iterable[str]) -> Iterator[Any]:
    """Yield small data sets. The library's own stream reads far ahead in a large row group."""
    import datasets
    import pyarrow.parquet

    for file in files:
        with pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as parquet:
            for batch in parquet.iter_batches(_ROWS_PER_BATCH, use_threads=False):
                table = pyarrow.Table.from_batches([batch])
                # Given no fingerprint, the library would hash the whole table to make one.
                yield datasets.Dataset(table, fingerprint="batch").to_iterable_dataset()


def _rows_of(stream: Any) -> Iterator[dict]:
    """Yield each row with its pictures as they are stored, and its class labels by name."""
    import datasets

    features = stream.features or {}
    labels = {name: kind for name, kind in features.items() if type(kind) is datasets.ClassLabel}
    for fields in stream.decode(False) if features else stream:
        for name, kind in labels.items():
            is_known = fields[name] is not None and fields[name] >= 0
            fields[name] = kind.int2str(fields[name]) if is_known else None
        yield fields


def _with_fetched_picture(fields: dict) -> dict:
    """Return the row with its picture's bytes, if that is on the hub or inside an archive."""
    from datasets.utils.file_utils import xopen

    cell = fields.get("image") or {}
    if cell.get("bytes") is not None or "://" not in (cell.get("path") or ""):
        return fields
    with xopen(cell["path"], "rb") as file:
        return {**fields, "image": {"bytes": file.read(), "path": None}}


def _tidied(fields: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return a row in the form of a JSON file's."""
    if "__key__" in fields:  # a webdataset's sample
        _refuse_lost_picture(fields)
        if isinstance(fields.get("json"), dict):
            fields = {**fields.pop("json"), **fields}
    return named_fields({name: _plain(value, folder) for name, value in fields.items()})


def _refuse_lost_picture(files: dict[str, Any]) -> None:
    """Refuse a sample of a tar that has no picture with the suffix of the first samples'."""
    suffixes = [suffix for suffix in files if has_media_suffix(f".{suffix}")]
    if suffixes and all(files[suffix] is None for suffix in suffixes):
        raise ValueError(
            f"the sample {files['__key__']} has no .{suffixes[0]} file: the pictures of a tar must "
            "share one suffix"
        )


def _plain(value: Any, folder: Path) -> Any:
    """Return None for a data frame's NaN, and a path for a cell that only names a file."""
    if isinstance(value, list):
        return [_plain(each, folder) for each in value]
    is_cell = isinstance(value, dict) and value.keys() == {"bytes", "path"}
    if is_cell and value["bytes"] is None:
        # The library makes paths absolute, which would tie the records to the folder's place.
        return value["path"] and value["path"].removeprefix(f"{folder.resolve()}{os.sep}")
    is_nan = isinstance(value, float) and value != value
    return None if is_nan else value


def _choose(what: str, given: str | None, known: Collection[str], data_set: DataSet) -> str:
    """Return the split or the subset that was asked for, or the only one."""
    if given is not None:
        return check_choice(what, given, known)
    if len(known) == 1 or "default" in known:
        return "default" if "default" in known else next(iter(known))
    raise ValueError(f"{data_set.name}: give --{what}, which is one of {', '.join(known)}")


@contextmanager
def _explaining_failures(data_set: DataSet) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the libraries' errors have no common base
        is_on_hub = not data_set.files and not Path(data_set.loader).exists()
        problem = "no such file or folder, and the hub gave no data set" if is_on_hub else None
        raise ValueError(
            f"{data_set.name}: {problem or 'the data set cannot be read'} ({one_line(error)})"
        ) from error
