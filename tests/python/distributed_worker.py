"""One rank of test_distributed.py. Each scenario asserts for itself."""

import contextlib
import copy
import datetime
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from helpers import assert_close
from torchqrnn_cpp import QRNN, DropInLSTM, QRNNDecoder


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.causal = QRNN(4, 4, 2, window=2, save_prev_x=True)
        self.encoder = QRNN(4, 2, bidirectional=True, window=3, input_gate=True)
        self.decoder = QRNNDecoder(4, 6, 4)
        self.lstm = DropInLSTM(6, 4, 2, proj_size=2)
        self.two_stages = DropInLSTM(6, 4, 2, proj_size=2, stages=2)
        self.h_0, self.c_0 = nn.Parameter(torch.randn(2, 1, 2)), nn.Parameter(torch.randn(2, 1, 4))

    def forward(self, x, lengths):
        y = self.causal(x)[0]
        y = self.decoder(y, *self.encoder(x, lengths=lengths), memory_lengths=lengths)[0]
        state = [part.expand(-1, x.size(1), -1) for part in (self.h_0, self.c_0)]
        return (self.lstm(y, state)[0] + self.two_stages(y, state)[0]).sin().mean()


def train(model, device, share, accumulate):
    """Three steps, each over two batches, of which this rank sees `share`."""
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    generator = torch.Generator().manual_seed(1)
    for _ in range(3):
        optimizer.zero_grad()
        for context in (accumulate, contextlib.nullcontext):
            x = torch.randn(5, 4, 4, generator=generator, dtype=torch.float64)
            with context():
                model(x[:, share].to(device), [5, 2, 0, 4][share]).backward()
        optimizer.step()


def reaches_one_process(device, wrap, accumulate=lambda wrapped: wrapped.no_sync):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    alone = Everything().to(device).double()
    wrapped = wrap(copy.deepcopy(alone))
    train(alone, device, slice(None), contextlib.nullcontext)
    train(wrapped, device, slice(rank * 4 // ranks, (rank + 1) * 4 // ranks), accumulate(wrapped))
    actual = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in wrapped.parameters()]
    assert_close(actual, list(alone.parameters()))


def never_accumulating(_):
    return contextlib.nullcontext


def ddp(device):
    reaches_one_process(device, DistributedDataParallel)
    reaches_one_process(device, lambda m: DistributedDataParallel(m, gradient_as_bucket_view=True))
    # Torch's static graph cannot begin inside no_sync.
    reaches_one_process(
        device, lambda m: DistributedDataParallel(m, static_graph=True), never_accumulating
    )


def ddp_under_autocast(device):
    torch.manual_seed(0)
    alone, x = Everything().to(device), torch.randn(5, 2, 4, device=device)
    wrapped = DistributedDataParallel(copy.deepcopy(alone))
    for model in (alone, wrapped):
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(x, [5, 2])
        loss.backward()
    assert_close(*([p.grad for p in model.parameters()] for model in (wrapped, alone)))


def fsdp(device):
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))

    def shard(model):
        inner = [model.causal.layers[0].linear, model.causal.layers[1], model.decoder, model.lstm]
        for module in (*inner, model.encoder, model):
            fully_shard(module, mesh=mesh)
        return model

    reaches_one_process(device, shard, never_accumulating)


def different_models(device):
    with pytest.raises(RuntimeError, match="same model across all ranks"):
        DistributedDataParallel(QRNN(4, 4, 1 + dist.get_rank()).to(device))


def rank_1_dies(device):
    model = DistributedDataParallel(QRNN(4, 4).to(device))
    if dist.get_rank() == 1:
        os._exit(0)
    with pytest.raises(RuntimeError, match="(?i)connection|timed out"):
        model(torch.ones(3, 2, 4, device=device))[0].sum().backward()


if __name__ == "__main__":
    backend, devices, *scenarios = sys.argv[1:]
    own_device = torch.device(devices.split(",")[int(os.environ["RANK"])])
    if own_device.type == "cuda":
        torch.cuda.set_device(own_device)
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=60))
    for scenario in scenarios:
        globals()[scenario](own_device)
        print(f"passed {scenario};", flush=True)
    dist.destroy_process_group()
    # FSDP's mesh keeps Gloo's threads alive, and one that outlasts the interpreter can abort it.
    os._exit(0)
