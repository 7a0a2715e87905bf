"""Running the paper's benchmarks under the baseline and LOWN, through lmms-eval."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

import lown
from lown.decoding.settings import ACCEPT_ALL
from lown.evaluation.harness import paper
from lown.evaluation.harness.output import judge_failure, last_error, notes, read_results
from lown.evaluation.harness.paper import Benchmark
from lown.evaluation.harness.paper_table import Outcome
from lown.evaluation.harness.presets import PRESETS, find_preset
from lown.files.answering import answer_file
from lown.files.folders import PICTURE_SUFFIXES
from lown.files.outputs import write_text
from lown.files.ranks import Ranks
from lown.files.records import read_records

POLICIES = ("baseline", "lown")


@dataclass(frozen=True)
class Reproduction:
    """One run of `lown reproduce`, whose records and logs go into `folder`."""

    model: str
    folder: Path
    load_options: Mapping[str, object]
    batch_size: int
    processes: int = 1
    limit: int | None = None
    include_path: Path | None = None
    preset: str = "paper"
    allow_errors: bool = False

    def run(
        self, benchmarks: Sequence[Benchmark], stage: str, image_folders: Mapping[str, Path]
    ) -> list[Outcome]:
        """Return each benchmark's outcome. Decoding comes first, so no GPU waits for a judge."""
        in_harness = [b for b in benchmarks if b.task not in paper.CAPTION_TASKS]
        if in_harness and not importlib.util.find_spec("lmms_eval"):
            raise ValueError("the benchmarks need lmms-eval: install lown's `eval` extra")
        judged = [b.name for b in in_harness if b.needs_judge]
        if stage != "decode" and judged and not os.environ.get("OPENAI_API_KEY"):
            # Without one, the harness scores with random letters and empty answers.
            raise ValueError(
                f"{', '.join(judged)} need a judge: set OPENAI_API_KEY, or use --stage decode for "
                "now"
            )
        self.folder.mkdir(parents=True, exist_ok=True)
        if stage != "score":
            for task, images in image_folders.items():
                self._export_captions(task, images)
            for benchmark in in_harness:
                for policy in POLICIES:
                    self._run_harness(benchmark.task, policy, judge=False)
        outcomes = []
        for benchmark in benchmarks:
            scored = stage != "decode" and benchmark in in_harness
            scores = [self._score(benchmark, policy) for policy in POLICIES] if scored else None
            outcomes.append(Outcome(benchmark, scores, self._relative_flops(benchmark.task)))
        return outcomes

    def _records(self, task: str, policy: str) -> Path:
        return self.folder / f"{task}.{policy}.jsonl"

    def _relative_flops(self, task: str) -> float | None:
        paths = [self._records(task, policy) for policy in POLICIES]
        if not all(path.exists() for path in paths):
            return None
        baseline, ours = (
            {r["id"]: r["cost"]["executed_flops"] for r in read_records(path) if "cost" in r}
            for path in paths
        )
        both = baseline.keys() & ours.keys()
        return sum(ours[key] for key in both) / sum(baseline[key] for key in both) if both else None

    def _score(self, benchmark: Benchmark, policy: str) -> float:
        if not self._records(benchmark.task, policy).exists():
            raise ValueError(
                f"{self._records(benchmark.task, policy)}: no answers to score yet; run --stage "
                "decode first"
            )
        results = self._run_harness(benchmark.task, policy, judge=True).get(benchmark.task, {})
        figures = {
            key.partition(",")[0]: value
            for key, value in results.items()
            if "," in key and isinstance(value, (int, float))
        }
        names = benchmark.metrics or tuple(figures)[:1]
        if self.limit:  # the first samples may belong to only one of MME's two parts
            names = tuple(name for name in names if name in figures) or names
        if not names or not all(figures.get(name, -1) >= 0 for name in names):
            raise ValueError(
                f"lmms-eval gave no usable {' + '.join(names) or 'score'} for {benchmark.task}: "
                f"{figures}"
            )
        return benchmark.scale * sum(figures[name] for name in names)

    def _command(self, task: str, policy: str, judge: bool, results_folder: Path) -> list[str]:
        arguments = {
            "pretrained": self.model,
            "policy": policy,
            "records": self._records(task, policy),
            "retry_errors": not judge,  # so that scoring needs no model
            "allow_errors": self.allow_errors,
            **self.load_options,
        }
        if policy == "lown":
            arguments["accept"] = ACCEPT_ALL  # under any preset, since the table is the paper's
        if find_preset(self.preset, task) or not self.include_path:
            arguments["preset"] = self.preset
        if any("," in str(value) for value in arguments.values()):
            raise ValueError(
                "lmms-eval cannot take a comma in the model's or the output folder's path"
            )
        device = arguments.pop("device", None)
        flags = {
            "--model": "lown",
            "--model_args": ",".join(f"{name}={value}" for name, value in arguments.items()),
            "--tasks": task,
            "--batch_size": self.batch_size,
            "--output_path": results_folder,
            "--device": device,
            "--limit": self.limit,
            "--include_path": self.include_path,
        }
        command = [sys.executable, "-m"]
        if self.processes > 1 and not judge:
            command += ["torch.distributed.run", "--standalone"]
            command += [f"--nproc_per_node={self.processes}", "-m"]
        command += ["lmms_eval", "--log_samples"]
        for flag, value in flags.items():
            if value:
                command += [flag, str(value)]
        return command if judge else [*command, "--predict_only"]

    def _run_harness(self, task: str, policy: str, judge: bool) -> dict:
        stem = f"{task}.{policy}.{'score' if judge else 'decode'}"
        log = self.folder / f"{stem}.log"
        # A new folder, so that no stale results are read.
        results_folder = Path(tempfile.mkdtemp(prefix=f"{stem}.", dir=self.folder))
        command = self._command(task, policy, judge, results_folder)
        activity = "scoring" if judge else "decoding"
        print(f"{task}, {policy}: {activity}; the log is {log}", file=sys.stderr)
        with log.open("wb") as file:
            status = subprocess.run(
                command,
                env=_judge_environment(task),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
            ).returncode
        output = log.read_text(errors="replace")
        for note in notes(output):
            print(note, file=sys.stderr)
        results = read_results(results_folder)
        error = last_error(output)
        misjudged = (error or judge_failure(output, results_folder)) if judge else None
        if status or results is None or misjudged:
            cause = misjudged or error or "it wrote no results"
            raise OSError(f"lmms-eval failed on {task} under {policy} ({cause}); see {log}")
        return results

    def _export_captions(self, task: str, images: Path) -> None:
        """Write {file name: caption} for each policy."""
        pictures = [path for path in images.iterdir() if path.suffix.lower() in PICTURE_SUFFIXES]
        files = sorted(path.absolute() for path in pictures)[: self.limit]
        if not files:
            raise ValueError(f"{images}: the folder holds no images")
        requests = self.folder / f"{task}.requests.jsonl"
        rows = (
            {"id": file.name, "prompt": paper.CAPTION_PROMPT, "image": str(file)} for file in files
        )
        write_text(requests, "".join(json.dumps(row) + "\n" for row in rows))
        model = lown.load(self.model, **self.load_options)  # type: ignore[arg-type]
        for policy in POLICIES:
            options = {**PRESETS["paper"][task].options, "policy": policy}
            records = self._records(task, policy)
            _, errors = answer_file(
                model, requests, records, options, {"batch_size": self.batch_size}, Ranks()
            )
            if errors:
                raise ValueError(errors[0])
            captions = {
                each["id"]: each["text"] for each in read_records(records) if "text" in each
            }
            write_text(
                self.folder / f"{task}.{policy}.captions.json",
                json.dumps(captions, indent=1, sort_keys=True),
            )
        del model
        torch.cuda.empty_cache()  # the harness loads its own copy, in another process


def _judge_environment(task: str) -> dict[str, str]:
    """Return a task's variables. MMBench wants OPENAI_API_URL's endpoint, and others its base."""
    environment, endpoint = dict(os.environ), "/chat/completions"
    if url := environment.get("OPENAI_API_URL"):
        base = url.rstrip("/").removesuffix(endpoint)
        if task.startswith("mmbench"):
            environment["OPENAI_API_URL"] = base + endpoint
        elif any(task == benchmark.task for benchmark in paper.TABLE_1):
            environment["OPENAI_API_URL"] = base
    return environment
