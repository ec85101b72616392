"""What ragged batches and resets cost, in `QuasiLSTM` called eagerly with default flags."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_sequence, pad_sequence, unpack_sequence

import exact
from cases import MODES, Case, make_call, tolerance_of
from timing import Call, Row, compare, compare_peaks, require_close, time_eagerly
from workloads import DEEP, RL, WIDE
from workloads import REVIEWS as BATCH_FIRST_REVIEWS

RESET_RATE = 0.02

REVIEWS = replace(BATCH_FIRST_REVIEWS, batch_first=False)
ONE_LONG = Case("one long", 4505, 100, 64, 64)
RAGGED = [REVIEWS, Case("one layer", 4096, 256, 320, 320), ONE_LONG]
WITH_RESETS = [WIDE, DEEP, Case("long", 65536, 1, 256, 256, bidirectional=True), RL]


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


def check_piece(module: exact.Stack, output: Tensor, piece: Tensor) -> None:
    """One sequence's output, and the gradient that it sends to the first weight."""
    results = output, exact.stack(module, piece)
    grads = [torch.autograd.grad(r.square().sum(), module.all_weights[0][0])[0] for r in results]
    for got, wanted in (results, grads):
        require_close(got, wanted, tolerance_of(module, piece), repr(module))


def against(
    table: str, case: Case, calls: dict[str, Call], mode: str, device: torch.device
) -> Iterator[Row]:
    """The second call's time and peak memory over the first one's."""
    title = f"{device.type}: {table}"
    base, other = time_eagerly(calls, device, 15).values()
    yield compare(title, case.name, base, other, series=f"{mode} time")
    under, over = calls.values()
    yield compare_peaks(title, case.name, under, over, device, f"{mode} memory")


def ragged_batches(device: torch.device) -> Iterator[Row]:
    for case in (sized_for(device, case) for case in RAGGED):
        module = case.module(device)
        lengths = [case.steps] + [5] * (case.batch - 1) if case is ONE_LONG else case.lengths()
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
