"""One rank of test_distributed.py. Each scenario asserts for itself."""

import contextlib
import copy
import datetime
import io
import os
import sys

import pytest
import torch
import torch.distributed as dist

# Imported later, by the optimizer, it would keep the group alive, and Gloo can then abort at exit.
import torch.distributed.nn
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import sequence_scenarios
from helpers import assert_close, assert_equal
from sequence_scenarios import own_piece
from torchqrnn_cpp import QRNN, DropInLSTM, QRNNDecoder, QRNNState, QuasiLSTM, parallel, patched


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.causal = QRNN(4, 4, 2, window=2, save_prev_x=True)
        self.encoder = QRNN(4, 2, bidirectional=True, window=3, input_gate=True)
        self.decoder = QRNNDecoder(4, 6, 4)
        self.lstm = DropInLSTM(6, 4, 2, proj_size=2)
        self.quasi = QuasiLSTM(6, 4, 2, proj_size=2)
        with patched():
            self.patched = nn.LSTM(6, 4, 2, proj_size=2)
        self.h_0, self.c_0 = nn.Parameter(torch.randn(2, 1, 2)), nn.Parameter(torch.randn(2, 1, 4))

    def forward(self, x, lengths):
        y = self.causal(x)[0]
        y = self.decoder(y, *self.encoder(x, lengths=lengths), memory_lengths=lengths)[0]
        state = [part.expand(-1, x.size(1), -1) for part in (self.h_0, self.c_0)]
        layers = (self.lstm, self.quasi, self.patched)
        return sum(layer(y, state)[0] for layer in layers).sin().mean()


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


def fsdp_starts_as_a_whole_module_does(device):
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    # Each has a size that does not divide, and a range that shows a fan-in taken from a shard.
    for build in (
        lambda: DropInLSTM(3, 301, forget_bias=5),
        lambda: DropInLSTM(3, 301, stages=2, forget_bias=2, bidirectional=True),
        lambda: QRNN(50, 301, window=2),
        lambda: QRNNDecoder(50, 301, 70),
    ):
        torch.manual_seed(dist.get_rank() if device.type == "cpu" else 0)
        with torch.device("meta"):
            sharded = build()
        fully_shard(sharded, mesh=mesh).to_empty(device=device).reset_parameters()
        for own, whole in zip(sharded.parameters(), build().parameters(), strict=True):
            # Two draws from one range differ by less than its width, and by 0.41 of it typically.
            noise = own.full_tensor().cpu() - whole
            width = 2 * (whole.abs().max() if whole.abs().max() < 1 else 301**-0.5)
            assert noise.abs().max() < 1.02 * width
            assert 0.35 * width < noise.std() < 0.46 * width


def fsdp_keeps_a_float32_cell(device):
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    torch.manual_seed(0)
    model, x = QRNN(4, 4).to(device), torch.randn(5, 2, 4, device=device).bfloat16()
    state = QRNNState(torch.randn(1, 2, 4, device=device))
    expected = copy.deepcopy(model).bfloat16()(x, state)
    policy = MixedPrecisionPolicy(torch.bfloat16, cast_forward_inputs=False)
    assert_equal(fully_shard(model, mesh=mesh, mp_policy=policy)(x, state), expected)


def reaches_one_process_across_a_resume(build, wrap, loss, share):
    """`loss(model, x)` is of the whole batch for a bare model, and `share` makes a rank's of it."""
    torch.manual_seed(0)
    alone, batches = build(), torch.randn(4, 12, 4, 4, dtype=torch.float64)
    wrapped, saved = wrap(copy.deepcopy(alone)), io.BytesIO()
    optimizers = [torch.optim.SGD(model.parameters(), 0.5, 0.9) for model in (alone, wrapped)]
    for step, x in enumerate(batches.to(next(alone.parameters()).device)):
        if step == 2:
            torch.save((wrapped.state_dict(), optimizers[1].state_dict()), saved)
            wrapped = wrap(build())
            optimizers[1] = torch.optim.SGD(wrapped.parameters())
            states = torch.load(io.BytesIO(saved.getvalue()))
            for owner, state in zip((wrapped, optimizers[1]), states, strict=True):
                owner.load_state_dict(state)
        for optimizer, value in zip(optimizers, (loss(alone, x), share(wrapped, x)), strict=True):
            optimizer.zero_grad()
            value.backward()
            optimizer.step()
    assert_close(list(wrapped.parameters()), list(alone.parameters()))


def mean_loss(model, x):
    output, (_, c_n) = model(x)
    return output.sin().mean() + c_n.cos().mean()


def ddp_over_a_pipeline(device):
    other = torch.device("cuda", 1 - device.index) if device.type == "cuda" else device
    reaches_one_process_across_a_resume(
        lambda: QuasiLSTM(4, 4, 2, window=2).to(device).double(),
        lambda module: DistributedDataParallel(parallel.Pipeline(module, [device, other])),
        mean_loss,
        lambda model, x: mean_loss(model, own_piece(x, 1)),
    )


def ddp_over_sequences(device):
    """Four ranks: two halves of the batch by two halves of time."""
    time, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    data, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    reaches_one_process_across_a_resume(
        lambda: QuasiLSTM(4, 4, 2, window=2, bidirectional=True).to(device).double(),
        lambda module: DistributedDataParallel(
            parallel.SequenceParallel(module, time), process_group=data
        ),
        mean_loss,
        lambda model, x: mean_loss(model, own_piece(own_piece(x, 1, data), 0, time)) / 2,
    )


class Sometimes(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4, sparse=True)
        self.lstm, self.extra = QuasiLSTM(4, 4), QRNN(4, 4)

    def forward(self, tokens, uses_extra):
        y = self.lstm(self.embed(tokens))[0]
        return (self.extra(y)[0] if uses_extra else y).sin().mean()


def ddp_with_unused_sparse_and_uneven(device):
    """Rank r has r + 2 batches, and only rank 1 uses the extra layer."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    alone, tokens = Sometimes().to(device).double(), torch.randint(9, (ranks + 1, ranks, 5, 2))
    wrapped = DistributedDataParallel(copy.deepcopy(alone), find_unused_parameters=True)

    def descend(model, loss):
        model.zero_grad()
        loss.backward()
        torch.optim.SGD(model.parameters(), 0.5).step()

    for step, batches in enumerate(tokens.to(device)):
        losses = [alone(batches[r], r == 1) for r in range(ranks) if step < r + 2]
        descend(alone, sum(losses) / ranks)
    with wrapped.join():
        for batches in tokens[: rank + 2].to(device):
            descend(wrapped, wrapped(batches[rank], rank == 1))
    assert_close(list(wrapped.parameters()), list(alone.parameters()))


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
    torch.backends.cudnn.allow_tf32 = False
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=60))
    for scenario in scenarios:
        (vars(sequence_scenarios) | globals())[scenario](own_device)
        print(f"passed {scenario};", flush=True)
    dist.destroy_process_group()
    if any(scenario.startswith("fsdp") for scenario in scenarios):
        # FSDP's mesh keeps Gloo's threads alive, and they can abort the interpreter's exit.
        os._exit(0)
