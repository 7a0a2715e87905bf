"""Answering a file of requests into a file of records."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from lown.devices import dtype_name
from lown.files.entries import Entry, read_entries
from lown.files.journal import Journal
from lown.files.ranks import Ranks
from lown.model import Model
from lown.request import Request, changed_options


def run_settings(model: Model, options: Mapping[str, Any]) -> dict[str, Any]:
    """What decides the answers, and so must not change when a run resumes."""
    is_folder = model.name != "demo" and Path(model.name).is_dir()
    return {
        "model": str(Path(model.name).resolve()) if is_folder else model.name,
        "revision": model.revision,
        "family": model.family,
        "dtype": dtype_name(model.dtype),
        "pool_images": model.parts.vision.pool_images,
        "quantize": model.quantize,
        "adapter": model.adapter,
        "image_tokenizer": model.image_tokenizer,
        **changed_options(options),
    }


def answer_file(
    model: Model,
    source: str | os.PathLike,
    output: Path,
    defaults: Mapping[str, Any],
    budget: Mapping[str, Any],
    ranks: Ranks,
) -> tuple[int, list[str]]:
    """Returns the number of requests and, on the first process, the failed ones' errors."""
    entries = list(read_entries(source, defaults))
    asked = {
        str(entry.id): entry.fingerprint for entry in entries if isinstance(entry.request, Request)
    }

    def refuse_other_requests(done: Mapping[str, str]) -> None:
        for key, answered in done.items():
            if asked.get(key) != answered:
                raise ValueError(
                    f"{output} answers a request (id {key}) that {source} has changed or lacks: "
                    "use another output file"
                )

    journal = Journal(
        output, "answer", run_settings(model, defaults), ranks, lambda record: record["fingerprint"]
    )
    errors = []
    with journal.resumed(refuse_other_requests):
        todo = [
            e for e in entries if isinstance(e.request, ValueError) or str(e.id) not in journal.done
        ]
        mine = todo[ranks.rank :: ranks.size]
        skipped = (len(entries) - len(todo)) // ranks.size
        with tqdm(
            total=skipped + len(mine), initial=skipped, unit="request", disable=not ranks.is_first
        ) as bar:

            def write(entry: Entry, outcome: Any) -> None:
                if isinstance(outcome, Exception):
                    errors.append(f"{source}, line {entry.line}: {outcome}")
                content = (
                    {"error": errors[-1]} if isinstance(outcome, Exception) else outcome.to_dict()
                )
                journal.append(
                    {
                        "id": entry.id,
                        **content,
                        "line": entry.line,
                        "fingerprint": entry.fingerprint,
                    }
                )
                bar.update()

            for entry in mine:
                if isinstance(entry.request, ValueError):
                    write(entry, entry.request)
            readable = [
                (entry, entry.request) for entry in mine if isinstance(entry.request, Request)
            ]
            for index, outcome in model.generate_stream(
                [request for _, request in readable], **budget
            ):
                write(readable[index][0], outcome)
    return len(entries), [error for share in ranks.gather(errors) for error in share]
