"""From a model's name to its files on this machine. Code and pickles are never downloaded."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from lown.checkpoints import files
from lown.checkpoints.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from lown.checkpoints.checkpoint import Checkpoint
from lown.checkpoints.files import StoredTensor
from lown.paths import expanded

# Files are fetched by name. A pattern would also match a training run's checkpoint-N folders, and
# offline it would demand files that nothing reads.
_SMALL_FILES = (
    files.CONFIG,
    files.INDEX,
    files.TOKENIZER,
    *files.TOKENIZER_SETTINGS,
    "preprocessor_config.json",
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
)


class Repository:
    """A folder, or a hub id whose files are downloaded as they are asked for."""

    def __init__(self, name: str | os.PathLike, revision: str | None = None) -> None:
        self.name = name
        self.revision = revision
        self._local = expanded(name)
        self.is_on_hub = not self._local.is_dir()
        if not self.is_on_hub:
            if revision is not None:
                raise ValueError(f"{name}: revision applies only to a hub id")
        elif self._local.exists():
            raise NotADirectoryError(f"{name}: give the checkpoint's folder, not a file in it")
        elif not isinstance(name, str) or name.count("/") != 1 or name[0] in "./~":
            raise FileNotFoundError(
                f"{name}: no such folder; a model is a folder, a hub id such as GSAI-ML/LLaDA-V, "
                "or 'demo'"
            )

    def fetch(self, names: Sequence[str]) -> Path:
        """The folder, holding those of these files that the repository has."""
        if not self.is_on_hub:
            return self._local
        import huggingface_hub

        patterns = [glob.escape(name) for name in names]
        with self._explaining_failures():
            folder = huggingface_hub.snapshot_download(
                str(self.name), revision=self.revision, allow_patterns=patterns
            )
        return Path(folder)

    def fetch_small_files(self) -> Path:
        folder = self.fetch(_SMALL_FILES)
        if not (folder / files.TOKENIZER).exists():
            return self.fetch(files.VOCABULARY_FILES)
        with suppress(OSError):  # they only repeat tokenizer.json, so a cache may lack them
            self.fetch(files.TOKEN_LISTS)
        return folder

    def checkpoint(self, folder: Path, headers_only: bool = False) -> Checkpoint:
        """Download the weights, unless their headers will do. `folder` has the small files."""
        names = [name for name in files.weight_files(folder) if name.endswith(".safetensors")]
        is_downloaded = bool(names) and all((folder / name).exists() for name in names)
        if headers_only and self.is_on_hub and not is_downloaded:
            return Checkpoint(folder, self._remote_headers(folder, names))
        return Checkpoint(self.fetch(names or files.SINGLE_FILES))

    def _remote_headers(self, folder: Path, shards: list[str]) -> list[StoredTensor] | None:
        """The hub sends only each file's first bytes. `None` if it has no safetensors."""
        import huggingface_hub

        listed = self.list_files() or files.SINGLE_FILES
        tensors = []
        for name in shards or [name for name in files.SINGLE_FILES if name in listed][:1]:
            with self._explaining_failures():
                header = huggingface_hub.parse_safetensors_file_metadata(
                    str(self.name), name, revision=self.revision
                )
            for key, tensor in header.tensors.items():
                tensors.append(StoredTensor(folder / name, key, tuple(tensor.shape), tensor.dtype))
        return tensors or None

    def list_files(self) -> list[str] | None:
        """`None` if the hub cannot be reached, and its cache has no list."""
        if not self.is_on_hub:
            return [path.name for path in self._local.iterdir()]
        import huggingface_hub

        name = str(self.name)
        try:
            # Newer clients keep the list that came with the last download.
            tree = huggingface_hub.get_cached_repo_tree(name, revision=self.revision)
            return [file.path for file in tree]
        except Exception:
            try:
                return huggingface_hub.list_repo_files(name, revision=self.revision)
            except Exception:
                return None

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client's errors have no common base across its versions
            raise OSError(f"{self.name}: {_explain(error)}") from error


def _explain(error: Exception) -> str:
    kinds = {kind.__name__ for cause in (error, error.__cause__) for kind in type(cause).__mro__}
    if "GatedRepoError" in kinds:
        return "the model is gated: accept its terms on the hub, then log in or set HF_TOKEN"
    if "RepositoryNotFoundError" in kinds:
        return "no such folder, and no such model on the hub; if it is private, set HF_TOKEN"
    if "RevisionNotFoundError" in kinds:
        return "the hub has no such revision of this model"
    if "IncompleteSnapshotError" in kinds:  # its own words name the missing files
        return " ".join(str(error).split())
    cause = str(error.__cause__ or error).strip().partition("\n")[0]
    return (
        f"no such folder, and it could not be downloaded from the hub ({cause}); "
        "check the name, the network, HF_TOKEN and the free disk space"
    )
