"""A part of the package imports only the parts above it in docs/architecture.md."""

import ast
import graphlib
from pathlib import Path

import pytest

import lown_kernels

ROOT = Path(__file__).parent.parent
ORDER = [
    *(
        "errors",
        "devices",
        "progress",
        "paths",
        "digests",
        "layers",
        "checkpoints",
        "text",
        "formats",
        "vision",
    ),
    *("decoding", "models", "request", "engine", "integrations", "model", "files", "demo"),
    *("evaluation", "server", "cli"),
]
ENTRY_POINTS = ["__init__", "__main__"]


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_part_has_its_place():
    parts = {path.relative_to(ROOT / "lown").parts[0] for path in (ROOT / "lown").rglob("*.py")}
    assert {part.removesuffix(".py") for part in parts} == {*ORDER, *ENTRY_POINTS}


@pytest.mark.parametrize("part", ORDER)
def test_a_part_imports_only_those_above_it(part):
    allowed = ORDER[: ORDER.index(part) + 1]
    for path in [*(ROOT / "lown").glob(f"{part}.py"), *(ROOT / "lown" / part).rglob("*.py")]:
        for name in imported_names(path):
            package, inner, *_ = [*name.split("."), None]
            if package == "lown":
                # The package's own names, such as lown.load, lead as far down as model.py.
                assert (inner if inner in ORDER else "model") in allowed, f"{path} imports {name}"


def test_the_kernels_never_import_the_engine():
    for path in (ROOT / "lown_kernels").rglob("*.py"):
        assert "lown" not in [name.partition(".")[0] for name in imported_names(path)], path


def test_the_engine_uses_only_the_public_names_of_the_kernels():
    public = {f"lown_kernels.{name}" for name in lown_kernels.__all__}
    for path in (ROOT / "lown").rglob("*.py"):
        used = {name for name in imported_names(path) if name.startswith("lown_kernels")}
        assert used <= public, path


def test_no_files_of_the_kernels_import_each_other_in_a_circle():
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "lown_kernels").rglob("*.py")
    }
    imports = {}
    for module, path in paths.items():
        names = (
            name if name in paths else name.rpartition(".")[0] for name in imported_names(path)
        )
        imports[module] = {name for name in names if name in paths}
    imports["lown_kernels.backends"].add("lown_kernels.gpu")  # which it imports at first use
    graphlib.TopologicalSorter(imports).prepare()


def test_an_op_has_the_same_file_name_in_each_folder():
    for path in (ROOT / "lown_kernels" / "ops").glob("*.py"):
        assert all((path.parents[1] / each / path.name).exists() for each in ("gpu", "reference"))
