"""Digests of pictures and weights, so that a stored answer is never taken for one about others."""

import hashlib
import os
from pathlib import Path
from typing import Any

from lown.digests import file_digest
from lown.engine.media import as_list, lift_media
from lown.errors import INPUT_ERRORS
from lown.paths import existing_file
from lown.request import Request
from lown.vision.images import copy_image
from lown.vision.payloads import unwrap

# Of a checkpoint's gigabytes, this much is read at each stride. Training changes nearly all.
_SAMPLE_BYTES = 4096
_LONGEST_STRIDE = 2**22
_FEWEST_SAMPLES = 256


def media_digest(request: Request) -> str | None:
    """Of the content of a request's images and video, and not of their names. None if it has none.

    A file that cannot be read raises.
    """
    request = lift_media(request)
    sources = as_list(request.images) + as_list(request.video)
    if not sources:
        return None
    return hashlib.sha256(b"".join(map(_source_digest, sources))).hexdigest()[:16]


def refuse_other_media(stored: str | None, request: Request, what: str) -> None:
    """Raise if the answer that was stored with this digest is about other images or video.

    `what` names the answer in the message. A record that has no digest is taken on trust.
    """
    if stored is None:
        return
    try:
        is_same = media_digest(request) == stored
    except INPUT_ERRORS as error:
        raise ValueError(
            f"{what} is about an image or video that cannot be read now ({error}): put it back, or "
            "use another output file"
        ) from error
    if not is_same:
        raise ValueError(
            f"{what} is about another image or video than the one given now: use another output "
            "file, or delete that record to have it answered again"
        )


def checkpoint_digest(folder: Path) -> str:
    """Of samples from a folder's weights: enough to tell that it was trained further."""
    digest = hashlib.sha256()
    for path in sorted(folder.glob("[!.]*.safetensors")):
        size = path.stat().st_size
        stride = min(max(size // _FEWEST_SAMPLES, _SAMPLE_BYTES), _LONGEST_STRIDE)
        with path.open("rb") as file:
            for offset in range(0, size, stride):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def _source_digest(source: Any) -> bytes:
    source = unwrap(source)
    if isinstance(source, (str, os.PathLike)):
        return file_digest(existing_file(source))
    if isinstance(source, bytes):
        return hashlib.sha256(source).digest()
    image = copy_image(source)
    return hashlib.sha256(f"{image.size}".encode() + image.tobytes()).digest()
