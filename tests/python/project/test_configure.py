"""What CMake and make decide before anything is compiled."""

import os
from pathlib import Path

import pytest
import torch

import torchqrnn_cpp
from helpers import ROOT, run

TORCH = Path(torch.__file__).parent


def with_programs(folder, **outputs):
    """An environment whose PATH starts with programs that print these, or fail for None."""
    for name, output in outputs.items():
        program = folder / name.replace("_", "-")
        program.write_text("#!/bin/sh\n" + ("exit 1" if output is None else f"printf '{output}'"))
        program.chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}


@pytest.mark.parametrize(
    ("asked", "cards", "expected"),
    [
        ("8.6 9.0+PTX", None, "86-real;90"),
        ("Hopper", None, "90"),
        ("Ampere;Ampere+Tegra", None, "80-real;86;87-real"),
        ("native", "10.0\\n8.6\\n8.6\\n", "86-real;100"),
        ("", "13.0\\n", "120"),
        ("", None, "75-real;80-real;90-real;100-real;120"),
        ("native", None, "shows no GPU"),
        ("sm_90", None, "got 'sm_90'"),
    ],
)
def test_architectures(tmp_path, asked, cards, expected):
    env = with_programs(tmp_path, nvidia_smi=cards, nvcc="sm_75\\nsm_120\\nsm_90\\n")
    script = tmp_path / "show.cmake"
    script.write_text(
        f'include("{ROOT}/cmake/Architectures.cmake")\nmessage("<${{CMAKE_CUDA_ARCHITECTURES}}>")'
    )
    command = ["cmake", "-DCMAKE_CUDA_COMPILER=nvcc", "-P", script]
    result = run(*command, env=env | {"TORCH_CUDA_ARCH_LIST": asked}, check=False)
    printed = " ".join(result.stderr.split())
    assert printed == f"<{expected}>" if expected[0].isdigit() else expected in printed


@pytest.mark.parametrize(
    ("target", "cards", "expected"),
    [("demo", None, "OFF"), ("demo", "GPU 0", "AUTO"), ("build", None, "AUTO")],
)
def test_the_demo_compiles_cuda_only_for_a_gpu(tmp_path, target, cards, expected):
    command = ["env", "-uTORCHQRNN_CUDA", "-uMAKEFLAGS", "make", "-n", "-f", ROOT / "Makefile"]
    env = with_programs(tmp_path, nvidia_smi=cards)
    planned = run(*command, target, "PYTHON=python3", cwd=tmp_path, env=env).stdout
    assert f"-DTORCHQRNN_CUDA={expected}" in planned


def other_torch(folder):
    """Has this torch's version, and a config that says where it is, as torch's does."""
    (folder / "lib").mkdir(parents=True)
    (folder / "lib" / "libtorch_cpu.so").touch()
    (folder / "include").symlink_to(TORCH / "include")
    (folder / "TorchConfig.cmake").write_text(f'set(TORCH_INSTALL_PREFIX "{folder}")')
    return folder


@pytest.mark.parametrize(
    "ours", ["find_package(torchqrnn REQUIRED)", f"add_subdirectory({ROOT} own)"]
)
@pytest.mark.parametrize("torch_comes_first", [True, False])
def test_one_program_has_one_torch(tmp_path, ours, torch_comes_first):
    other = other_torch(tmp_path / "other")
    calls = [f"find_package(Torch REQUIRED PATHS {other} NO_DEFAULT_PATH)", ours]
    lines = [
        "cmake_minimum_required(VERSION 3.25)",
        "project(app CXX)",
        *(calls if torch_comes_first else reversed(calls)),
    ]
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    options = [f"-DCMAKE_PREFIX_PATH={torchqrnn_cpp.cmake_prefix_path}", "-DTORCHQRNN_CUDA=OFF"]
    result = run("cmake", "-S", tmp_path, "-B", tmp_path / "build", *options, check=False)
    if torch_comes_first:
        assert result.returncode == 0, result.stderr
    else:
        assert "but find_package(Torch) found" in " ".join(result.stderr.split())
