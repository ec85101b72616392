"""Installing and linking, each tried outside the checkout. Those marked `install` compile anew."""

import json
import re
import shutil
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
import torch

import torchqrnn_cpp
from helpers import ROOT, python_samples, run

DEPLOY = ROOT / "examples" / "cpp" / "deploy"
OUTSIDE = {"PYTHONPATH": ""}
TUTORIAL = "\n".join(python_samples(ROOT / "docs" / "tutorial.md"))

CONVERTS_AND_TRAINS = """
import torch, torchqrnn_cpp
torch.manual_seed(0)
model, x = torchqrnn_cpp.convert(torch.nn.LSTM(1, 8)), torch.randn(9, 32, 1)
optimizer, losses = torch.optim.Adam(model.parameters(), 0.05), []
for _ in range(100):
    optimizer.zero_grad()
    losses.append((model(x)[0][1:, :, :1] - x[:-1].tanh() / 2).square().mean())
    losses[-1].backward()
    optimizer.step()
assert type(model) is torchqrnn_cpp.QuasiLSTM and losses[-1] < losses[0] / 10, losses[::99]
"""


def assert_trains(python, folder, env=None):
    output = run(python, DEPLOY / "train.py", "weights.pt", cwd=folder, env=env).stdout
    assert float(output.split()[-1]) < 1e-3


def assert_forecasts(prefix, folder):
    shutil.copytree(DEPLOY, folder / "project")
    run("cmake", "-S", "project", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=folder)
    run("cmake", "--build", "build", cwd=folder)
    words = run(folder / "build" / "forecast", "weights.pt", cwd=folder).stdout.split()
    assert float(words[1]) == pytest.approx(float(words[3]), abs=0.05)


@pytest.mark.slow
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


def lend_torch(packages):
    """Links to this environment's packages, rather than download another torch."""
    for entry in Path(torch.__file__).parents[1].iterdir():
        if not entry.name.startswith(("torchqrnn", "pip")) and not (packages / entry.name).exists():
            (packages / entry.name).symlink_to(entry)


def environment_with_torch(folder):
    venv.create(folder, with_pip=True, symlinks=True)
    # Before Python 3.12 it comes with a setuptools that is too old to build without isolation.
    run(folder / "bin" / "python", "-m", "pip", "uninstall", "--yes", "setuptools", env=OUTSIDE)
    lend_torch(Path(sysconfig.get_path("platlib", "venv", {"platbase": folder})))
    return folder / "bin" / "python"


def environment_over_a_system_with_torch(folder):
    """The system is a copy of this interpreter, whose site-packages hold torch."""
    system, library = folder.with_name("system"), Path(sysconfig.get_path("stdlib"))
    python = system / "bin" / "python3"
    python.parent.mkdir(parents=True)
    shutil.copy(Path(sys.executable).resolve(), python)
    (system / "lib" / library.name).mkdir(parents=True)
    for entry in library.iterdir():
        if entry.name != "site-packages":
            (system / "lib" / library.name / entry.name).symlink_to(entry)
    (system / "include").symlink_to(Path(sys.base_prefix, "include"))
    packages = Path(
        run(python, "-c", "import site; print(site.getsitepackages()[0])").stdout.strip()
    )
    assert packages.is_relative_to(system)
    packages.mkdir(parents=True)
    lend_torch(packages)
    run(python, "-m", "venv", "--system-site-packages", folder, env=OUTSIDE)
    return folder / "bin" / "python"


def pip_install(python, *arguments, cuda="OFF"):
    env = {**OUTSIDE, "TORCHQRNN_CUDA": cuda}
    run(
        python, "-m", "pip", "install", "--no-cache-dir", *arguments, cwd="/", env=env, timeout=3600
    )


def assert_is_installed(python, folder, env=OUTSIDE):
    """Returns the package's folder."""
    shutil.rmtree(folder / "clone")
    assert_trains(python, folder, env)
    run(python, "-c", CONVERTS_AND_TRAINS, cwd=folder, env=env)
    run(python, "-c", TUTORIAL, cwd=folder, env=env)
    program = "import torchqrnn, torchqrnn_cpp; print(torchqrnn_cpp.cmake_prefix_path)"
    package = Path(run(python, "-c", program, cwd=folder, env=env).stdout.strip())
    assert package.is_relative_to(folder)
    assert (package / "py.typed").exists()
    (installed,) = metadata.distributions(name="torchqrnn_cpp", path=[str(package.parent)])
    assert f"torch=={metadata.version('torch').partition('+')[0]}" in installed.requires
    return package


@pytest.fixture
def clone(tmp_path):
    run("git", "clone", "--quiet", ROOT, tmp_path / "clone")
    return tmp_path / "clone"


def built(python, clone, kind, cuda):
    command = [python, "-m", "build", f"--{kind}", "--no-isolation", "--outdir", "dist", clone]
    run(*command, cwd=clone.parent, env={**OUTSIDE, "TORCHQRNN_CUDA": cuda}, timeout=3600)
    (file,) = (clone.parent / "dist").iterdir()
    return file


@pytest.mark.install
def test_a_wheel_beside_torch_and_in_another_folder(clone, tmp_path):
    python = environment_with_torch(tmp_path / "venv")
    wheel = built(python, clone, "wheel", "AUTO")
    pip_install(python, "--no-deps", "--target", tmp_path / "target", wheel)
    elsewhere = assert_is_installed(python, tmp_path, {"PYTHONPATH": str(tmp_path / "target")})
    assert_forecasts(elsewhere, tmp_path)

    pip_install(python, wheel)
    for folder in ("target", "project", "build"):
        shutil.rmtree(tmp_path / folder)
    clone.mkdir()
    assert_forecasts(assert_is_installed(python, tmp_path), tmp_path)


@pytest.mark.install
def test_the_sdist_under_isolation_without_cuda(clone, tmp_path):
    python = environment_with_torch(tmp_path / "venv")
    pip_install(python, built(python, clone, "sdist", "OFF"))
    libraries = sorted(assert_is_installed(python, tmp_path).rglob("*.so"))
    needed = re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "--dynamic", *libraries).stdout)
    assert "libtorch_cpu.so" in needed
    assert [name for name in needed if re.search("cuda|^libcu|nccl", name)] == []
    program = """
import pytest, torch, torchqrnn_cpp
assert not torchqrnn_cpp.build_info()["cuda"]
if torch.cuda.is_available():
    with pytest.raises(RuntimeError, match="built without CUDA"):
        torchqrnn_cpp.QuasiLSTM(3, 4).cuda()(torch.ones(2, 2, 3).cuda())
"""
    run(python, "-c", program, cwd=tmp_path, env=OUTSIDE)


@pytest.mark.install
def test_git_under_isolation_with_system_packages(clone, tmp_path):
    python = environment_over_a_system_with_torch(tmp_path / "venv")
    pip_install(python, f"git+file://{clone}")
    assert not assert_is_installed(python, tmp_path).with_name("torch").exists()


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
