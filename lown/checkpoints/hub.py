"""From a model's name to a folder on this machine."""

import os
from pathlib import Path

from lown.paths import expanded

_WANTED = ["*.json", "*.safetensors", "*.jinja"]  # never code or pickles


def find_folder(name: str | os.PathLike, revision: str | None, config_only: bool = False) -> Path:
    """A folder, or a hub id, which is downloaded unless it is cached."""
    path = expanded(name)
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"{name}: revision applies only to a hub id")
        return path
    if path.exists():
        raise NotADirectoryError(f"{name}: give the checkpoint's folder, not a file in it")
    if not isinstance(name, str) or name.count("/") != 1 or name[0] in "./~":
        raise FileNotFoundError(
            f"{name}: no such folder; a model is a folder, a hub id such as GSAI-ML/LLaDA-V, or "
            "'demo'"
        )

    import huggingface_hub

    wanted = ["config.json"] if config_only else _WANTED
    try:
        return Path(
            huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=wanted)
        )
    except Exception as error:  # the client's errors have no common base across its versions
        raise OSError(f"{name}: {_explain(error)}") from error


def _explain(error: Exception) -> str:
    kinds = {kind.__name__ for cause in (error, error.__cause__) for kind in type(cause).__mro__}
    if "GatedRepoError" in kinds:
        return "the model is gated: accept its terms on the hub, then log in or set HF_TOKEN"
    if "RepositoryNotFoundError" in kinds:
        return "no such folder, and no such model on the hub; if it is private, set HF_TOKEN"
    if "RevisionNotFoundError" in kinds:
        return "the hub has no such revision of this model"
    cause = str(error.__cause__ or error).strip().partition("\n")[0]
    return (
        f"no such folder, and it could not be downloaded from the hub ({cause}); "
        "check the name, the network, HF_TOKEN and the free disk space"
    )
