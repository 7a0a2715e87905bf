"""Telling what a folder or a hub id holds: a whole model, an adapter, or something else."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from lown.checkpoints import files
from lown.checkpoints.adapter import (
    ADAPTER_WEIGHTS,
    EXTRA_WEIGHTS,
    NON_LORA_WEIGHTS,
    PEFT_PREFIX,
    PROJECTOR_WEIGHTS,
    WEIGHT_FILES,
    Adapter,
    conversion_advice,
    holds_lora,
)
from lown.checkpoints.checkpoint import Checkpoint
from lown.checkpoints.config import Config, Overrides, read_config
from lown.checkpoints.hub import Repository
from lown.checkpoints.problems import Problems
from lown.errors import INPUT_ERRORS
from lown.paths import expanded

_PROJECTOR_WORDS = ("mm_projector", "image_newline")


class CheckpointOpener:
    """Opens a model, under an adapter if there is one.

    Args:
        check_config: raises for the config of a model that is of no known family.
        named_folders: words that stand for folders, such as "demo".
        overrides: values that replace those of config.json.
        ignored: patterns for the names of tensors that count as absent.
    """

    def __init__(
        self,
        check_config: Callable[[Config], object],
        named_folders: Mapping[str, Path],
        overrides: Overrides,
        ignored: Sequence[str] = (),
    ) -> None:
        self._check_config = check_config
        self._named_folders = named_folders
        self._overrides = overrides
        self._ignored = ignored

    def open(
        self,
        model: str | os.PathLike,
        revision: str | None,
        subfolder: str | None,
        adapter: str | os.PathLike | None,
    ) -> Checkpoint:
        repository = self.repository(model, revision, subfolder)
        if adapter is not None:
            return self._adapted(repository, _open_adapter(Repository(adapter, role="an adapter")))
        folder = self._fetch_known_model(repository)
        if not holds_lora(folder) or _holds_weights(repository, folder):
            return self._whole_model(repository, folder, None)
        return self._on_its_own_base(_open_adapter(repository))

    def repository(
        self,
        model: str | os.PathLike,
        revision: str | None = None,
        subfolder: str | None = None,
        role: str = "a model",
    ) -> Repository:
        if isinstance(model, str) and model in self._named_folders:
            model = self._named_folders[model]
        return Repository(model, revision, subfolder, role)

    def _fetch_known_model(self, repository: Repository) -> Path:
        """Fetch the config, and the other small files only if it is of a known family."""
        folder = repository.fetch([files.CONFIG, files.ADAPTER_CONFIG])
        if repository.is_on_hub and (folder / files.CONFIG).exists():
            self._check_model_type(folder)
        return _fetch_small_files(repository)

    def _check_model_type(self, folder: Path) -> None:
        self._check_config(read_config(folder, self._overrides, Problems()))

    def _on_its_own_base(self, adapter: Adapter) -> Checkpoint:
        """Return the base model that an adapter names, under that adapter."""
        advice = f"load the base model, and give {adapter.folder} as its `adapter`"
        base = adapter.config.get("base_model_name_or_path")
        if not base or not isinstance(base, str):
            raise ValueError(
                f"{adapter.folder}: this is a LoRA adapter, and its base_model_name_or_path names "
                f"no base model; {advice}"
            )
        source: str | Path = base
        if base not in self._named_folders and not expanded(base).is_dir():
            beside_adapter = adapter.folder / base
            source = beside_adapter if beside_adapter.is_dir() else base
        try:
            repository = self.repository(source)
            if repository.is_on_hub and (revision := adapter.config.get("revision")):
                repository.revision = str(revision)
            return self._adapted(repository, adapter)
        except INPUT_ERRORS as error:
            kind = OSError if isinstance(error, OSError) else ValueError
            raise kind(
                f"{adapter.folder}: this is a LoRA adapter, and it does not load on the base model "
                f"that it names ({error}); {advice}"
            ) from error

    def _adapted(self, repository: Repository, adapter: Adapter) -> Checkpoint:
        checkpoint = self._whole_model(repository, self._fetch_known_model(repository), adapter)
        checkpoint.apply(adapter)
        return checkpoint

    def _whole_model(
        self, repository: Repository, folder: Path, adapter: Adapter | None
    ) -> Checkpoint:
        is_its_own_adapter = adapter is not None and adapter.folder.resolve() == folder.resolve()
        if holds_lora(folder) and not is_its_own_adapter:
            raise _adapter_in_the_way(repository, folder)
        if not files.weight_files(folder):
            _refuse_projector_files(repository)
            _require_config(repository)
            self._check_model_type(folder)
        checkpoint = Checkpoint(repository, self._overrides, self._ignored)
        _refuse_partial_models(folder, checkpoint.shapes)
        self._check_config(checkpoint.config)
        return checkpoint


def adapter_digest(model: str | os.PathLike, adapter: str | os.PathLike | None) -> str | None:
    """Return `Model.adapter` without loading the model. A `model` on the hub is not opened."""
    if adapter is None and holds_lora(expanded(model)):
        adapter = model
    if adapter is None:
        return None
    return _open_adapter(Repository(adapter, role="an adapter")).digest()


def _fetch_small_files(repository: Repository) -> Path:
    """Download all that is read but the shards, and return its folder."""
    repository.fetch([files.CONFIG, files.ADAPTER_CONFIG])
    repository.fetch([files.INDEX, files.PREPROCESSOR_CONFIG, ADAPTER_WEIGHTS])
    repository.fetch_optional([files.GENERATION_CONFIG])
    return repository.fetch_tokenizer()


def _open_adapter(repository: Repository) -> Adapter:
    _fetch_small_files(repository)
    folder = repository.fetch(WEIGHT_FILES)
    if repository.is_on_hub:
        _refuse_pickles_on_the_hub(repository, folder)
    return Adapter(repository)


def _refuse_pickles_on_the_hub(repository: Repository, folder: Path) -> None:
    """Raise for an adapter with pickles, which are never downloaded and so would be missed."""
    listed = repository.list_files()
    for name in WEIGHT_FILES:
        pickle = Path(name).with_suffix(".bin")
        is_there = str(pickle) in (listed or ()) or (folder / pickle).exists()
        if is_there and not (folder / name).exists():
            raise ValueError(
                f"{repository.name}: part of this adapter is in {pickle}. Download it with `hf "
                f"download {repository.name} --local-dir adapter`, and use that folder; "
                f"{conversion_advice('adapter' / pickle)}"
            )
    # LLaVA's training writes the model's config beside its adapter, and peft alone does not.
    is_from_llava = (folder / files.CONFIG).exists()
    if listed is None and is_from_llava and not (folder / NON_LORA_WEIGHTS).exists():
        raise OSError(
            f"{repository.name}: the hub could not be asked whether this adapter has a trained "
            "projector, in non_lora_trainables.bin. Load it again online or, if you know that it "
            f"has none, give its folder in place of its name: {folder}"
        )


def _holds_weights(repository: Repository, folder: Path) -> bool:
    if files.weight_files(folder):
        return True
    return any(name in files.SINGLE_FILES for name in repository.list_files() or ())


def _adapter_in_the_way(repository: Repository, folder: Path) -> ValueError:
    if not _holds_weights(repository, folder):
        return ValueError(
            f"{repository.name}: this is itself a LoRA adapter, and only one adapter can be "
            "merged; give a whole checkpoint as the model"
        )
    return ValueError(
        f"{repository.name}: this holds whole weights and also an adapter ({ADAPTER_WEIGHTS}), and "
        "nothing says whether they have been merged. To merge it, give the same folder as the "
        "`adapter`. To use the weights as they are, move the adapter's files out of the folder"
    )


def _require_config(repository: Repository) -> None:
    path = repository.folder / files.CONFIG
    if not path.exists() and (advice := repository.subfolder_advice()):
        raise FileNotFoundError(f"{path}: no such file. {advice}")


def _refuse_projector_files(repository: Repository) -> None:
    listed = repository.list_files() or ()
    if any(name in files.SINGLE_FILES for name in listed):
        return
    for name in EXTRA_WEIGHTS:
        pickle = Path(name).with_suffix(".bin").name
        if name in listed or pickle in listed:
            raise _projector_alone(repository.name, name if name in listed else pickle)


def _projector_alone(name: str | os.PathLike, held_in: str) -> ValueError:
    return ValueError(
        f"{name}: this holds a projector alone ({held_in}), and no language model. Load the whole "
        "model that it was trained for, and give this folder as its `adapter`"
    )


def _refuse_partial_models(folder: Path, names: Collection[str]) -> None:
    """Raise for weights that are stored like a whole model's, and are not one."""
    if names and all(any(word in name for word in _PROJECTOR_WORDS) for name in names):
        raise _projector_alone(folder, f"rename its file to {PROJECTOR_WEIGHTS}")
    for name in names:
        if name.startswith(PEFT_PREFIX) or ".lora_" in name or ".base_layer." in name:
            raise ValueError(
                f"{folder}: these weights were saved from inside peft's wrapper, under names such "
                f"as {name}. Call merge_and_unload() before save_pretrained(); or save the LoRA "
                "adapter alone, with the peft model's own save_pretrained(), and load that folder"
            )
