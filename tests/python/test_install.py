"""Installing and linking, each tried outside the checkout. Those marked `install` compile anew."""

import json
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

import torchqrnn_cpp
from helpers import ROOT, run

DEPLOY = ROOT / "examples" / "cpp" / "deploy"
OUTSIDE = {"PYTHONPATH": ""}


def assert_trains(python, folder, env=None):
    output = run(python, DEPLOY / "train.py", "weights.pt", cwd=folder, env=env).stdout
    assert float(output.split()[-1]) < 1e-3


def assert_forecasts(prefix, folder):
    shutil.copytree(DEPLOY, folder / "project")
    run("cmake", "-S", "project", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=folder)
    run("cmake", "--build", "build", cwd=folder)
    words = run(folder / "build" / "forecast", "weights.pt", cwd=folder).stdout.split()
    assert float(words[1]) == pytest.approx(float(words[3]), abs=0.05)


def test_find_package_through_the_python_package(tmp_path):
    assert_trains(sys.executable, tmp_path)
    assert_forecasts(torchqrnn_cpp.cmake_prefix_path, tmp_path)


def test_the_module_prints_its_build():
    printed = json.loads(run(sys.executable, "-m", "torchqrnn_cpp").stdout)
    assert printed == torchqrnn_cpp.build_info()
    assert torch.__version__.startswith(printed["torch"])
    assert f'version = "{printed["version"]}"' in (ROOT / "pyproject.toml").read_text()


def test_another_torch_says_how_to_rebuild():
    program = "import torch; torch.__version__ = '2.99.0'; import torchqrnn_cpp"
    error = run(sys.executable, "-c", program, check=False).stderr.splitlines()[-1]
    assert error.startswith("ImportError")
    assert "2.99.0 is installed. Rebuild it" in error


def environment_with_torch(folder):
    """A fresh environment that borrows this one's torch, rather than download another."""
    venv.create(folder, with_pip=True, symlinks=True)
    # Before Python 3.12 it comes with a setuptools that is too old to build without isolation.
    run(folder / "bin" / "python", "-m", "pip", "uninstall", "--yes", "setuptools", env=OUTSIDE)
    packages = Path(sysconfig.get_path("platlib", "venv", {"platbase": folder}))
    for entry in Path(torch.__file__).parents[1].iterdir():
        if not entry.name.startswith(("torchqrnn", "pip")) and not (packages / entry.name).exists():
            (packages / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


@pytest.mark.install
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_pip_install(source, tmp_path):
    python = environment_with_torch(tmp_path / "venv")
    # The wheel is built as by default; the others as on a machine without a CUDA toolkit.
    building = {**OUTSIDE, "TORCHQRNN_CUDA": "AUTO" if source == "wheel" else "OFF"}
    run("git", "clone", "--quiet", ROOT, tmp_path / "clone")
    requirement = f"git+file://{tmp_path / 'clone'}"
    if source != "git":
        build = [
            python,
            "-m",
            "build",
            f"--{source}",
            "--no-isolation",
            "--outdir",
            "dist",
            "clone",
        ]
        run(*build, cwd=tmp_path, env=building, timeout=3600)
        (requirement,) = (tmp_path / "dist").iterdir()
    run(
        python,
        "-m",
        "pip",
        "install",
        "--no-cache-dir",
        requirement,
        cwd=tmp_path,
        env=building,
        timeout=3600,
    )
    shutil.rmtree(tmp_path / "clone")

    assert_trains(python, tmp_path, OUTSIDE)
    program = "import torchqrnn, torchqrnn_cpp; print(torchqrnn_cpp.cmake_prefix_path)"
    package = Path(run(python, "-c", program, cwd=tmp_path, env=OUTSIDE).stdout.strip())
    assert package.is_relative_to(tmp_path)
    assert (package / "py.typed").exists()
    if source == "wheel":
        assert_forecasts(package, tmp_path)
    else:
        program = """
import torch, torchqrnn_cpp
x = torch.ones(2, 2, 3)
layout = None, None, None, None, False, False
torch.ops.torchqrnn._sequence_window.default._op_dk(torch._C.DispatchKey.CUDA, x, None, 2, *layout)
"""
        error = run(python, "-c", program, cwd=tmp_path, env=OUTSIDE, check=False).stderr
        assert "built without CUDA" in error


@pytest.mark.install
def test_cmake_install(tmp_path):
    torch_root = f"-DTORCHQRNN_TORCH_ROOT={Path(torch.__file__).parent}"
    run(
        "cmake", "-S", ROOT, "-B", tmp_path / "cmake", "-GNinja", torch_root, "-DTORCHQRNN_CUDA=OFF"
    )
    run("cmake", "--build", tmp_path / "cmake", timeout=3600)
    run("cmake", "--install", tmp_path / "cmake", "--prefix", tmp_path / "prefix")
    shutil.rmtree(tmp_path / "cmake")
    assert_trains(sys.executable, tmp_path)
    assert_forecasts(tmp_path / "prefix", tmp_path)
