"""Several processes on loopback, in Python and in C++."""

from pathlib import Path

import pytest

from helpers import BIN, run, torchrun

WORKERS = {
    "python": [Path(__file__).with_name("distributed_worker.py")],
    "c++": ["--no-python", BIN / "distributed_worker"],
}


@pytest.fixture(params=WORKERS)
def language(request):
    return request.param


def assert_scenarios_pass(language, backend, devices, scenarios, survivors=None):
    ranks = len(devices.split(","))
    output = torchrun(ranks, *WORKERS[language], backend, devices, *scenarios).stdout
    for scenario in scenarios:
        assert output.count(f"passed {scenario};") == (survivors or ranks), output


@pytest.mark.parametrize(
    "devices", ["cpu,cpu", pytest.param("cuda:1,cuda:0", marks=pytest.mark.two_gpus)]
)
def test_two_ranks_over_gloo(language, devices):
    scenarios = ["ddp", "ddp_under_autocast", "different_models"]
    scenarios += ["fsdp"] if (language, devices) == ("python", "cpu,cpu") else []
    assert_scenarios_pass(language, "gloo", devices, scenarios)


def test_a_dead_rank_fails_the_other(language):
    assert_scenarios_pass(language, "gloo", "cpu,cpu", ["rank_1_dies"], survivors=1)


@pytest.mark.cuda
def test_one_rank_over_nccl(language):
    scenarios = ["ddp", "fsdp"] if language == "python" else ["ddp"]
    assert_scenarios_pass(language, "nccl", "cuda:0", scenarios)


def test_cpp_without_a_launcher_says_how_to_start():
    result = run(BIN / "distributed_worker", "gloo", "cpu", "ddp", check=False)
    assert result.returncode == 1
    assert "torchrun --no-python" in result.stderr
