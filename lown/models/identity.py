"""Digests that tell one model from another, so that a run never resumes on a different one."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lown.checkpoints import files
from lown.checkpoints.adapter import WEIGHT_FILES
from lown.checkpoints.hub import Repository
from lown.digests import file_digest
from lown.models.blank import BlankModel
from lown.models.loading import open_model
from lown.models.options import LoadOptions

# Weights up to this size are read whole. Larger files are sampled: training changes nearly every
# value of a tensor that it changes at all.
_WHOLE_FILE_BYTES = 2**28
_SAMPLE_BYTES = 4096
_STRIDE_BYTES = 2**22


def model_digest(model: str | os.PathLike, options: LoadOptions) -> str:
    """Return the `parts.digest` that `lown.load` would give, without loading the weights."""
    return digest_of(open_model(model, options))


def digest_of(blank: BlankModel) -> str:
    """Return a digest of the files that decide a model's answers, and of how they are read.

    It covers the weights, the configs, the tokenizer, an adapter and an image tokenizer. A folder
    counts by its content, so it may be moved. A repository on the hub counts by its commit.
    """
    description = {
        "family": blank.family.name,
        "pool_images": blank.vision.pool_images,
        "config": blank.options.config,
        "ignore_tensors": blank.options.ignore_tensors,
        "sources": {role: _describe(role, source) for role, source in blank.sources.items()},
    }
    blank.check_unchanged()  # or the digest would be of other files than the model's
    text = json.dumps(description, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _describe(role: str, source: Repository) -> Mapping[str, str | None]:
    if source.is_on_hub:
        return {"commit": source.commit, "subfolder": source.subfolder}
    if role == "tokenizer":
        names = [*files.TOKENIZER_FILES]
    elif role == "adapter":
        names = [*files.SETTINGS_FILES, *files.TOKENIZER_FILES, *WEIGHT_FILES]
    else:
        names = [*files.SETTINGS_FILES, *files.TOKENIZER_FILES, *files.weight_files(source.folder)]
    paths = {name: source.folder / name for name in names}
    return {name: _file_digest(path) for name, path in paths.items() if path.is_file()}


def _file_digest(path: Path) -> str:
    if path.stat().st_size <= _WHOLE_FILE_BYTES or path.suffix != ".safetensors":
        return file_digest(path).hex()
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = file.read(header_bytes)
        digest.update(header)
        for offset, length in _samples(json.loads(header)):
            file.seek(8 + header_bytes + offset)
            digest.update(file.read(length))
    return digest.hexdigest()


def _samples(header: Mapping[str, Any]) -> Iterator[tuple[int, int]]:
    """Yield the offset and the length of some bytes from every tensor of a safetensors file."""
    spans = [tensor["data_offsets"] for name, tensor in header.items() if name != "__metadata__"]
    for start, end in sorted(spans):
        # The last rows of an embedding are those of added tokens, which may be trained alone.
        last_sample = max(end - _SAMPLE_BYTES, start)
        for offset in (*range(start, end, _STRIDE_BYTES), last_sample):
            yield offset, min(_SAMPLE_BYTES, end - offset)
