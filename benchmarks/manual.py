"""Write the manual's tables of ops from the results in benchmarks/data.

After `python -m lown_kernels.bench --json > benchmarks/data/NAME.json`, run
`python -m benchmarks.manual`. In the page, a table follows a comment that names its file, its
clock, and any ops that it leaves out.
"""

import json
import re
from pathlib import Path

from lown_kernels.bench.tables import table

DATA = Path(__file__).with_name("data")
PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
_MARKED_TABLE = re.compile(r"(<!-- (\S+\.json) (\w+)(?: without ([\w ]+))? -->\n)(?:\|.*\n)*")


def with_current_tables(page: str) -> str:
    """Return the page with each marked table made again from its results."""

    def remake(match: re.Match) -> str:
        comment, file_name, clock, left_out = match.groups(default="")
        results = json.loads((DATA / file_name).read_text())["results"]
        shown = [each for each in results if clock in each and each["op"] not in left_out.split()]
        return f"{comment}{table(shown, clock)}\n"

    return _MARKED_TABLE.sub(remake, page)


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text()))
