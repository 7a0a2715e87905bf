"""Reading data sets: the same table from every form, memory under a limit, and rows per second.

`python -m benchmarks.data_sets [--earlier CHECKOUT]` needs the `data` extra, and 1 GB in the
temporary folder. With `--earlier`, the time is set beside that of another checkout of lown.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet
from PIL import Image

import lown
from benchmarks.measuring import report_figure
from lown.demo import PROMPT
from lown.evaluation import compare, demo_samples, read_samples
from lown.evaluation.table import comparison_cells, markdown_table
from tests.files import data_forms

ROOT = Path(__file__).parent.parent
TIMED_ROWS = 100_000
TIMING = """
import sys, time
from lown.evaluation import read_samples
started = time.process_time()
read_samples(sys.argv[1])
print(time.process_time() - started)
"""


def compare_forms(folder: Path) -> None:
    """Evaluate the same 50 scenes in each form, and say whether the tables are equal."""
    model = lown.load("demo", "cpu")
    rows = []
    for sample in demo_samples(50):
        (picture,) = sample.request.images
        answer = model.generate(PROMPT, [picture], policy="baseline").text
        rows.append({"question": PROMPT, "image": data_forms.png_bytes(picture), "answer": answer})
    tables = []
    for form in data_forms.FORMS[:5]:
        (folder / form.__name__).mkdir()
        samples = read_samples(form(folder / form.__name__, rows))
        cells = comparison_cells(compare(model, samples))
        time_column = cells[0].index("time")
        tables.append([row[:time_column] + row[time_column + 1 :] for row in cells])
        print(f"{form.__name__}: {'the same' if tables[-1] == tables[0] else 'ANOTHER'} table")
    print(markdown_table(tables[0]), flush=True)


def write_photographs(path: Path, count: int, row_group_size: int) -> None:
    """Write JPEGs of smooth noise, which take as much room as small photographs."""
    rng = np.random.default_rng(0)
    jpegs = []
    for _ in range(100):
        encoded = io.BytesIO()
        noise = Image.fromarray(rng.integers(256, size=(48, 64, 3), dtype=np.uint8))
        noise.resize((400, 300)).save(encoded, "JPEG")
        jpegs.append(encoded.getvalue())
    # A reader ignores what follows a JPEG's end. It keeps Parquet from storing repeats once.
    cells = [{"bytes": jpegs[index % 100] + b"%d" % index} for index in range(count)]
    table = pyarrow.table({"image": cells, "question": [PROMPT] * count})
    pyarrow.parquet.write_table(table, path, row_group_size=row_group_size)


def compare_memory(folder: Path) -> None:
    """Run `lown evaluate --limit 100` on 2,000 and on 20,000 embedded photographs."""
    for layout, row_group_size in (("row groups of 100", 100), ("one row group", 20_000)):
        peaks = []
        for count in (2_000, 20_000):
            path = folder / "photographs.parquet"
            write_photographs(path, count, row_group_size)
            flags = [
                "--model",
                "demo",
                "--device",
                "cpu",
                "--steps",
                "1",
                "--limit",
                "100",
                "--json",
            ]
            printed = run_python(ROOT, "-m", "lown", "evaluate", "--data", path, *flags)
            peaks.append(json.loads(printed)["peak_memory_bytes"])
            name = f"{layout}, {count:,} rows in {path.stat().st_size / 1e6:.0f} MB"
            report_figure(f"peak memory, {name}", peaks[-1] / 1e6, "MB")
        report_figure(f"peak memory, {layout}", peaks[1] / peaks[0], "times the smaller file's")


def compare_times(folder: Path, earlier: Path | None) -> None:
    """Read 100,000 rows as samples. The checkouts take turns, and the best of three counts."""
    rows = [
        {"question": f"What is in picture {index}?", "image": f"{index}.png", "answer": "a cat"}
        for index in range(TIMED_ROWS)
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data_forms.write_tsv(folder / "rows.tsv", rows)
    checkouts = [ROOT, earlier] if earlier else [ROOT]
    for name in ("rows.jsonl", "rows.tsv"):
        rounds = [
            [float(run_python(checkout, "-c", TIMING, folder / name)) for checkout in checkouts]
            for _ in range(3)
        ]
        best = np.min(rounds, axis=0)
        report_figure(f"{TIMED_ROWS:,} {name}", best[0], "s of CPU time")
        if earlier:
            report_figure(f"{TIMED_ROWS:,} {name}", best[0] / best[1], f"of {earlier}'s time")


def run_python(checkout: Path, *arguments: object) -> str:
    """Return what a new process prints that imports lown from `checkout`."""
    command = [sys.executable, *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": str(checkout.resolve())}
    done = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--earlier", type=Path, help="another checkout of lown")
    parser.add_argument("--only", choices=["forms", "memory", "time"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if args.only in (None, "forms"):
            compare_forms(Path(name))
        if args.only in (None, "memory"):
            compare_memory(Path(name))
        if args.only in (None, "time"):
            compare_times(Path(name), args.earlier)


if __name__ == "__main__":
    main()
