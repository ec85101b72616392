"""Drives the CMake build. The metadata is in pyproject.toml."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
ANY_TORCH = "torch>=2.11"


def find_torch() -> Path | None:
    """Return the torch that the package will run with.

    pip's build isolation hides it by environment variables, which `python -E` ignores.
    """
    program = (
        "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    )
    for flags in ([], ["-E"]):
        found = subprocess.run(
            [sys.executable, *flags, "-c", program], capture_output=True, text=True
        )
        if found.returncode == 0:
            return Path(found.stdout.splitlines()[-1])
    return None


def torch_requirement(folder: Path | None) -> str:
    """A build works with its own torch only."""
    for own in metadata.distributions(name="torch", path=[str(folder.parent)]) if folder else ():
        return f"torch=={own.version.partition('+')[0]}"
    return ANY_TORCH


TORCH = find_torch()


class CMakeBuild(build_ext):
    def run(self) -> None:
        # In place or not, CMake installs straight into the folder of the package.
        package = Path(self.get_ext_fullpath("torchqrnn_cpp._C")).resolve().parent
        build = Path(self.build_temp or "build").resolve()
        options = [
            "-GNinja",
            "-DTORCHQRNN_PYTHON=ON",
            f"-DTORCHQRNN_WHEEL={not self.inplace}",
            f"-DTORCHQRNN_CUDA={os.environ.get('TORCHQRNN_CUDA', 'AUTO')}",
            f"-DTORCHQRNN_TORCH_ROOT={TORCH}",
            f"-DPython_EXECUTABLE={sys.executable}",
        ]
        jobs = os.environ.get("MAX_JOBS", str(len(os.sched_getaffinity(0))))
        subprocess.run(["cmake", "-S", ROOT, "-B", build, *options], check=True)
        subprocess.run(
            ["cmake", "--build", build, "--target", "_C", "--parallel", jobs], check=True
        )
        subprocess.run(["cmake", "--install", build, "--prefix", package], check=True)


setup(
    ext_modules=[Extension("torchqrnn_cpp._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    # Only where there is none: a torch fetched for the build could differ from the user's.
    setup_requires=[] if TORCH else [ANY_TORCH],
    install_requires=[torch_requirement(TORCH)],
)
