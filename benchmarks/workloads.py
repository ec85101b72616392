"""Whole stacks as people run them: against their own products' limit, and against torch's."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import nn

import exact
from cases import MODES, Case, check, data_of, forced_path, make_call, precisions, tolerance_of
from timing import Call, Row, Timing, compare, compare_peaks, require_close, time_eagerly

WIDE = Case("wide", 512, 256, 320, 320)
DEEP = Case("deep", 256, 128, 512, 512, layers=4, window=2)
REVIEWS = Case("reviews", 2000, 64, 300, 256, 2, 2, True, batch_first=True, packed="skewed")
LARGE = [
    WIDE,
    Case("large", 500, 128, 1024, 1024),
    DEEP,
    Case("speech", 800, 32, 160, 512, 5, 1, True, batch_first=True, packed="uniform"),
    REVIEWS,
    Case("awd", 70, 20, 400, 1550, layers=3),
]
NARROW = [
    Case("river", 365, 256, 32, 256),
    Case("separation", 256, 512, 64, 128, bidirectional=True),
]
#: In float16, cuDNN runs these in its persistent kernel, as it does *large*.
PERSISTENT = [
    Case("", *sizes)
    for sizes in (
        (1024, 16, 768, 768),
        (1000, 8, 128, 128),
        (200, 128, 256, 256),
        (50, 32, 512, 512),
    )
]
RL = Case("rl", 16, 64, 512, 256)
SMALL = [
    Case("ptb", 105, 20, 640, 640, layers=2, window=2),
    Case("tagger", 60, 32, 300, 256, 2, 1, True, batch_first=True, packed="uniform"),
    Case("forecast", 96, 256, 8, 128, layers=2, batch_first=True),
    RL,
]
STEP = Case("step", 1, 1, 512, 512, layers=3)

SQUARE = 8192
# Long enough that the host runs ahead of the GPU, as it does in a training loop.
SAMPLE_SECONDS = 0.02

SHARE = "share of the limit"


def large_product(autocast: bool, device: torch.device) -> Call:
    a, b = torch.randn(2, SQUARE, SQUARE, device=device, dtype=torch.bfloat16 if autocast else None)
    # The operator follows nn.LSTM's switch for TF32.
    return partial(nn.functional.linear if autocast else torch.ops.torchqrnn._linear, a, b, None)


def limit(module: nn.Module, tokens: int, mode: str, product: Timing) -> Timing:
    """The time of the stack's own products on real tokens, at the large product's rate."""
    weights = sum(parameter.numel() for parameter in module.parameters() if parameter.dim() == 2)
    multiplications = weights * tokens * (3 if mode == "training" else 1)
    return Timing(product.median * multiplications / SQUARE**3, product.spread)


def measure(case: Case, device: torch.device, versus: str = "", share: str = "") -> Iterator[Row]:
    """Fill the tables against torch's layer and against the limit, where they are given a title."""
    module, rival, batch = case.module(device), case.rival(device), case.input(device)
    tokens = data_of(batch).numel() // case.features
    for precision, autocast in precisions(device).items():
        check(module, batch, autocast)
        for mode in MODES:
            series = f"{precision} {mode}"
            calls = {"ours": make_call(module, batch, mode, autocast)}
            if versus:
                calls["rival"] = make_call(rival, batch, mode, autocast)
            yardstick = {"product": large_product(autocast, device)} if share else {}
            times = time_eagerly(calls | yardstick, device, 5, SAMPLE_SECONDS)
            if share:
                least = limit(module, tokens, mode, times["product"])
                rate = 2e-6 * SQUARE**3 / times["product"].median
                yield compare(share, case.name, times["ours"], least, series=series, tflops=rate)
            if versus:
                table = f"{versus}: speed-up over nn.{rival.mode}"
                yield compare(table, case.name, times["ours"], times["rival"], series=series)
            if versus and device.type == "cuda":
                table = f"{versus}: peak memory over nn.{rival.mode}'s"
                yield compare_peaks(table, case.name, calls["rival"], calls["ours"], device, series)


def workloads_for(device: torch.device, kind: str = "QuasiLSTM") -> Iterator[Case]:
    """A CPU gets a tenth of each batch."""
    for case in (*LARGE, *NARROW, *SMALL):
        batch = case.batch if device.type == "cuda" else round(case.batch / 10)
        yield replace(case, batch=batch, kind=kind)


def quasi_lstm(device: torch.device) -> Iterator[Row]:
    for case in workloads_for(device):
        share = SHARE if device.type == "cuda" and case in LARGE else ""
        yield from measure(case, device, f"{device.type} workloads", share)


def in_float16(device: torch.device) -> Iterator[Row]:
    """Both layers hold float16 weights, which is cuDNN at its best."""
    for case in (*workloads_for(device), *PERSISTENT):
        name = case.name or str((case.steps, case.batch, case.units))
        module, rival = case.module(device).half(), case.rival(device).half()
        batch = case.input(device).half()
        check(module, batch)
        for mode in MODES:
            calls = {"ours": make_call(module, batch, mode), "rival": make_call(rival, batch, mode)}
            times = time_eagerly(calls, device, 5, SAMPLE_SECONDS).values()
            yield compare("float16: speed-up over nn.LSTM", name, *times, series=mode)


def another_kind(kind: str, device: torch.device) -> Iterator[Row]:
    for case in workloads_for(device, kind):
        yield from measure(case, device, f"{device.type} {kind}")


def streamed_steps(device: torch.device) -> Iterator[Row]:
    """One step with a state."""
    x = torch.randn(2, 1, STEP.features, device=device)
    first, second = x.split(1)
    table = f"{device.type} step: speed-up over torch's layer"
    for kind in ("QuasiLSTM", "QuasiGRU", "one stage"):
        case = replace(STEP, kind=kind)
        module, rival = case.module(device), case.rival(device)
        expected = exact.stack(module, x[:, 0])[1:]
        for precision, autocast in precisions(device).items():
            with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, autocast):
                ours = partial(module, second, module(first)[1])
                other = partial(rival, second, rival(first)[1])
                require_close(ours()[0][0], expected, tolerance_of(module, x, autocast), kind)
                times = time_eagerly({"ours": ours, "rival": other}, device, 15).values()
            yield compare(table, kind, *times, series=precision)


def portable(device: torch.device) -> Iterator[Row]:
    with forced_path("portable"):
        for case in LARGE:
            yield from measure(case, device, share=f"{SHARE}, portable path")


def one_thread(device: torch.device) -> Iterator[Row]:
    """With backward on the calling thread, which saves waking autograd's own."""
    with torch.autograd.set_multithreading_enabled(False):
        for case in (REVIEWS, LARGE[-1]):
            yield from measure(case, device, share=f"{SHARE}, one thread")


def over_its_product(device: torch.device) -> Iterator[Row]:
    module = replace(WIDE, kind="one stage").module(device).bfloat16()
    x = data_of(WIDE.input(device)).bfloat16()
    check(module, x)
    with torch.no_grad():
        calls: dict[str, Call] = {
            "product": partial(nn.functional.linear, x, *module.parameters()),
            "layer": partial(module, x),
        }
        product, layer = time_eagerly(calls, device, 25).values()
    yield compare("time over cuBLAS's product alone", "wide", product, layer, series="bfloat16")


def unaligned(device: torch.device) -> Iterator[Row]:
    for steps, batch in ((70, 20), (500, 64)):
        cases = [Case("", steps, batch, units, units) for units in (1552, 1550)]
        stacks = [(case.module(device), case.input(device)) for case in cases]
        for precision, autocast in precisions(device).items():
            check(*stacks[1], autocast)
            for mode in MODES:
                calls = {
                    str(n): make_call(*stack, mode, autocast) for n, stack in enumerate(stacks)
                }
                even, odd = time_eagerly(calls, device).values()
                table = "time of a layer of 1550 over one of 1552"
                yield compare(table, f"({steps}, {batch})", even, odd, series=f"{precision} {mode}")
