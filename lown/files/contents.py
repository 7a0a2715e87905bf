"""A digest of a request's pictures, so that a stored answer is not taken for one about others."""

import hashlib
import os
from typing import Any

from lown.digests import file_digest
from lown.engine.media import as_list, lift_untrusted_media
from lown.paths import existing_file
from lown.request import Request
from lown.vision.images import copy_image
from lown.vision.pages import Page
from lown.vision.payloads import unwrap


def media_digest(request: Request) -> str | None:
    """Return a digest of the content of a request's images and video, or None if it has none.

    Their names do not count. A file that cannot be read raises.
    """
    request = lift_untrusted_media(request)
    sources = as_list(request.images) + as_list(request.video)
    if not sources:
        return None
    return hashlib.sha256(b"".join(map(_source_digest, sources))).hexdigest()[:16]


def _source_digest(source: Any) -> bytes:
    source = unwrap(source)
    if isinstance(source, Page):
        return hashlib.sha256(_source_digest(source.file) + b"%d" % source.number).digest()
    if isinstance(source, (str, os.PathLike)):
        return file_digest(existing_file(source))
    if isinstance(source, bytes):
        return hashlib.sha256(source).digest()
    image = copy_image(source, use_profile=False)  # LittleCMS's versions may round differently
    return hashlib.sha256(f"{image.size}".encode() + image.tobytes()).digest()
