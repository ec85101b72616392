"""Stacks to measure, their batches, and the calls that are timed."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

import exact
from timing import Call, require_close
from torchqrnn_cpp import DropInLSTM, QuasiGRU, QuasiLSTM

MODES = ("inference", "training")
KINDS: dict[str, Callable[..., exact.Stack]] = {
    "QuasiLSTM": QuasiLSTM,
    "QuasiGRU": QuasiGRU,
    "one stage": DropInLSTM,
}


@dataclass(frozen=True)
class Case:
    name: str
    steps: int
    batch: int
    features: int
    units: int
    layers: int = 1
    window: int = 1
    bidirectional: bool = False
    batch_first: bool = False
    packed: str = ""
    """How the lengths of a packed batch are drawn: "uniform" or "skewed"."""
    kind: str = "QuasiLSTM"

    def module(self, device: torch.device) -> exact.Stack:
        return KINDS[self.kind](
            self.features, self.units, self.layers, batch_first=self.batch_first,
            bidirectional=self.bidirectional, window=self.window, device=device,
        )  # fmt: skip

    def rival(self, device: torch.device) -> nn.RNNBase:
        """The layer of torch's that it replaces."""
        return (nn.GRU if self.kind == "QuasiGRU" else nn.LSTM)(
            self.features, self.units, self.layers, batch_first=self.batch_first,
            bidirectional=self.bidirectional, device=device,
        )  # fmt: skip

    def lengths(self) -> list[int]:
        """T * U(0.2, 1) or T * exp(N(-2.4, 0.8^2)), and one of T."""
        generator = torch.Generator().manual_seed(0)
        if self.packed == "uniform":
            shares = 0.2 + 0.8 * torch.rand(self.batch - 1, generator=generator)
        else:
            shares = (0.8 * torch.randn(self.batch - 1, generator=generator) - 2.4).exp()
        return [self.steps, *(self.steps * shares).long().clamp(1, self.steps).tolist()]

    def sequences(self, lengths: list[int], device: torch.device) -> list[Tensor]:
        return [torch.randn(length, self.features, device=device) for length in lengths]

    def input(self, device: torch.device) -> Tensor | PackedSequence:
        if self.packed:
            return pack_sequence(self.sequences(self.lengths(), device), enforce_sorted=False)
        sizes = (self.batch, self.steps) if self.batch_first else (self.steps, self.batch)
        return torch.randn(*sizes, self.features, device=device)


def data_of(batch: Any) -> Tensor:
    data: Tensor = batch.data if isinstance(batch, PackedSequence) else batch
    return data


@contextlib.contextmanager
def forced_path(path: str) -> Iterator[None]:
    before = os.environ.get("TORCHQRNN_PATH", "auto")
    os.environ["TORCHQRNN_PATH"] = path
    try:
        yield
    finally:
        os.environ["TORCHQRNN_PATH"] = before


def precisions(device: torch.device) -> dict[str, bool]:
    """Whether each is autocast."""
    return {"TF32": False, "bfloat16": True} if device.type == "cuda" else {"float32": False}


def make_call(
    module: nn.Module, batch: Any, mode: str, autocast: bool = False, **arguments: Any
) -> Call:
    """Training is forward, and backward to the input and the weights."""

    def forward() -> Tensor:
        return data_of(module(batch, **arguments)[0])

    run = (
        torch.autocast(data_of(batch).device.type, torch.bfloat16)(forward) if autocast else forward
    )
    if mode == "inference":
        return torch.no_grad()(run)
    sources = [data_of(batch).requires_grad_(), *module.parameters()]
    grad = torch.randn_like(run())
    return lambda: torch.autograd.grad(run(), sources, grad)


def tolerance_of(module: exact.Stack, data: Tensor, autocast: bool = False) -> float:
    rounding = 2**-10 if data.is_cuda else 1e-5
    rounding = 2**-7 if autocast or data.dtype == torch.bfloat16 else rounding
    # A turn's error adds up over the steps that a cell remembers.
    return rounding * module.num_layers * (1 if isinstance(module, DropInLSTM) else 4)


def check(module: exact.Stack, batch: Any, autocast: bool = False) -> None:
    """Hold the whole batch's call to float64, by its first sequence's output and gradients."""

    def first_sequence(whole: Any) -> Tensor:
        if isinstance(whole, PackedSequence):
            return unpack_sequence(whole)[0]
        sequence: Tensor = whole[0] if module.batch_first else whole[:, 0]
        return sequence

    data = data_of(batch).requires_grad_()
    with torch.autocast(data.device.type, torch.bfloat16, autocast):
        trained = first_sequence(module(batch)[0])
        with torch.no_grad():
            inferred = first_sequence(module(batch)[0])
    expected = exact.stack(module, first_sequence(batch))
    sources, grad = [data, *module.parameters()], torch.randn_like(trained)
    actual = [inferred, trained, *torch.autograd.grad(trained, sources, grad)]
    wanted = [expected, expected, *torch.autograd.grad(expected, sources, grad.double())]
    for got, right in zip(actual, wanted, strict=True):
        require_close(got, right, tolerance_of(module, data, autocast), repr(module))
