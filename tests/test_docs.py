import re
from pathlib import Path

import pytest

from lown.models.loading import FAMILIES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_python_snippets_run_in_any_folder(page, monkeypatch, tmp_path, capsys):
    """A block of text straight after a snippet is what it prints."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lown.models.loading.FAMILIES", dict(FAMILIES))
    names = {}
    pattern = r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?"
    for snippet, shown in re.findall(pattern, page.read_text(), re.DOTALL):
        assert not re.search(r"^(from|import) (examples|tests|benchmarks)", snippet, re.MULTILINE)
        exec(snippet, names)
        assert shown in ("", capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_manual_names_every_public_name():
    """Flags are left to --help. A name counts when it stands in code, as `name` or `a.name(b)`."""
    code = " ".join(re.findall(r"`[^`\n]+`", "".join(page.read_text() for page in PAGES)))
    documented = set(re.findall(r"\w+", code))
    pinned = (ROOT / "tests" / "public_api.txt").read_text().splitlines()
    names = {line.partition("(")[0] for line in pinned if not line.startswith("lown ")}
    assert sorted(name for name in names if name.rpartition(".")[2] not in documented) == []
