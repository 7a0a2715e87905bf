"""Builds the C++ extension with CMake and ninja. If that fails, the install goes on without it."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
FAILURE_NOTE = "build_failure.txt"  # lown_kernels.extension reads it


class CMakeBuild(build_ext):
    def run(self) -> None:
        (extension,) = self.extensions
        target = Path(self.get_ext_fullpath(extension.name)).resolve()
        note = target.with_name(FAILURE_NOTE)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        note.unlink(missing_ok=True)
        try:
            build(target)
        except (ImportError, OSError, subprocess.CalledProcessError) as error:
            log = getattr(error, "output", None) or str(error)
            print(f"warning: lown's C++ extension was not built:\n{log}", file=sys.stderr)
            lines = log.splitlines()
            first = next((i for i, line in enumerate(lines) if "error" in line.lower()), 0)
            note.write_text(" ".join(" ".join(lines[first : first + 5]).split()))


def build(target: Path) -> None:
    import pybind11

    with tempfile.TemporaryDirectory() as folder:
        configure = [
            *("cmake", "-S", str(ROOT), "-B", folder, "-G", "Ninja"),
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DLOWN_SANITIZE={os.environ.get('LOWN_SANITIZE', 'OFF')}",
        ]
        for command in (configure, ["cmake", "--build", folder]):
            subprocess.run(
                command, check=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
        shutil.copy(Path(folder) / target.name, target)


setup(
    ext_modules=[Extension("lown_kernels._C", sources=[], optional=True)],
    cmdclass={"build_ext": CMakeBuild},
)
