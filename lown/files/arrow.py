"""Parquet and Arrow files as rows, with their pictures undecoded. They need the `data` extra."""

import json
from collections.abc import Iterator
from types import ModuleType
from typing import IO, Any

import numpy as np

from lown.errors import install_advice
from lown.files.choices import ClassName
from lown.files.tables import TableRow, named_cells

ARROW_SUFFIXES = (".parquet", ".arrow")
_ROWS_PER_BATCH = 64


def import_datasets() -> ModuleType:
    try:
        import datasets
    except ImportError:
        raise ValueError(f"to read this data set, {install_advice('data')}") from None
    # Otherwise the library reports each opening of a local folder to its makers.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    return datasets


def arrow_rows(file: IO[bytes], name: str) -> Iterator[TableRow]:
    datasets = import_datasets()
    number = 0
    for batch in _batches(file, name):
        features = datasets.Features.from_arrow_schema(batch.schema)
        for start in range(0, len(batch), _ROWS_PER_BATCH):
            for cells in batch.slice(start, _ROWS_PER_BATCH).to_pylist():
                number += 1
                yield TableRow(number, named_cells(_plain(cells, features)))


def _batches(file: IO[bytes], name: str) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    if name.lower().endswith(".parquet"):
        # By default, the library would read far ahead in a large row group.
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        return parquet.iter_batches(_ROWS_PER_BATCH, use_threads=False)
    try:  # Arrow's two layouts share one suffix
        reader = pyarrow.ipc.open_file(file)
    except pyarrow.ArrowInvalid:
        file.seek(0)
        return pyarrow.ipc.open_stream(file)
    return map(reader.get_batch, range(reader.num_record_batches))


def _plain(value: Any, feature: Any) -> Any:
    """Return a value as a JSON file would hold it. `feature` is its type in `datasets`."""
    kind = type(feature).__name__
    if value is None:
        return None
    if isinstance(value, list):
        return [_plain(each, getattr(feature, "feature", None)) for each in value]
    if isinstance(value, dict):
        if value.keys() == {"bytes", "path"}:
            return value["path"] if value["bytes"] is None else value
        features = feature if isinstance(feature, dict) else {}
        return {name: _plain(each, features.get(name)) for name, each in value.items()}
    if kind == "ClassLabel":
        if value < 0:  # a hidden label
            return None
        name = feature.int2str(value)
        return name if name == str(value) else ClassName(name)
    if kind == "Json":
        return json.loads(value)
    if kind == "Value" and feature.dtype in ("float16", "float32"):
        return float(str(np.dtype(feature.dtype).type(value)))  # 0.1, and not 0.10000000149
    return value
