"""The settings that all records of a file share, since they decide the answers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lown.decoding.settings import DEFAULT_ACCEPT
from lown.devices import dtype_name
from lown.model import Model
from lown.models.options import LOAD_OPTIONS
from lown.paths import expanded

# These only say where the model is found and how it is read, which its digest tells better. The
# setting "adapter" is itself a digest.
_COVERED_BY_DIGEST = {
    "model",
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
        "digest": model.parts.digest,
    }
    # Those are as the loader settled them. The other options are there only if they were given.
    given = model.parts.options.settings()
    return settings | {name: value for name, value in given.items() if name not in settings}


def deciding_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's options as it stores them, so that it can tell a change when it resumes.

    `accept` is always spelled out. `max_tokens` is left out, since it may be raised.
    """
    deciding = {name: value for name, value in options.items() if name != "max_tokens"}
    return deciding | {"accept": options.get("accept") or DEFAULT_ACCEPT}


def refuse_other_settings(path: Path, stored: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Raise if a record of `path` with the settings `stored` would not belong to this run."""
    has_digests = bool(stored.get("digest") and now.get("digest"))
    is_same_model = has_digests and stored["digest"] == now["digest"]
    for name in {**now, **stored}:
        if name == "digest" or (is_same_model and name in _COVERED_BY_DIGEST):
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
