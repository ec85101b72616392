"""What ragged batches and resets cost, in `DropInLSTM` called eagerly with default flags."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence, pad_sequence, unpack_sequence

import exact
from layers import TF32_TOLERANCE
from timing import Call, Row, compare, peak_bytes, require_close, time_eagerly
from torchqrnn_cpp import DropInLSTM

RESET_RATE = 0.02
MODES = ("inference", "training")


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

    def module(self, device: torch.device) -> DropInLSTM:
        return DropInLSTM(
            self.features, self.units, self.layers, bidirectional=self.bidirectional,
            window=self.window, device=device,
        )  # fmt: skip

    def skewed_lengths(self) -> list[int]:
        """T * exp(N(-2.4, 0.8^2)), and one of T."""
        draws = torch.randn(self.batch - 1, generator=torch.Generator().manual_seed(0))
        shares = (0.8 * draws - 2.4).exp()
        return [self.steps, *(self.steps * shares).long().clamp(1, self.steps).tolist()]

    def sequences(self, lengths: list[int], device: torch.device) -> list[Tensor]:
        return [torch.randn(length, self.features, device=device) for length in lengths]


REVIEWS = Case("reviews", 2000, 64, 300, 256, layers=2, window=2, bidirectional=True)
ONE_LONG = Case("one long", 4505, 100, 64, 64)
RAGGED = [REVIEWS, Case("one layer", 4096, 256, 320, 320), ONE_LONG]
WITH_RESETS = [
    Case("wide", 512, 256, 320, 320),
    Case("deep", 256, 128, 512, 512, layers=4, window=2),
    Case("long", 65536, 1, 256, 256, bidirectional=True),
    Case("rl", 16, 64, 512, 256),
]


def sized_for(device: torch.device, case: Case) -> Case:
    """The CPU gets a sixteenth of the large batches, or of a single sequence."""
    if (
        device.type == "cuda"
        or case.steps * case.batch * case.units < 2**24
        or case in (REVIEWS, ONE_LONG)
    ):
        return case
    return (
        replace(case, batch=case.batch // 16)
        if case.batch > 1
        else replace(case, steps=case.steps // 16)
    )


def data_of(batch: Any) -> Tensor:
    data: Tensor = batch.data if isinstance(batch, PackedSequence) else batch
    return data


def make_call(module: nn.Module, batch: Any, mode: str, **arguments: Any) -> Call:
    """Training is forward, and backward to the input and the weights."""
    if mode == "inference":
        return torch.no_grad()(lambda: module(batch, **arguments))
    sources = [data_of(batch).requires_grad_(), *module.parameters()]
    grad = torch.randn_like(data_of(module(batch, **arguments)[0]))
    return lambda: torch.autograd.grad(data_of(module(batch, **arguments)[0]), sources, grad)


def check_piece(module: DropInLSTM, output: Tensor, piece: Tensor) -> None:
    """One sequence's output, and the gradient that it sends to the first weight."""
    results = output, exact.drop_in_lstm(module, piece)
    grads = [torch.autograd.grad(r.square().sum(), module.all_weights[0][0])[0] for r in results]
    for got, wanted in (results, grads):
        require_close(got, wanted, TF32_TOLERANCE if piece.is_cuda else 1e-5, repr(module))


def against(
    table: str, case: Case, calls: dict[str, Call], mode: str, device: torch.device
) -> Iterator[Row]:
    """The second call's time and peak memory over the first one's."""
    title = f"{device.type}: {table}"
    base, other = time_eagerly(calls, device, 15).values()
    yield compare(title, case.name, base, other, series=f"{mode} time")
    peaks = [peak_bytes(call, device) for call in calls.values()]
    yield {
        "table": title,
        "case": case.name,
        "series": f"{mode} memory",
        "ratio": peaks[1] / peaks[0],
        "bytes": peaks,
    }


def ragged_batches(device: torch.device) -> Iterator[Row]:
    for case in (sized_for(device, case) for case in RAGGED):
        module = case.module(device)
        lengths = (
            [case.steps] + [5] * (case.batch - 1) if case is ONE_LONG else case.skewed_lengths()
        )
        sequences = case.sequences(lengths, device)
        skewed, padded = pack_sequence(sequences, False), pad_sequence(sequences)
        even = pack_sequence(
            case.sequences([sum(lengths) // case.batch] * case.batch, device), False
        )
        check_piece(module, unpack_sequence(module(skewed)[0])[-1], sequences[-1])
        check_piece(module, module(padded, lengths=lengths)[0][:, 0], sequences[0])
        for mode in MODES:
            calls = {
                "even": make_call(module, even, mode),
                "skewed": make_call(module, skewed, mode),
            }
            yield from against("a skewed packed batch over an even one", case, calls, mode, device)
            calls = {
                "packed": calls["skewed"],
                "padded": make_call(module, padded, mode, lengths=lengths),
            }
            yield from against("that batch padded, over packed", case, calls, mode, device)


def reviews_memory(device: torch.device) -> Iterator[Row]:
    case = REVIEWS
    packed = pack_sequence(case.sequences(case.skewed_lengths(), device), False)
    lstm = nn.LSTM(case.features, case.units, case.layers, bidirectional=True, device=device)
    for name, module in {"DropInLSTM": case.module(device), "nn.LSTM": lstm}.items():
        for mode in MODES:
            peak = peak_bytes(make_call(module, packed, mode), device)
            yield {
                "table": "reviews: peak memory in MB",
                "case": name,
                "series": mode,
                "ratio": peak / 1e6,
            }


def resets(device: torch.device) -> Iterator[Row]:
    for case in (sized_for(device, case) for case in WITH_RESETS):
        module = case.module(device)
        x = torch.randn(case.steps, case.batch, case.features, device=device)
        flags = torch.rand(case.steps, case.batch, device=device) < RESET_RATE
        flags[-9:, -1] = torch.arange(9, device=device) == 0
        check_piece(module, module(x, resets=flags)[0][-9:, -1], x[-9:, -1])
        for mode in MODES:
            calls = {
                "none": make_call(module, x, mode),
                "resets": make_call(module, x, mode, resets=flags),
            }
            yield from against("resets at 2% of the steps, over none", case, calls, mode, device)
