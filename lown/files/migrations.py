"""All that is known of what earlier releases wrote. Their files are read through it, unchanged.

Format 1 differs from format 2 in these ways:
- Where it names no `accept`, the policy `lown` followed the paper's rule.
- A response never grew.
- Its first records lack fields that were added later.
- It told a folder's model by the setting `weights`, before there was a `digest`.
- It had one record for a file of several pages.
- The name "demo" stood for the first demo model.
"""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lown.decoding.settings import ACCEPT_ALL
from lown.engine.media import media_paths
from lown.files.entry import Entry, fingerprint
from lown.files.records import FORMAT_VERSION, Record, answer_length
from lown.request import Request

_FIRST_CSV_HEADER = ["id", "text", "error", "full_forwards", "text_forwards", "relative_flops"]
OLDER_CSV_HEADERS = (
    [*_FIRST_CSV_HEADER, "seconds"],
    [*_FIRST_CSV_HEADER, "seconds", "images", "video", "metadata"],
)
# None is unknown, and so is not checked. Unknown conditions are unlike any known ones.
_ADDED_FIELDS: Record = {
    "media": None,
    "finish_reason": None,
    "conditions": {},
    "peak_memory_bytes": None,
}
_FIRST_DEMO_DIGEST = "cdf3cb90471d8f77"
_GIVE_ACCEPT_ALL = (
    "its answers follow the paper's rule, which was the default then. To resume it, give "
    "--accept all (accept=all in Python or in lmms-eval's --model_args), or else use another "
    "output file"
)


@dataclass(frozen=True, slots=True)
class Format1:
    """What a record of format 1 left out of its fingerprint."""

    followed_papers_rule: bool
    is_from_first_release: bool
    may_lack_choices: bool

    @property
    def has_metadata(self) -> bool:
        """Whether it holds its row's `metadata`, which the first release dropped."""
        return not self.is_from_first_release

    def has_fingerprint(self, stored: str, hashed: Sequence[Any]) -> bool:
        """Return whether its fingerprint is that of `hashed`, a list that ends with the options."""
        needs_flag = self.followed_papers_rule and hashed[-1]["accept"] != ACCEPT_ALL
        return not needs_flag and stored in self._fingerprints_without_accept(hashed)

    def advice(self, stored: str, hashed: Sequence[Any]) -> str | None:
        """Return how to resume, if the release may be why the fingerprint differs."""
        if stored in self._fingerprints_without_accept(hashed):
            return _GIVE_ACCEPT_ALL
        if self.may_lack_choices:
            return "use another output file, or --column choices= if it lacks the choices"
        return None

    def _fingerprints_without_accept(self, hashed: Sequence[Any]) -> set[str]:
        *content, options = hashed
        left_out: list[tuple[str, ...]] = [("accept",)]
        if self.is_from_first_release:  # which ignored a task's own sampler
            left_out.append(("accept", "top_p", "top_k"))
        return {fingerprint([*content, _without(options, *names)]) for names in left_out}


class Upgrader:
    """Gives the records of one file the present format, for a run with these settings."""

    def __init__(self, path: Path | None, settings: Mapping[str, Any]) -> None:
        self._path = path
        self._settings = settings
        self._weights_digest = functools.cache(weights_digest)

    def upgrade(self, record: Record) -> tuple[Record, Format1 | None]:
        """Return a finished record in the present format and, for an older one, what it lacked."""
        if record["format_version"] == FORMAT_VERSION:
            return record, None
        older = Format1(
            followed_papers_rule=_followed_papers_rule(record),
            is_from_first_release="finish_reason" not in record,
            may_lack_choices=record["kind"] == "evaluation" and "digest" not in record["settings"],
        )
        self._refuse_other_weights(record["settings"])
        upgraded = _ADDED_FIELDS | record | {"settings": self._upgraded_settings(record, older)}
        is_cut = upgraded["finish_reason"] == "length"
        upgraded["max_tokens"] = answer_length(record) if is_cut else None
        if record["kind"] == "evaluation":
            options = _without(record["options"], "accept")
            if _is_lown(options):
                options["accept"] = record["options"].get("accept", ACCEPT_ALL)
            upgraded |= {"id": f"{record['sample']}/{fingerprint(options)}", "options": options}
        return upgraded, older

    def _upgraded_settings(self, record: Record, older: Format1) -> dict[str, Any]:
        settings = _without(record["settings"], "weights")
        if settings["model"] == "demo":
            settings["digest"] = settings.get("digest") or _FIRST_DEMO_DIGEST
            self._refuse_the_new_demo()
        if record["kind"] != "answer":  # there the fingerprint covers the rule
            return _without(settings, "accept")
        rule_now = self._settings.get("accept")
        if older.followed_papers_rule and rule_now not in (None, ACCEPT_ALL):
            raise ValueError(f"{self._path} is from an earlier lown: {_GIVE_ACCEPT_ALL}")
        return {"accept": rule_now} | settings

    def _refuse_the_new_demo(self) -> None:
        if self._settings["model"] == "demo":
            raise ValueError(
                f"{self._path} was written by the first demo model, which another has replaced: "
                "use another output file, or give that model's folder, which is "
                "tests/data/first_demo in lown's source"
            )

    def _refuse_other_weights(self, stored: Mapping[str, Any]) -> None:
        if stored.get("digest") or not stored.get("weights"):
            return
        weights_now = self._weights_digest(Path(self._settings["model"]))
        if stored["weights"] != weights_now:
            raise ValueError(
                f"{self._path} was written with other settings (weights was {stored['weights']!r}, "
                f"now {weights_now!r}): use those, or another output file"
            )


def whole_file_entries(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Yield the one entry that each file of pages had in format 1.

    Its record is about the first page alone. It is checked and kept, but answers nothing.
    """
    for entry in entries:
        if entry.labels.get("page") == 1 and isinstance(entry.request, Request):
            labels = _without(entry.labels, "page")
            request = replace(entry.request, images=media_paths(entry.request))
            name = labels["images"][0]
            yield Entry(name, entry.line, None, request, fingerprint=fingerprint(labels))


def _followed_papers_rule(record: Record) -> bool:
    options = record["settings"] if record["kind"] == "answer" else record["options"]
    if options.get("accept"):
        return False
    if _is_lown(options):
        return True
    # A row may have had a policy of its own, which only its trace shows.
    return record["kind"] == "answer" and any(
        step["route"] == "text" and len(step["positions"]) > step["need"]
        for step in record["trace"]
    )


def _is_lown(options: Mapping[str, Any]) -> bool:
    return options.get("policy", "lown") == "lown"


def _without(values: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}


def weights_digest(folder: Path) -> str:
    """Return the setting `weights`, which samples a folder's safetensors."""
    digest = hashlib.sha256()
    for path in sorted(folder.glob("[!.]*.safetensors")):
        size = path.stat().st_size
        stride = min(max(size // 256, 4096), 2**22)
        with path.open("rb") as file:
            for offset in range(0, size, stride):
                file.seek(offset)
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]
