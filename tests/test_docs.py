import re
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import lown_kernels
from benchmarks import manual
from lown.models.loading import FAMILIES
from support.helpers import answer, demo_request

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
REFERENCES = {
    "lown.evaluation": ["evaluation-api.md"],
    "lown": ["api.md"],
    "lown_kernels": ["kernels.md", "eight-bit.md", "automata.md"],
}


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
    """A name must stand in its package's reference, and a member in a section with its class.

    Flags are left to --help.
    """
    sections = {package: list(names_by_section(pages)) for package, pages in REFERENCES.items()}
    pinned = (ROOT / "tests" / "public_api.txt").read_text().splitlines()
    missing = []
    for name in sorted({line.partition("(")[0] for line in pinned if not line.startswith("lown ")}):
        package = next(package for package in REFERENCES if name.startswith(f"{package}."))
        words = set(name.removeprefix(f"{package}.").split("."))
        if not any(words <= section for section in sections[package]):
            missing.append(name)
    assert missing == []


def names_by_section(pages):
    """The words that stand in each section's heading or in its `code`."""
    for page in pages:
        for section in (ROOT / "docs" / page).read_text().split("\n## "):
            heading = section.partition("\n")[0]
            yield set(re.findall(r"\w+", " ".join([heading, *re.findall(r"`[^`\n]+`", section)])))


def test_the_manuals_tables_are_those_of_the_stored_results():
    page = manual.PAGE.read_text()
    assert manual.with_current_tables(page) == page
    assert manual.with_current_tables(page.replace("| `attend` |", "| `other` |")) == page


def test_the_manuals_loop_takes_the_forwards_that_generate_takes(demo):
    page = (ROOT / "docs" / "own-decoder.md").read_text()
    names = {"torch": torch, **vars(lown_kernels)}
    exec(re.search(r"def decode_with_lown.*?\n\n\n", page, re.DOTALL)[0], names)
    end_of_turn = demo.tokenizer.token_id("<|eot_id|>")
    for index in range(4):
        request = demo_request(index)
        forward = Mock(side_effect=demo.prepare(request.prompt, request.images))
        tokens = names["decode_with_lown"](forward, 48, demo.mask_id, end_of_turn, demo.banned)
        expected = answer(demo, request)
        looks = sum(with_image for (_, with_image), _ in forward.call_args_list)
        assert (tokens, looks) == (expected.tokens, expected.cost.full_forwards)
