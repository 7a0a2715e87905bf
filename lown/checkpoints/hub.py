"""From a model's name to its files on this machine. Code and pickles are never downloaded."""

import glob
import json
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from lown.checkpoints import files
from lown.checkpoints.files import StoredTensor
from lown.paths import expanded

_LARGEST_HEADER_BYTES = 10**8  # the limit of the safetensors format
_TOO_MANY_REQUESTS = 429
_PASSING_FAILURES = (_TOO_MANY_REQUESTS, 500, 502, 503, 504)


class Repository:
    """A folder, or a hub id whose files are downloaded as they are asked for.

    The first download settles the commit, so that all the files belong together. `role` says what
    it should hold, for a message.
    """

    def __init__(
        self,
        name: str | os.PathLike,
        revision: str | None = None,
        subfolder: str | None = None,
        role: str = "a model",
    ) -> None:
        self.name = name
        self.revision = revision
        self.subfolder = subfolder
        self.commit: str | None = None
        self._versions: dict[Path, object] = {}  # of a folder's files, from before they are read
        self.root = expanded(name)  # for a hub id, `fetch` replaces it with the cache's snapshot
        self.is_on_hub = not self.root.is_dir()
        if not self.is_on_hub:
            if revision is not None:
                raise ValueError(f"{name}: revision applies only to a hub id")
        elif self.root.exists():
            raise NotADirectoryError(f"{name}: give the checkpoint's folder, not a file in it")
        elif not isinstance(name, str) or name.count("/") != 1 or name[0] in "./~":
            examples = ", such as GSAI-ML/LLaDA-V, or 'demo'" if role == "a model" else ""
            raise FileNotFoundError(
                f"{name}: no such folder; {role} is a folder or a hub id{examples}"
            )

    @property
    def folder(self) -> Path:
        """The folder on this machine that holds the files. For a hub id, `fetch` comes first."""
        return self.root / (self.subfolder or "")

    def fetch(self, names: Sequence[str]) -> Path:
        """Download those of these files that the repository has, and return their folder."""
        if not self.is_on_hub:
            self.watch(names)
            return self.folder
        if self.commit is None:
            self.root = self._download(names, self.revision, tqdm_class=_hidden_progress_bar())
            self.commit = self.root.name
            return self.folder
        listed = self.list_files()
        missing = [name for name in names if not (self.folder / name).exists()]
        if listed is not None:
            missing = [name for name in missing if name in listed]
        if missing:
            self._download(missing, self.commit)
        return self.folder

    def fetch_tokenizer(self) -> Path:
        """Download the files of the tokenizer and its chat template, and return their folder."""
        self.fetch([files.TOKENIZER, *files.TOKENIZER_SETTINGS])
        if not (self.folder / files.TOKENIZER).exists():
            return self.fetch(files.VOCABULARY_FILES)
        self.fetch_optional(files.TOKEN_LISTS)  # they only repeat tokenizer.json
        return self.folder

    def fetch_optional(self, names: Sequence[str]) -> None:
        """Download files that a load offline can do without."""
        from huggingface_hub import constants

        if not (self.is_on_hub and constants.HF_HUB_OFFLINE):
            self.fetch(names)

    def watch(self, names: Sequence[str]) -> None:
        """Note these files as they are now, for `check_unchanged`. A commit on the hub is fixed."""
        if not self.is_on_hub:
            for path in (self.folder / name for name in names):
                self._versions.setdefault(path, _version(path))

    def check_unchanged(self) -> None:
        """Raise if a file was written, replaced, made or deleted since it was first asked for."""
        for path, version in self._versions.items():
            if _version(path) != version:
                raise OSError(
                    f"{path}: the file changed while the model was loading; load it again once "
                    "it is saved, or load a copy of the folder"
                )

    def _download(self, names: Sequence[str], revision: str | None, **options: Any) -> Path:
        import huggingface_hub

        # Files are fetched by name. A pattern would also match a training run's checkpoint-N
        # folders, and offline it would demand files that nothing reads.
        patterns = [glob.escape(self._path_on_hub(name)) for name in names]
        with self._explaining_failures(" or ".join(names)):
            root = huggingface_hub.snapshot_download(
                str(self.name), revision=revision, allow_patterns=patterns, **options
            )
        return Path(root)

    def _path_on_hub(self, name: str) -> str:
        return f"{self.subfolder}/{name}" if self.subfolder else name

    def read_header(self, name: str) -> list[StoredTensor]:
        """Return the tensors of a safetensors file. The hub sends only the file's first bytes."""
        path = self.folder / name
        if path.exists():
            return files.read_header(path)
        listed = self.list_files()
        if not self.is_on_hub or (listed is not None and name not in listed):
            raise FileNotFoundError(f"{path}: this shard is missing; download it again")
        # The client's own reader of headers makes one attempt, and so ends at a rate limit.
        size = int.from_bytes(self._read_range(name, 0, 8), "little")
        header = self._read_range(name, 8, size) if 0 < size <= _LARGEST_HEADER_BYTES else b""
        try:
            return [
                StoredTensor(path, key, tuple(tensor["shape"]), tensor["dtype"])
                for key, tensor in json.loads(header).items()
                if key != "__metadata__"
            ]
        except (ValueError, AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"{self.name}: {name} is not a safetensors file") from error

    def _read_range(self, name: str, start: int, length: int) -> bytes:
        """Return some bytes of a file on the hub, with the retries of the client's downloads."""
        from huggingface_hub import constants, hf_hub_url, utils

        with self._explaining_failures(name):
            response = utils.http_backoff(
                "GET",
                hf_hub_url(str(self.name), self._path_on_hub(name), revision=self.commit),
                headers=utils.build_hf_headers() | {"Range": f"bytes={start}-{start + length - 1}"},
                retry_on_status_codes=_PASSING_FAILURES,
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            )
            utils.hf_raise_for_status(response)
        return response.content

    def subfolder_advice(self) -> str | None:
        """Return a sentence that names the repository's other checkpoints, if it has any."""
        configs = (files.CONFIG, files.ADAPTER_CONFIG)
        if self.is_on_hub:
            paths = [PurePosixPath(path) for path in self._hub_listing or ()]
        else:
            patterns = [f"{depth}/{name}" for depth in ("*", "*/*") for name in configs]
            found = [path for pattern in patterns for path in self.root.glob(pattern)]
            paths = [PurePosixPath(path.relative_to(self.root).as_posix()) for path in found]
        folders = {str(path.parent) for path in paths if path.name in configs}
        others = sorted(folders - {".", self.subfolder or "."})
        if not others:
            return None
        return (
            f"There are checkpoints in {', '.join(others[:10])}{', ...' * (len(others) > 10)}: "
            f"choose one, as with subfolder={others[0]!r} (--subfolder {shlex.quote(others[0])})"
        )

    def list_files(self) -> list[str] | None:
        """Return the names of the folder's files, or `None` if the hub cannot be asked."""
        if not self.is_on_hub:
            return [path.name for path in self.folder.glob("*")]
        if self._hub_listing is None:
            return None
        prefix = self._path_on_hub("")
        return [path.removeprefix(prefix) for path in self._hub_listing if path.startswith(prefix)]

    @cached_property
    def _hub_listing(self) -> list[str] | None:
        import huggingface_hub

        name = str(self.name)
        try:
            # Newer clients keep the list that came with the last download.
            tree = huggingface_hub.get_cached_repo_tree(name, revision=self.commit)
            return [file.path for file in tree]
        except Exception:
            try:
                return huggingface_hub.list_repo_files(name, revision=self.commit)
            except Exception:
                return None

    @contextmanager
    def _explaining_failures(self, file: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client's errors have no common base across its versions
            raise OSError(f"{self.name}: {self._explain(error, file)}") from error

    def _explain(self, error: Exception, file: str) -> str:
        from huggingface_hub import utils

        # A client that falls back on its cache raises an error of its own, from the hub's.
        cause = error.__cause__ if isinstance(error, utils.LocalEntryNotFoundError) else error
        if isinstance(cause, utils.GatedRepoError):
            return "the model is gated: accept its terms on the hub, then log in or set HF_TOKEN"
        if isinstance(cause, utils.RepositoryNotFoundError):
            return "no such folder, and no such model on the hub; if it is private, set HF_TOKEN"
        if isinstance(cause, utils.RevisionNotFoundError):
            return "the hub has no such revision of this model"
        if (
            isinstance(cause, utils.HfHubHTTPError)
            and cause.response.status_code == _TOO_MANY_REQUESTS
        ):
            return "the hub is limiting your requests (HTTP 429); wait a while, or set HF_TOKEN"
        if isinstance(cause, utils.OfflineModeIsEnabled) and self.commit is not None:
            return (
                f"{file} of commit {self.commit} is not cached, and HF_HUB_OFFLINE is set; load "
                "it online once, or give a cached commit as `revision`"
            )
        reason = str(cause or error).strip().partition("\n")[0]
        if self.commit is not None:  # the repository was found, so its name is right
            return (
                f"{file} could not be downloaded ({reason}); check the network and the free disk "
                "space. The finished files are kept, so a rerun resumes"
            )
        return (
            f"no such folder, and it could not be downloaded from the hub ({reason}); "
            "check the name, the network, HF_TOKEN and the free disk space"
        )


def _version(path: Path) -> tuple[int, int, int] | None:
    if not path.exists():
        return None
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _hidden_progress_bar() -> type:
    """Return a bar that shows nothing. The client draws one even if every file is cached."""
    from huggingface_hub.utils import tqdm

    class HiddenBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    return HiddenBar
