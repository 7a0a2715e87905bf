import os
import shutil

import pytest

from support.helpers import python


def test_a_failed_build_installs_anyway_and_says_why(tmp_path, pytestconfig):
    pytest.importorskip("pybind11")
    root = pytestconfig.rootpath
    shutil.copytree(
        root / "lown_kernels", tmp_path / "lown_kernels", ignore=shutil.ignore_patterns("*.so")
    )
    environment = os.environ | {"CXX": "/absent/compiler"}
    built = python(
        "setup.py", "-q", "build_ext", "--build-lib", tmp_path, cwd=root, env=environment
    )
    assert built.returncode == 0, built.stderr

    # An editable install would supply the checkout's extension, so block the import.
    program = (
        "import sys; sys.modules['lown_kernels._C'] = None\n"
        "import torch, lown_kernels\n"
        "print([int(lown_kernels.predict(torch.tensor([0.0, 1.0]))[0]) for _ in range(2)])"
    )
    done = python("-c", program, cwd=tmp_path)
    assert done.stdout == "[1, 1]\n" and done.stderr.count("slower reference backend") == 1
    assert "its build failed" in done.stderr and "/absent/compiler" in done.stderr
