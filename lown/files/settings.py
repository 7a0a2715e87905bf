"""The settings that all records of a file share, since they decide the answers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lown.devices import dtype_name
from lown.model import Model
from lown.models.identity import older_weights_digest
from lown.models.options import LOAD_OPTIONS
from lown.paths import expanded

# Older records lack these, and are taken on trust.
_NEWER_SETTINGS = ("weights", "digest")
# These only say where the model is found and how it is read, which its digest tells better. The
# setting "adapter" is itself a digest.
_COVERED_BY_DIGEST = {
    "model",
    "weights",
    *(name for name, option in LOAD_OPTIONS.items() if option.role == "checkpoint"),
} - {"adapter"}


def model_settings(model: Model) -> dict[str, Any]:
    """Return what decides a loaded model's answers."""
    folder = expanded(model.name)
    is_folder = model.name != "demo" and folder.is_dir()
    settings = {
        "model": str(folder.resolve()) if is_folder else model.name,
        "revision": model.revision,
        "family": model.family,
        "dtype": dtype_name(model.dtype),
        "pool_images": model.parts.vision.pool_images,
        "quantize": model.quantize,
        "adapter": model.adapter,
        "image_tokenizer": model.image_tokenizer,
        "weights": older_weights_digest(folder) if is_folder else None,
        "digest": model.parts.digest,
    }
    # Those are as the loader settled them. The other options are there only if they were given.
    given = model.parts.options.settings()
    return settings | {name: value for name, value in given.items() if name not in settings}


def refuse_other_settings(path: Path, stored: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Raise if a record of `path` with the settings `stored` would not belong to this run."""
    has_digests = bool(stored.get("digest") and now.get("digest"))
    is_same_model = has_digests and stored["digest"] == now["digest"]
    for name in {**now, **stored}:
        is_unknown = name in _NEWER_SETTINGS and name not in stored
        if name == "digest" or is_unknown or (is_same_model and name in _COVERED_BY_DIGEST):
            continue
        if stored.get(name) != now.get(name):
            raise ValueError(
                f"{path} was written with other settings ({name} was "
                f"{stored.get(name, 'unset')!r}, now {now.get(name, 'unset')!r}): use those, or "
                "another output file"
            )
    if has_digests and not is_same_model:
        raise ValueError(
            f"{path} was written by another model: the weights, a config or the tokenizer of "
            f"{now['model']} or of its base have changed. Use another output file, or the earlier "
            "model; on the hub, `revision` names an earlier commit"
        )
