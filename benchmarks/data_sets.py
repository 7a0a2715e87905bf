"""Reading data sets: the same table from every form, memory under a limit, and growth with size.

`python -m benchmarks.data_sets` needs the `data` extra, and 1 GB in the temporary folder.
"""

import argparse
import io
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet
from PIL import Image

import lown
from benchmarks.measuring import extra_peak_bytes, report_figure
from lown.demo import PROMPT
from lown.evaluation import compare, demo_samples, read_samples
from lown.evaluation.table import comparison_cells, markdown_table
from support import data_forms

ROOT = Path(__file__).parent.parent
TIMED_ROWS = (10_000, 100_000)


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
            printed = run_lown("evaluate", "--data", path, *flags)
            peaks.append(json.loads(printed)["peak_memory_bytes"])
            name = f"{layout}, {count:,} rows in {path.stat().st_size / 1e6:.0f} MB"
            report_figure(f"peak memory, {name}", peaks[-1] / 1e6, "MB")
        report_figure(f"peak memory, {layout}", peaks[1] / peaks[0], "times the smaller file's")


def compare_sizes(folder: Path) -> None:
    """Read the usual number of rows as samples, and ten times as many."""
    for count in TIMED_ROWS:
        rows = [
            {"question": f"What is in picture {index}?", "image": f"{index}.png", "answer": "a cat"}
            for index in range(count)
        ]
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (folder / "rows.json").write_text(json.dumps(rows))
        data_forms.write_tsv(folder / "rows.tsv", rows)
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet")
        # Each picture lies far from its text, which is the hardest order for a compressed tar.
        files = {row["image"]: b"a picture" for row in rows}
        files |= {f"{index}.json": json.dumps(row).encode() for index, row in enumerate(rows)}
        data_forms.write_tar(folder / "rows.tgz", files, "w:gz")
        for path in sorted(folder.glob("rows.*")):
            read_samples(path, 1)  # the imports are not timed
            started = time.process_time()
            peak = extra_peak_bytes(partial(read_samples, path))
            report_figure(f"{count:,} {path.name}", time.process_time() - started, "s of CPU time")
            report_figure(f"{count:,} {path.name}", peak / 1e6, "MB")


def run_lown(*arguments: object) -> str:
    """Return what the command prints, in a new process."""
    command = [sys.executable, "-m", "lown", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["forms", "memory", "time"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if args.only in (None, "forms"):
            compare_forms(Path(name))
        if args.only in (None, "memory"):
            compare_memory(Path(name))
        if args.only in (None, "time"):
            compare_sizes(Path(name))


if __name__ == "__main__":
    main()
