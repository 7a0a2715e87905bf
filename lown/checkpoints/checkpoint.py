"""A checkpoint's config, and its safetensors read a piece at a time. Nothing is unpickled."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from lown.errors import check_integer, check_number
from lown.paths import existing_file

_ELEMENTS_AT_ONCE = 2**24
_FLOAT_DTYPES = ("F16", "BF16", "F32", "F64")


def read_json_object(path: Path) -> dict[str, Any]:
    content = existing_file(path).read_bytes()
    try:
        parsed = json.loads(content)  # bytes, so that a byte-order mark or UTF-16 is recognised
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: not valid JSON ({error})") from error
    if not isinstance(parsed, dict):
        raise ValueError(f"{path}: expected a JSON object")
    return parsed


class Checkpoint:
    """A folder with config.json and safetensors. Opening it reads only the tensors' headers."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config_path = folder / "config.json"
        self.config = read_json_object(self.config_path)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.files: dict[str, Path] = {}
        for path in self._shards():
            with _opened(path) as shard:
                for name in shard.keys():  # noqa: SIM118 (not a mapping)
                    stored = shard.get_slice(name)
                    if name in self.files:
                        raise ValueError(
                            f"{path}: tensor {name} is also in {self.files[name].name}"
                        )
                    if name.endswith(".weight") and stored.get_dtype() not in _FLOAT_DTYPES:
                        raise ValueError(
                            f"{path}: {name} is {stored.get_dtype()}; use unquantised weights"
                        )
                    self.shapes[name], self.files[name] = tuple(stored.get_shape()), path

    @property
    def name(self) -> str:
        """In lower case: the folder's name, or in the hub's cache the repository's."""
        folder = self.folder.absolute()
        if folder.parent.name == "snapshots":
            folder = folder.parent.parent
        return folder.name.lower()

    def _shards(self) -> list[Path]:
        index = self.folder / "model.safetensors.index.json"
        if index.exists():
            weight_map = read_json_object(index).get("weight_map")
            if not isinstance(weight_map, dict) or not all(
                isinstance(n, str) for n in weight_map.values()
            ):
                raise ValueError(f"{index}: expected a weight_map from tensor names to file names")
            names = sorted(set(weight_map.values()))
            for name in names:
                # By name, not by target: the hub's cache is made of links that leave the folder.
                if PurePath(name).anchor or ".." in PurePath(name).parts:
                    raise ValueError(
                        f"{index}: the shard {name!r} is outside the checkpoint's folder"
                    )
                if not (self.folder / name).exists():
                    raise FileNotFoundError(
                        f"{self.folder / name}: this shard is missing; download it again"
                    )
            return [self.folder / name for name in names]
        if (self.folder / "model.safetensors").exists():
            return [self.folder / "model.safetensors"]
        pickles = [
            p.name for p in self.folder.iterdir() if p.suffix in (".bin", ".pt", ".pth", ".ckpt")
        ]
        found = (
            f"has only pickled weights ({min(pickles)})"
            if pickles
            else f"has no model.safetensors or {index.name}"
        )
        raise ValueError(
            f"{self.folder}: {found}. Pickles can run code and are never loaded: convert the "
            "weights to safetensors"
        )

    def integer(self, key: str, default: int | None = None) -> int:
        value = self.config.get(key)
        return check_integer(f"{self.config_path}: {key}", default if value is None else value, 1)

    def number(self, key: str, default: float | None = None) -> float:
        return check_number(f"{self.config_path}: {key}", self.config.get(key, default), 1e12)

    def require(self, supported: Mapping[str, object]) -> None:
        """Refuse a config that asks for arithmetic that this package does not have."""
        for key, value in supported.items():
            if self.config.get(key) not in (None, value):
                raise ValueError(
                    f"{self.config_path}: {key} is {self.config[key]!r}; only {value!r} is "
                    "supported"
                )

    def shape(self, name: str, dimensions: int) -> tuple[int, ...]:
        if name not in self.shapes:
            raise ValueError(
                f"{self.folder}: tensor {name} is missing; use the complete, merged checkpoint"
            )
        if len(self.shapes[name]) != dimensions or 0 in self.shapes[name]:
            raise ValueError(
                f"{self.files[name]}: tensor {name} has the impossible shape "
                f"{list(self.shapes[name])}"
            )
        return self.shapes[name]

    def check_tensors(self, wanted: Mapping[str, Tensor], unused_prefixes: tuple[str, ...]) -> None:
        for name, tensor in wanted.items():
            if self.shape(name, tensor.dim()) != tensor.shape:
                raise ValueError(
                    f"{self.files[name]}: tensor {name} has shape {list(self.shapes[name])}, not "
                    f"{list(tensor.shape)}; check that config.json belongs to these weights"
                )
        derived = ("rotary_emb.inv_freq", "position_ids")
        for name, path in self.files.items():
            if (
                name not in wanted
                and not name.startswith(unused_prefixes)
                and not name.endswith(derived)
            ):
                raise ValueError(
                    f"{path}: the model has no place for tensor {name}; check that config.json "
                    "belongs to these weights"
                )

    def copy_into(self, name: str, target: Tensor) -> None:
        rows = max(_ELEMENTS_AT_ONCE // math.prod(target.shape[1:]), 1)
        for start in range(0, len(target), rows):
            piece = target[start : start + rows]
            # Reopened each time: pages read through one mapping count as memory until it closes.
            with _opened(self.files[name]) as shard:
                stored = shard.get_slice(name)[start : start + len(piece)]
                # Moved first, or torch would change its dtype on the CPU.
                piece.copy_(stored.to(piece.device))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(existing_file(path), framework="pt") as shard:
            yield shard
    except SafetensorError as error:
        raise ValueError(
            f"{path}: not a whole safetensors file ({error}); download it again"
        ) from error
