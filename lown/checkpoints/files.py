"""The files of a model's folder: JSON, and safetensors read a piece at a time."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from lown.paths import existing_file

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"
# MMaDA's image tokenizer uses the second name.
SINGLE_FILES = (WEIGHTS, "pytorch_model.safetensors")
TOKENIZER = "tokenizer.json"
PROCESSOR_CONFIG = "processor_config.json"  # may hold a chat template and the preprocessor
TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    PROCESSOR_CONFIG,
)
# An older transformers saved these in place of tokenizer.json.
TOKEN_LISTS = ("added_tokens.json", "special_tokens_map.json")
VOCABULARY_FILES = ("vocab.json", "merges.txt", *TOKEN_LISTS)
TOKENIZER_FILES = (TOKENIZER, *TOKENIZER_SETTINGS, *VOCABULARY_FILES)
ADAPTER_CONFIG = "adapter_config.json"
PREPROCESSOR_CONFIG = "preprocessor_config.json"
GENERATION_CONFIG = "generation_config.json"
SETTINGS_FILES = (CONFIG, ADAPTER_CONFIG, PREPROCESSOR_CONFIG, GENERATION_CONFIG)
_FLOAT_DTYPES = ("F16", "BF16", "F32", "F64")
QUANTISED_ADVICE = "use unquantised weights, which the `quantize` option can round as they load"
_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


@dataclass(frozen=True)
class StoredTensor:
    """One tensor, as its file's header describes it."""

    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def is_dense(self) -> bool:
        """Whether it holds plain floats, and no quantised values."""
        return self.dtype in _FLOAT_DTYPES

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Return the rows from `start` to `stop`, on the CPU."""
        # The file is opened each time, since pages count as memory until their mapping closes.
        with _opened(self.path, "pt") as file:
            return file.get_slice(self.key)[start : self.shape[0] if stop is None else stop]


def read_header(path: Path) -> list[StoredTensor]:
    tensors = []
    # For torch the file is mapped as writable, which fails if it is larger than the memory.
    with _opened(path, "numpy") as file:
        for key in file.keys():  # noqa: SIM118 (not a mapping)
            stored = file.get_slice(key)
            tensors.append(StoredTensor(path, key, tuple(stored.get_shape()), stored.get_dtype()))
    return tensors


@contextmanager
def _opened(path: Path, framework: str) -> Iterator[Any]:
    try:
        with safe_open(existing_file(path), framework=framework) as file:
            yield file
    except SafetensorError as error:
        raise ValueError(
            f"{path}: not a whole safetensors file ({error}); download it again"
        ) from error


def read_json_object(path: Path) -> dict[str, Any]:
    content = existing_file(path).read_bytes()
    try:
        parsed = json.loads(content)  # bytes, so that a byte-order mark or UTF-16 is recognised
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: not valid JSON ({error})") from error
    if not isinstance(parsed, dict):
        raise ValueError(f"{path}: expected a JSON object")
    return parsed


def read_optional_json(path: Path) -> dict[str, Any]:
    """Return a file's JSON object, or an empty one if there is no such file."""
    return read_json_object(path) if path.exists() else {}


def without_wrappers(name: str) -> str:
    """Return a tensor's name without what torch.compile, DDP and FSDP add to it."""
    return _WRAPPER.sub("", name).removeprefix("module.")


def weight_files(folder: Path, listed: Collection[str] = ()) -> list[str]:
    """Return the folder's single file, or else its shards. `listed` files need not be there yet."""
    single_files = [name for name in SINGLE_FILES if name in listed or (folder / name).exists()]
    shards = indexed_shards(folder)
    # Saving a model in one file can leave an earlier index behind. transformers ignores it too.
    is_index_stale = WEIGHTS in single_files and WEIGHTS not in shards
    return shards if shards and not is_index_stale else single_files[:1]


def indexed_shards(folder: Path) -> list[str]:
    """Return the files that the folder's index names, if it has an index."""
    index = folder / INDEX
    if not index.exists():
        return []
    weight_map = read_json_object(index).get("weight_map")
    files = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not files or not all(isinstance(name, str) for name in files):
        raise ValueError(f"{index}: expected a weight_map from tensor names to file names")
    names = sorted(set(files))
    for name in names:
        # Links are not followed, since those of the hub's cache all leave the folder.
        if PurePath(name).anchor or ".." in PurePath(name).parts:
            raise ValueError(f"{index}: the shard {name!r} is outside the checkpoint's folder")
    return names
