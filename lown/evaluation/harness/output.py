"""Reading what lmms-eval wrote. It exits 0 after an error, and scores on when its judge fails."""

import json
import re
from pathlib import Path
from typing import Any

NOTE_OPENING = "lown: note: "
ERROR_OPENING = "lown: error: "


def notes(log: str) -> list[str]:
    """Return what the plugin told the user, such as how many samples failed."""
    return re.findall(f"{NOTE_OPENING}.*", log)


def read_results(folder: Path) -> dict[str, Any] | None:
    """Return each task's metrics, or None if the run wrote none."""
    # Some tasks end their submission files' names in the same way.
    files = [path for path in folder.rglob("*results.json") if path.parent.name != "submissions"]
    return json.loads(max(files).read_bytes())["results"] if files else None


def last_error(log: str) -> str | None:
    plain = re.sub(r"\x1b\[[0-9;]*m", "", log)
    errors = re.findall(
        rf"(?:\| ERROR +\|.*? - |^\w*Error: |{ERROR_OPENING})(.*)", plain, re.MULTILINE
    )
    return errors[-1][:500] if errors else None


def judge_failure(log: str, folder: Path) -> str | None:
    """Return how the judge failed, if it did so with no error in the log and a plausible score."""
    if "GPT API failed to answer" in log:  # MMBench then draws a random letter
        return "the judge gave no answer"
    for path in folder.rglob("*_samples_*.jsonl"):
        with path.open("rb") as lines:
            for sample in map(json.loads, lines):
                # LLaVA-Bench averages these in, and two of them make a score of 100.
                if -1 in sample.get("gpt_eval_llava_all", {}).get("scores", ()):
                    return f"the judge gave no marks for sample {sample['doc_id']}"
    return None
