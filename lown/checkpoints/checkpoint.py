"""A checkpoint's config and tensors, with any adapter laid over them. Nothing is unpickled."""

import fnmatch
import math
import os
import re
import shlex
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from lown.checkpoints import files
from lown.checkpoints.adapter import Adapter, LowRankUpdate
from lown.checkpoints.config import Config, Overrides, read_config, read_preprocessor
from lown.checkpoints.files import StoredTensor
from lown.checkpoints.hub import Repository
from lown.checkpoints.problems import Problems

_ELEMENTS_AT_ONCE = 2**23
# Folders that training and the hub's cache put between a model's own folder and its files.
_GENERIC_FOLDER = re.compile(
    r"(checkpoint|ckpt|step|global_step|epoch|iter)([-_].+|\d+)|\d+|[0-9a-f]{40}"
    r"|(final|best|last|latest|merged)([-_](model|checkpoint))?|checkpoints|snapshots|outputs?|hf"
)
# Some checkpoints store these buffers, which the model computes for itself.
_COMPUTED_SUFFIXES = ("rotary_emb.inv_freq", "position_ids")
_WRONG_CONFIG = "check that config.json belongs to these weights"


class Checkpoint:
    """A repository's config.json and safetensors. Opening it reads only the tensors' headers.

    What is wrong with its contents is added to `problems`, for the caller to raise.

    Args:
        repository: its config.json and its index of shards must have been fetched.
        overrides: values that replace those of config.json.
        ignored: patterns for the names of tensors that count as absent.
    """

    def __init__(
        self, repository: Repository, overrides: Overrides, ignored: Sequence[str] = ()
    ) -> None:
        self.repository = repository
        self.folder = repository.folder
        self.problems = Problems()
        self.config = read_config(self.folder, overrides, self.problems)
        self.base_config = self.config  # without an adapter's config.json over it
        self.adapter: Adapter | None = None
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._ignored = ignored
        self._matched_patterns: set[str] = set()
        self._tensors: dict[str, StoredTensor] = {}
        self._updates: dict[str, LowRankUpdate] = {}

        repository.watch(files.SINGLE_FILES)
        self._shards = self._find_shards()
        repository.watch(self._shards)
        for shard in self._shards:
            for tensor in repository.read_header(shard):
                name = files.without_wrappers(tensor.key)
                if other := self._tensors.get(name):
                    raise ValueError(f"{tensor.path}: tensor {name} is also in {other.path.name}")
                self._put(name, tensor)
        self._base_tensors = dict(self._tensors)

    def _find_shards(self) -> list[str]:
        listed = self.repository.list_files()
        shards = files.weight_files(self.folder, listed or ())
        if shards == [files.WEIGHTS] and not self.repository.is_on_hub:
            _refuse_newer_shards(self.folder)
        if shards or listed is None:
            return shards or [files.WEIGHTS]
        pickles = [name for name in listed if name.endswith((".bin", ".pt", ".pth", ".ckpt"))]
        found = f"has no model.safetensors or {files.INDEX}"
        if pickles:
            found = f"has only pickled weights ({min(pickles)})"
        advice = self.repository.subfolder_advice() or (
            "Pickles can run code and are never loaded: convert the weights to safetensors"
        )
        raise ValueError(f"{self.folder}: {found}. {advice}")

    def _put(self, name: str, tensor: StoredTensor) -> None:
        if not self._is_ignored(name, tensor):
            self._tensors[name] = tensor
            self.shapes[name] = tensor.shape

    def _is_ignored(self, name: str, tensor: StoredTensor) -> bool:
        matched = {
            pattern
            for pattern in self._ignored
            if fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(tensor.key, pattern)
        }
        self._matched_patterns |= matched
        return bool(matched)

    @property
    def name(self) -> str:
        """The folder's name in lower case: "my-run/checkpoint-2000" where the last says little."""
        names = [self.repository.subfolder] if self.repository.subfolder else []
        for folder in reversed(Path(os.path.normpath(self.repository.root.absolute())).parts):
            names.insert(0, folder)
            if not _GENERIC_FOLDER.fullmatch(folder.lower()):
                break
        return "/".join(names).lower()

    @property
    def folders(self) -> list[Path]:
        """The adapter's folder, if there is one, and then the model's."""
        return [self.adapter.folder, self.folder] if self.adapter else [self.folder]

    @cached_property
    def preprocessor(self) -> Config:
        return read_preprocessor(self.folders, self.config.overrides, self.problems)

    def apply(self, adapter: Adapter) -> None:
        """Read the fine-tune's config and whole tensors from now on. `attach_updates` follows."""
        self.adapter = adapter
        if (adapter.folder / files.CONFIG).exists():
            self.config = self.config.under(adapter.folder / files.CONFIG)

        replacements = {self._own_name(name): t for name, t in adapter.replacements.items()}
        for module in adapter.modules_to_save:
            stored = [name for name in self.shapes if f".{module}." in f".{name}"]
            if stored and not any(name in replacements for name in stored):
                self.problems.add(
                    f"{adapter.config_path}: modules_to_save names {module}, but the adapter has "
                    "no tensor of it"
                )
        for name, tensor in replacements.items():
            self._put(name, tensor)

    def tie(self, head: str, embedding: str) -> None:
        """Read a head that is not stored from the embedding."""
        if head in self.shapes:
            return
        # peft changes the embedding alone, unless it is told to keep the two tied.
        follows_adapter = self.adapter is not None and self.adapter.keeps_weights_tied
        tensors = self._tensors if follows_adapter else self._base_tensors
        if embedding in tensors:
            self._put(head, tensors[embedding])
        if follows_adapter and self.adapter and embedding in self.adapter.updates:
            self._updates[head] = self.adapter.updates[embedding]

    def attach_updates(self) -> None:
        """Match the adapter's low-rank updates to their tensors, and check all of its values."""
        if self.adapter is None:
            return
        misfits = []
        for adapters_name, update in self.adapter.updates.items():
            name = self._own_name(adapters_name)
            if self._is_ignored(name, update.a):
                continue
            if self.shapes.get(name) == update.shape:
                self._updates[name] = update
                continue
            found = f"the shape {list(self.shapes[name])}" if name in self.shapes else "none"
            misfits.append(
                f"{update.a.path}: the adapter changes a tensor {name} of shape "
                f"{list(update.shape)}, but {self.folder} has {found}"
            )
        self._report(
            misfits,
            "use the base model that the adapter was trained on, or leave that change out with "
            "ignore_tensors (--ignore-tensors)",
        )

        trained = [t for t in self.adapter.replacements.values() if t in self._tensors.values()]
        trained += [factor for each in self._updates.values() for factor in (each.a, each.b)]
        self._report(
            [f"{t.path}: tensor {t.key} holds NaN or infinity" for t in trained if _diverged(t)],
            "its training diverged, so use an earlier checkpoint of the adapter",
        )

    def _own_name(self, name: str) -> str:
        """Add the outer prefix, which an adapter lacks if it was trained without the head."""
        is_inner = name not in self.shapes and f"model.{name}" in self.shapes
        return f"model.{name}" if is_inner else name

    def shape(self, name: str, dimensions: int) -> tuple[int, ...]:
        """Return a tensor's shape. Raises if it is absent, empty or of other dimensions."""
        if name not in self.shapes:
            raise ValueError(f"{self.folder}: tensor {name} is missing; {self._missing_advice()}")
        if len(self.shapes[name]) != dimensions or 0 in self.shapes[name]:
            raise ValueError(
                f"{self._tensors[name].path}: tensor {name} has the impossible shape "
                f"{list(self.shapes[name])}"
            )
        return self.shapes[name]

    def _missing_advice(self) -> str:
        advice = "use the complete, merged checkpoint"
        return f"{advice}, and check ignore_tensors" if self._matched_patterns else advice

    def check_tensors(self, wanted: Mapping[str, Tensor]) -> None:
        """Report the wanted tensors that are missing, quantised or of another shape."""
        missing, quantised, misshapen = [], [], []
        for name, target in wanted.items():
            stored = self._tensors.get(name)
            if stored is None:
                missing.append(f"{self.folder}: tensor {name} is missing")
            elif not stored.is_dense:
                quantised.append(f"{stored.path}: {name} is {stored.dtype}")
            elif stored.shape != target.shape:
                misshapen.append(
                    f"{stored.path}: tensor {name} has shape {list(stored.shape)}, not "
                    f"{list(target.shape)}"
                )
        self._report(missing, self._missing_advice())
        self._report(quantised, files.QUANTISED_ADVICE)
        self._report(misshapen, f"{_WRONG_CONFIG}, or correct it with the `config` option")

    def check_leftovers(self, wanted: Mapping[str, Tensor], unused: tuple[str, ...]) -> None:
        """Report the tensors that are neither wanted nor under one of the `unused` prefixes."""
        leftovers = [
            name
            for name in self._tensors
            if name not in wanted
            and not name.startswith(unused)
            and not name.endswith(_COMPUTED_SUFFIXES)
        ]
        patterns = [*self._ignored, *_patterns_for(leftovers, wanted)]
        flag = shlex.quote(",".join(patterns))
        self._report(
            [f"{self._tensors[n].path}: the model has no place for tensor {n}" for n in leftovers],
            f"{_WRONG_CONFIG}. If the model does without them, give ignore_tensors={patterns!r} "
            f"(--ignore-tensors {flag})",
        )

    def warn_of_idle_patterns(self) -> None:
        for pattern in self._ignored:
            if pattern not in self._matched_patterns:
                warnings.warn(f"ignore_tensors: {pattern!r} matches no tensor", stacklevel=2)

    def _report(self, findings: Sequence[str], advice: str) -> None:
        """Add one problem for findings of one kind, which may number hundreds."""
        if findings:
            others = f" (and {len(findings) - 1} more like it)" if len(findings) > 1 else ""
            self.problems.add(f"{findings[0]}{others}; {advice}")

    def download(self) -> None:
        """Download the weights, if they are on the hub."""
        self.repository.fetch(self._shards)

    def copy_into(self, name: str, target: Tensor, first_row: int = 0) -> None:
        """Fill `target` with the tensor's rows from `first_row` on, with any update merged."""
        update = self._updates.get(name)
        if update:
            left, right = update.factors(target.device)
        start = first_row
        for piece in target.split(_rows_at_once(target.shape)):
            stop = start + len(piece)
            # The rows are moved first, or torch would change their dtype on the CPU.
            rows = self._tensors[name].read(start, stop).to(piece.device)
            if update:
                # The sum is taken in peft's order, so that it rounds the same way.
                with torch.autocast(piece.device.type, enabled=False):
                    merged = (left[start:stop] @ right).view(rows.shape)
                rows = merged.mul_(update.scale).add_(rows)
            piece.copy_(rows)
            start = stop


def _refuse_newer_shards(folder: Path) -> None:
    """Raise if the single file, which comes first, may be left over from an earlier save."""
    shards = [folder / name for name in files.indexed_shards(folder)]
    if not shards or not all(shard.exists() for shard in shards):
        return
    single_file = folder / files.WEIGHTS
    if min(shard.stat().st_mtime_ns for shard in shards) > single_file.stat().st_mtime_ns:
        raise ValueError(
            f"{folder}: this holds {files.WEIGHTS}, and also newer shards with an index. Move "
            f"{files.WEIGHTS} away to load the shards, or {files.INDEX} to load the single file"
        )


def _rows_at_once(shape: Sequence[int]) -> int:
    return max(_ELEMENTS_AT_ONCE // math.prod(shape[1:]), 1)


def _diverged(tensor: StoredTensor) -> bool:
    """Return whether a tensor holds NaN or infinity."""
    if not tensor.is_dense or not tensor.shape or 0 in tensor.shape:
        return False
    rows = tensor.shape[0]
    step = _rows_at_once(tensor.shape)
    pieces = (tensor.read(start, min(start + step, rows)) for start in range(0, rows, step))
    return not all(piece.isfinite().all() for piece in pieces)


def _patterns_for(leftovers: Sequence[str], wanted: Mapping[str, Tensor]) -> list[str]:
    """Return a few patterns that match all the leftover names, and no wanted one."""
    patterns: list[str] = []
    for name in leftovers:
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
            continue
        words = name.split(".")
        in_any_layer = ".".join("*" if word.isdigit() else word for word in words)
        prefixes = [".".join([*words[:count], "*"]) for count in range(1, len(words))]
        candidates = [*prefixes, name]
        if in_any_layer != name:
            candidates.insert(0, in_any_layer)
        fitting = (each for each in candidates if not fnmatch.filter(wanted, each))
        patterns.append(next(fitting, name))
    return patterns
