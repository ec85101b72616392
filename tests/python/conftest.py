import os

import pytest
import torch

import torchqrnn_cpp

GPUS = torch.cuda.device_count() if torchqrnn_cpp.build_info()["cuda"] else 0


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and GPUS < 1:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("two_gpus") and GPUS < 2:
        pytest.skip("needs two GPUs")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("TORCHQRNN_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"may not be skipped: {report.longrepr}"
    return report


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded_and_exact():
    torch.manual_seed(0)
    # The old switch, since torch.export fails once the new one has been used.
    torch.backends.cudnn.allow_tf32 = False
    # Torch's older ONNX exporter leaves this off when the model raises, as a refusal does.
    torch.set_autocast_cache_enabled(True)


@pytest.fixture(autouse=True, scope="session")
def loopback_only():
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
