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


MIXED = "6.1, GPU-a1\\n9.0, GPU-b2\\n8.6, GPU-c3\\n"


@pytest.mark.parametrize(
    ("asked", "cards", "expected"),
    [
        ("TORCH_CUDA_ARCH_LIST=8.6 9.0+PTX", None, "<86-real;90>"),
        ("TORCH_CUDA_ARCH_LIST=Hopper", None, "<90>"),
        ("TORCH_CUDA_ARCH_LIST=Ampere;Ampere+Tegra", None, "<80-real;86;87-real>"),
        ("TORCH_CUDA_ARCH_LIST=native", "10.0\\n8.6\\n8.6\\n", "<86-real;100>"),
        ("TORCH_CUDA_ARCH_LIST=native", None, "shows no GPU"),
        ("TORCH_CUDA_ARCH_LIST=sm_90", None, "got 'sm_90'"),
        ("TORCH_CUDA_ARCH_LIST=6.0 9.0", None, "leaving out the architecture 6.0"),
        ("TORCH_CUDA_ARCH_LIST=5.2 6.0+PTX 6.1 9.0", None, "<90-real>"),
        ("TORCH_CUDA_ARCH_LIST=Maxwell;Pascal;Hopper", None, "<90>"),
        ("TORCH_CUDA_ARCH_LIST=6.0", None, "<>"),
        ("", "13.0\\n", "<120>"),
        ("", "10.3\\n10.0\\n12.0\\n", "<100;120>"),
        ("", None, "<75-real;80;90-real;100-real;120>"),
        ("", MIXED, "leaving out the GPU of compute capability 6.1"),
        ("", MIXED, "<86-real;90>"),
        ("CUDA_VISIBLE_DEVICES=2", MIXED, "<86>"),
        ("CUDA_VISIBLE_DEVICES=GPU-b,0", MIXED, "<90>"),
        ("CUDA_VISIBLE_DEVICES=0", MIXED, "<>"),
        ("CUDA_VISIBLE_DEVICES=", MIXED, "<75-real;80;90-real;100-real;120>"),
        ("CUDAARCHS=80-real;120", MIXED, "<80-real;120>"),
        ("-DCMAKE_CUDA_ARCHITECTURES=89", MIXED, "<89>"),
        ("-DCMAKE_CUDA_ARCHITECTURES=native", MIXED, "<86-real;90>"),
        ("-DCMAKE_CUDA_ARCHITECTURES=all", None, "<75-real;86-real;90-real;100-real;120>"),
    ],
)
def test_architectures(tmp_path, asked, cards, expected):
    known = "sm_61\\nsm_75\\nsm_120\\nsm_90\\nsm_86\\nsm_100\\n"
    env = with_programs(tmp_path, nvidia_smi=cards, nvcc=known)
    script = tmp_path / "show.cmake"
    script.write_text(
        f'include("{ROOT}/cmake/Architectures.cmake")\nmessage("<${{CMAKE_CUDA_ARCHITECTURES}}>")'
    )
    options, variables = ([asked], []) if asked.startswith("-D") else ([], asked.splitlines())
    clean = ["env", "-uTORCH_CUDA_ARCH_LIST", "-uCUDA_VISIBLE_DEVICES", "-uCUDAARCHS", *variables]
    command = [*clean, "cmake", "-DCMAKE_CUDA_COMPILER=nvcc", *options, "-P", script]
    assert expected in " ".join(run(*command, env=env, check=False).stderr.split())


def test_an_old_toolkit_is_refused(tmp_path):
    with_programs(tmp_path, nvcc="Cuda compilation tools, release 12.4, V12.4.131")
    torch_root = other_torch(tmp_path / "torch")
    (torch_root / "lib" / "libtorch_cuda.so").touch()
    (torch_root / "lib" / "libc10_cuda.so").write_text("libcudart.so.12")
    options = [f"-DCMAKE_CUDA_COMPILER={tmp_path}/nvcc", f"-DTORCHQRNN_TORCH_ROOT={torch_root}"]
    result = run("cmake", "-S", ROOT, "-B", tmp_path / "build", *options, check=False)
    assert "needs CUDA 12.6 or newer" in " ".join(result.stderr.split())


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
