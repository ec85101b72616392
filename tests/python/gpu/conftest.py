import pytest
import torch

from gpu_paths import EPSILON


@pytest.fixture(params=["portable", "fused"])
def path(request, monkeypatch):
    monkeypatch.setenv("TORCHQRNN_PATH", request.param)
    return request.param


@pytest.fixture(params=EPSILON)
def precision(request):
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    yield request.param
    torch.backends.cuda.matmul.allow_tf32 = False
