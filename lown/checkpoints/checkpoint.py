"""A checkpoint's config and tensors, with any adapter laid over them. Nothing is unpickled."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lown.checkpoints import files
from lown.checkpoints.adapter import Adapter, LowRankUpdate
from lown.checkpoints.files import StoredTensor, read_json_object
from lown.checkpoints.hub import Repository
from lown.errors import check_integer, check_number

_ELEMENTS_AT_ONCE = 2**23
# Folders that training and the hub's cache put between a model's own folder and its files.
_SUBFOLDER = re.compile(
    r"(checkpoint|ckpt|step|global_step|epoch|iter)([-_].+|\d+)|\d+|[0-9a-f]{40}"
    r"|(final|best|last|latest|merged)([-_](model|checkpoint))?|checkpoints|snapshots|outputs?|hf"
)


class Checkpoint:
    """A repository's config.json and safetensors. Opening it reads only the tensors' headers.

    Args:
        repository: its config.json and its index of shards must have been fetched.
        overrides: values that replace those of config.json.
        ignored: patterns for the names of tensors that count as absent.
    """

    def __init__(
        self,
        repository: Repository,
        overrides: Mapping[str, Any] | None = None,
        ignored: Sequence[str] = (),
    ) -> None:
        self.repository = repository
        self.folder = repository.folder
        self.config_path = self.folder / files.CONFIG
        self._overrides = overrides or {}
        self._ignored = ignored
        self.config = read_json_object(self.config_path) | dict(self._overrides)
        self.adapter: Adapter | None = None
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.files: dict[str, Path] = {}
        self._tensors: dict[str, StoredTensor] = {}
        self._updates: dict[str, LowRankUpdate] = {}
        self._shards = self._find_shards()
        for shard in self._shards:
            for tensor in repository.read_header(shard):
                if tensor.key in self.files:
                    other_shard = self.files[tensor.key].name
                    raise ValueError(f"{tensor.path}: tensor {tensor.key} is also in {other_shard}")
                self._put(tensor.key, tensor)

    def download(self) -> None:
        """Download the weights, if they are on the hub."""
        self.repository.fetch(self._shards)

    @property
    def name(self) -> str:
        """In lower case, the folder's name: "my-run/checkpoint-2000" where the last says little."""
        names: list[str] = []
        for part in reversed(Path(os.path.normpath(self.folder.absolute())).parts):
            names.insert(0, part.lower())
            if not _SUBFOLDER.fullmatch(names[0]):
                break
        return "/".join(names)

    def _is_ignored(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self._ignored)

    def _put(self, name: str, tensor: StoredTensor) -> None:
        if self._is_ignored(name):
            return
        tensor.refuse_quantised()
        self._tensors[name] = tensor
        self.shapes[name] = tensor.shape
        self.files[name] = tensor.path

    def _find_shards(self) -> list[str]:
        if shards := files.weight_files(self.folder):
            return shards
        listed = self.repository.list_files()
        for name in files.SINGLE_FILES:
            if listed is None or name in listed:
                return [name]
        raise self._no_weights()

    def _no_weights(self) -> ValueError:
        suffixes = (".bin", ".pt", ".pth", ".ckpt")
        pickles = [name for name in self.repository.list_files() or () if name.endswith(suffixes)]
        found = f"has no model.safetensors or {files.INDEX}"
        if pickles:
            found = f"has only pickled weights ({min(pickles)})"
        return ValueError(
            f"{self.folder}: {found}. Pickles can run code and are never loaded: convert the "
            "weights to safetensors"
        )

    def apply(self, adapter: Adapter) -> None:
        """From now on, read the fine-tune's tensors, and its config if it has one."""
        self.adapter = adapter
        if (adapter.folder / files.CONFIG).exists():
            self.config_path = adapter.folder / files.CONFIG
            self.config |= read_json_object(self.config_path) | dict(self._overrides)

        replacements = {self._own_name(name): t for name, t in adapter.replacements.items()}
        for module in adapter.modules_to_save:
            stored = [name for name in self.shapes if f".{module}." in f".{name}"]
            if stored and not any(name in replacements for name in stored):
                raise ValueError(
                    f"{adapter.config_path}: modules_to_save names {module}, but the adapter has "
                    "no tensor of it"
                )
        for name, tensor in replacements.items():
            self._put(name, tensor)

        for adapters_name, update in adapter.updates.items():
            name = self._own_name(adapters_name)
            if self._is_ignored(name):
                continue
            if self.shapes.get(name) != update.shape:
                found = f"the shape {list(self.shapes[name])}" if name in self.shapes else "none"
                raise ValueError(
                    f"{update.a.path}: the adapter changes a tensor {name} of shape "
                    f"{list(update.shape)}, but {self.folder} has {found}; use the base model "
                    "that the adapter was trained on"
                )
            self._updates[name] = update

    def _own_name(self, name: str) -> str:
        """An adapter that was trained on the model without its head lacks the outer prefix."""
        is_inner = name not in self.shapes and f"model.{name}" in self.shapes
        return f"model.{name}" if is_inner else name

    def integer(self, key: str, default: int | None = None) -> int:
        value = self.config.get(key)
        return check_integer(f"{self.config_path}: {key}", default if value is None else value, 1)

    def number(self, key: str, default: float | None = None) -> float:
        return check_number(f"{self.config_path}: {key}", self.config.get(key, default), 1e12)

    def require(self, supported: Mapping[str, object]) -> None:
        files.require_values(str(self.config_path), self.config, supported)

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

    def copy_into(self, name: str, target: Tensor, first_row: int = 0) -> None:
        """Fill `target` with the tensor's rows from `first_row` on, with any update merged."""
        update = self._updates.get(name)
        if update:
            left, right = update.factors(target.device)
        rows_at_once = max(_ELEMENTS_AT_ONCE // math.prod(target.shape[1:]), 1)
        start = first_row
        for piece in target.split(rows_at_once):
            stop = start + len(piece)
            # Moved first, or torch would change its dtype on the CPU.
            rows = self._tensors[name].read(start, stop).to(piece.device)
            if update:
                # In peft's order, so that it rounds the same way.
                with torch.autocast(piece.device.type, enabled=False):
                    merged = (left[start:stop] @ right).view(rows.shape)
                rows = merged.mul_(update.scale).add_(rows)
            piece.copy_(rows)
            start = stop
