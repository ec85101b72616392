"""Whole stacks as people run them: against their own products' limit, and against nn.LSTM."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import nn

import exact
from cases import MODES, Case, check, data_of, forced_path, make_call
from timing import Call, Row, Timing, compare, compare_peaks, require_close, time_eagerly
from torchqrnn_cpp import QRNN, DropInLSTM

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
MEMORY = "peak memory over nn.LSTM's"


def large_product(autocast: bool, device: torch.device) -> Call:
    a, b = torch.randn(2, SQUARE, SQUARE, device=device, dtype=torch.bfloat16 if autocast else None)
    # The operator follows nn.LSTM's switch for TF32.
    return partial(nn.functional.linear if autocast else torch.ops.torchqrnn._linear, a, b, None)


def limit(module: nn.Module, tokens: int, mode: str, product: Timing) -> Timing:
    """The time of the stack's own products on real tokens, at the large product's rate."""
    weights = sum(parameter.numel() for parameter in module.parameters() if parameter.dim() == 2)
    multiplications = weights * tokens * (3 if mode == "training" else 1)
    return Timing(product.median * multiplications / SQUARE**3, product.spread)


def precisions(device: torch.device) -> dict[str, bool]:
    """Whether each is autocast."""
    return {"TF32": False, "bfloat16": True} if device.type == "cuda" else {"float32": False}


def measure(case: Case, device: torch.device, versus: str = "", share: str = "") -> Iterator[Row]:
    """Fill the tables against nn.LSTM and against the limit, where they are given a title."""
    module, lstm, batch = case.module(device), case.lstm(device), case.input(device)
    tokens = data_of(batch).numel() // case.features
    for precision, autocast in precisions(device).items():
        check(module, batch, autocast)
        for mode in MODES:
            series = f"{precision} {mode}"
            calls = {"ours": make_call(module, batch, mode, autocast)}
            if versus:
                calls["lstm"] = make_call(lstm, batch, mode, autocast)
            yardstick = {"product": large_product(autocast, device)} if share else {}
            times = time_eagerly(calls | yardstick, device, 5, SAMPLE_SECONDS)
            if share:
                least = limit(module, tokens, mode, times["product"])
                rate = 2e-6 * SQUARE**3 / times["product"].median
                yield compare(share, case.name, times["ours"], least, series=series, tflops=rate)
            if versus:
                table = f"{versus}: speed-up over nn.LSTM"
                yield compare(table, case.name, times["ours"], times["lstm"], series=series)
            if versus and device.type == "cuda":
                table = f"{versus}: {MEMORY}"
                yield compare_peaks(table, case.name, calls["lstm"], calls["ours"], device, series)


def streamed_steps(device: torch.device) -> Iterator[Row]:
    """One step with a state. With a window, the state holds a history too."""
    x = torch.randn(2, 1, STEP.features, device=device)
    first, second = x.split(1)
    sizes, title = (STEP.features, STEP.units, STEP.layers), f"{device.type} step"
    lstm = STEP.lstm(device)
    modules: dict[str, nn.Module] = {}
    for window in (1, 2):
        modules[f"DropInLSTM, window {window}"] = DropInLSTM(
            *sizes, window=window, carry_history=window > 1, device=device
        )
        modules[f"QRNN.stream, window {window}"] = QRNN(*sizes, window=window, device=device)
    for precision, autocast in precisions(device).items():
        for name, module in modules.items():
            step = module.stream if isinstance(module, QRNN) else module
            expected = exact.layers(x, list(module.parameters()), isinstance(module, DropInLSTM))
            with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, autocast):
                ours = partial(step, second, step(first)[1])
                other = partial(lstm, second, lstm(first)[1])
                require_close(
                    ours()[0], expected[1:], 2**-7 * STEP.layers if autocast else 1e-5, name
                )
                times = time_eagerly({"ours": ours, "lstm": other}, device, 15).values()
                rows = [compare(f"{title}: speed-up over nn.LSTM", name, *times, series=precision)]
                if device.type == "cuda":
                    rows.append(
                        compare_peaks(f"{title}: {MEMORY}", name, other, ours, device, precision)
                    )
            yield from rows


def on_the_gpu(device: torch.device) -> Iterator[Row]:
    for case in (*LARGE, *SMALL):
        yield from measure(
            case, device, "workloads", SHARE if case in LARGE else f"{SHARE}, bound by the host"
        )
    yield from streamed_steps(device)


def on_the_cpu(device: torch.device) -> Iterator[Row]:
    """At a tenth of the batch."""
    for case in (*LARGE, *SMALL):
        smaller = replace(case, batch=round(case.batch / 10))
        yield from measure(smaller, device, "CPU workloads")
    yield from streamed_steps(device)


def quasi_lstm(device: torch.device) -> Iterator[Row]:
    """Against nn.LSTM and against two stages, which do the same products. A CPU gets a tenth."""
    title = f"{device.type} QuasiLSTM"
    for whole in (*LARGE, *SMALL):
        case = replace(
            whole,
            quasi=True,
            batch=whole.batch if device.type == "cuda" else round(whole.batch / 10),
        )
        batch = case.input(device)
        modules = {
            "ours": case.module(device),
            "two stages": replace(case, quasi=False, stages=2).module(device),
            "lstm": case.lstm(device),
        }
        for precision, autocast in precisions(device).items():
            check(case.module(device), batch, autocast)
            for mode in MODES:
                series = f"{precision} {mode}"
                calls = {
                    name: make_call(own, batch, mode, autocast) for name, own in modules.items()
                }
                ours, two, lstm = time_eagerly(calls, device, 5, SAMPLE_SECONDS).values()
                yield compare(
                    f"{title}: speed-up over nn.LSTM", case.name, ours, lstm, series=series
                )
                yield compare(f"{title}: time over two stages", case.name, two, ours, series=series)
                for other, table in (
                    ("lstm", MEMORY),
                    ("two stages", "peak memory over two stages"),
                ):
                    yield compare_peaks(
                        f"{title}: {table}", case.name, calls[other], calls["ours"], device, series
                    )


def two_stages(device: torch.device) -> Iterator[Row]:
    for case in (*LARGE, *SMALL):
        yield from measure(replace(case, stages=2), device, "two stages")


def two_stages_on_the_cpu(device: torch.device) -> Iterator[Row]:
    for window in (1, 2):
        case = Case(f"(512, 8, 320), window {window}", 512, 8, 320, 320, window=window, stages=2)
        yield from measure(case, device, "CPU, two stages")


def portable(device: torch.device) -> Iterator[Row]:
    with forced_path("portable"):
        for case in LARGE:
            yield from measure(case, device, share=f"{SHARE}, portable path")


def one_thread(device: torch.device) -> Iterator[Row]:
    """With backward on the calling thread, which saves waking autograd's own."""
    with torch.autograd.set_multithreading_enabled(False):
        for case in (REVIEWS, LARGE[-1]):
            yield from measure(case, device, share=f"{SHARE}, one thread")


def small_stacks(device: torch.device) -> Iterator[Row]:
    for units in (64, 100, 128, 192, 256):
        for steps, batch in ((50, 32), (200, 128)):
            case = Case(f"({steps}, {batch}, {units})", steps, batch, units, units, layers=2)
            yield from measure(case, device, "small stacks")


def over_its_product(device: torch.device) -> Iterator[Row]:
    module = WIDE.module(device).bfloat16()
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
