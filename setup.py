"""Drives the CMake build. The metadata is in pyproject.toml."""

import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


def find_torch() -> Path | None:
    """Return the torch that the package will run with.

    pip's build isolation hides it from imports, but it is still in this interpreter's folders.
    """
    spec = importlib.util.find_spec("torch")
    if spec is not None and spec.origin is not None:
        return Path(spec.origin).parent
    schemes = [sysconfig.get_default_scheme()]
    if sys.prefix == sys.base_prefix:
        schemes.insert(0, sysconfig.get_preferred_scheme("user"))
    folders = (Path(sysconfig.get_path("platlib", scheme)) / "torch" for scheme in schemes)
    return next((folder for folder in folders if (folder / "version.py").exists()), None)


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
            f"-DTORCHQRNN_TORCH_ROOT={find_torch()}",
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
    setup_requires=[] if find_torch() else ["torch>=2.11"],
)
