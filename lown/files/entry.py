"""One request of an input, with its id and its right answers."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lown.request import Request

# The bytes of a picture are left out, since a record has a digest of its media too.
_FINGERPRINT_ENCODER = json.JSONEncoder(
    sort_keys=True,
    check_circular=False,
    default=lambda value: None if isinstance(value, bytes) else str(value),
)


@dataclass(slots=True)
class Entry:
    """One row of a file, or one picture of a folder."""

    id: str | int
    line: int  # for a data set or a folder, the place in it, from 1
    origin: str | None  # how a message names the row. A folder's picture has None
    request: Request | ValueError
    answers: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()
    fingerprint: str = ""  # a hash of what the row asks, so that a resumed run can tell an edit
    # What its record carries along: `images` or `video` as the row names them, and `metadata`.
    labels: Mapping[str, Any] = field(default_factory=dict)


def fingerprint(content: object) -> str:
    """Return a short hash of a value that JSON can hold."""
    return hashlib.sha256(_FINGERPRINT_ENCODER.encode(content).encode()).hexdigest()[:16]
