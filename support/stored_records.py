import csv
from pathlib import Path

STORED = Path(__file__).parents[1] / "tests" / "files" / "format_1"


def read_csv(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
