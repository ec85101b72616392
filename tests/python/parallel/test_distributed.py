"""Several processes on loopback, in Python and in C++."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from helpers import BIN, run, torchrun

WORKERS = {
    "python": [Path(__file__).parents[1] / "distributed_worker.py"],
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


SEQUENCES = {
    "python": [
        "sequence_equals_the_loop",
        "sequence_in_every_precision",
        "sequence_with_zoneout",
        "sequence_with_one_seed_draws_a_mask_for_each_rank",
        "sequence_keeps_a_nan_in_its_document",
        "sequence_with_saved_history_hooks_and_no_batch",
        "sequence_under_activation_checkpointing",
        "sequence_with_shared_parts",
        "sequence_in_a_compiled_model",
        "sequence_with_a_mask_on_each_ranks_weights",
        "sequence_disagreements",
    ],
    "c++": ["sequence_equals_one_process", "sequence_disagreements"],
}
FSDP = ["fsdp", "fsdp_starts_as_a_whole_module_does", "fsdp_keeps_a_float32_cell"]


@pytest.mark.parametrize(
    "devices", ["cpu,cpu", pytest.param("cuda:1,cuda:0", marks=pytest.mark.two_gpus)]
)
@pytest.mark.slow
def test_two_ranks_over_gloo(language, devices):
    scenarios = ["ddp", "ddp_under_autocast", "different_models", "ddp_over_a_pipeline"]
    scenarios += ["ddp_with_unused_sparse_and_uneven"]
    if language == "c++":
        scenarios += ["ddp_after_changes", "ddp_names_unused", "ddp_buffers", "ddp_join_options"]
    elif devices == "cpu,cpu":
        scenarios += FSDP
    assert_scenarios_pass(language, "gloo", devices, scenarios)


@pytest.mark.slow
def test_four_ranks_over_gloo(language, device):
    scenarios = [*SEQUENCES[language], "ddp_over_sequences", "ddp_with_unused_sparse_and_uneven"]
    devices = ",".join(["cuda:0" if device == "cuda" else device] * 4)
    assert_scenarios_pass(language, "gloo", devices, scenarios)


@pytest.mark.parametrize("scenario", ["rank_1_dies", "sequence_rank_1_dies"])
@pytest.mark.slow
def test_a_dead_rank_fails_the_other(language, scenario):
    assert_scenarios_pass(language, "gloo", "cpu,cpu", [scenario], survivors=1)


@pytest.mark.cuda
def test_one_rank_over_nccl(language):
    scenarios = [*FSDP, "sequence_in_every_precision", "sequence_with_zoneout"]
    if language == "c++":
        scenarios = ["nccl", "ddp_join_options", "sequence_equals_one_process"]
    assert_scenarios_pass(language, "nccl", "cuda:0", ["ddp", *scenarios])


@pytest.mark.slow
def test_no_thread_of_gloos_outlasts_its_group(tmp_path):
    """One that does can abort the program at exit, now and then."""
    program = tmp_path / "train.py"
    program.write_text("""
import pathlib, pytest, torch, torch.distributed as dist, torchqrnn_cpp as q
def count_threads():
    names = pathlib.Path("/proc/self/task").glob("*/comm")
    return sum("gloo" in name.read_text() for name in names)
dist.init_process_group("gloo")
model = q.parallel.SequenceParallel(q.QuasiLSTM(4, 4, window=2))
optimizer = torch.optim.Adam(model.parameters())
loss, unused = (model(torch.randn(5, 2, 4))[0].sum() for _ in range(2))
loss.backward()
assert count_threads() > 0
dist.destroy_process_group()
assert count_threads() == 0
with pytest.raises(RuntimeError, match="destroyed before backward"):
    unused.backward()
""")
    torchrun(2, program)


@pytest.mark.slow
def test_cpp_ranks_start_afresh_after_a_restart():
    """The store stays, and machines need not agree on how often they have restarted."""
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
    launcher = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    launcher["TORCHELASTIC_USE_AGENT_STORE"] = "True"

    def start(rank, restarts, delay):
        time.sleep(delay)
        own = {"RANK": str(rank), "TORCHELASTIC_RESTART_COUNT": str(restarts)}
        return run(BIN / "distributed_worker", "gloo", "cpu", "ddp_buffers", env=launcher | own)

    for restarts, delays in [((0, 0), (0, 0)), ((0, 0), (0, 1)), ((1, 0), (1, 0))]:
        with ThreadPoolExecutor() as pool:
            results = list(pool.map(start, (0, 1), restarts, delays))
        assert [result.stdout for result in results] == ["passed ddp_buffers;\n"] * 2


@pytest.mark.slow
def test_cpp_ranks_are_restarted_by_torchrun():
    worker = [*WORKERS["c++"], "gloo", "cpu,cpu", "fails_once", "ddp_buffers"]
    assert torchrun(2, "--max-restarts=1", *worker).stdout.count("passed ddp_buffers;") == 2


def test_cpp_without_a_launcher_says_how_to_start():
    result = run(BIN / "distributed_worker", "gloo", "cpu", "ddp", check=False)
    assert result.returncode == 1
    assert "torchrun --no-python" in result.stderr
