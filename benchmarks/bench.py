"""Measure the kernels and the layers, as ratios within one run. Writes JSON and plots."""

import argparse
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

import callers
import layers
import plots
import quantized
import scans
import sequences
import serving
import small
import streaming
import workloads
from reporting import hardware_name, markdown_table, usable_devices
from timing import Row, geometric_mean
from torchqrnn_cpp import build_info

SUITES: dict[str, tuple[str, Callable[[torch.device], Iterator[Row]]]] = {
    "workloads": ("cuda", workloads.quasi_lstm),
    "float16": ("cuda", workloads.in_float16),
    "small": ("cuda", partial(small.grid, "QuasiLSTM")),
    "step": ("cuda", workloads.streamed_steps),
    "gru": ("cuda", partial(workloads.another_kind, "QuasiGRU")),
    "small-gru": ("cuda", partial(small.grid, "QuasiGRU")),
    "one-stage": ("cuda", partial(workloads.another_kind, "one stage")),
    "callers": ("cuda", callers.compiled_and_exported),
    "weight-norm": ("cuda", callers.weight_norm),
    "portable": ("cuda", workloads.portable),
    "one-thread": ("cuda", workloads.one_thread),
    "product": ("cuda", workloads.over_its_product),
    "unaligned": ("cuda", workloads.unaligned),
    "floor": ("cuda", scans.against_the_floor),
    "peer": ("cuda", scans.against_accelerated_scan),
    "lstm": ("cuda", layers.against_lstm),
    "window": ("cuda", layers.wider_window),
    "length": ("cuda", layers.scaling),
    "ragged": ("cuda", sequences.ragged_batches),
    "resets": ("cuda", sequences.resets),
    "cpu-workloads": ("cpu", workloads.quasi_lstm),
    "cpu-serving": ("cpu", serving.by_threads),
    "cpu-stream": ("cpu", streaming.one_stream),
    "cpu-growth": ("cpu", serving.growth_of_memory),
    "cpu-step": ("cpu", workloads.streamed_steps),
    "cpu-int8": ("cpu", quantized.against_float_and_lstm),
    "cpu-scan": ("cpu", scans.against_a_sum),
    "cpu-length": ("cpu", layers.scaling),
    "cpu-ragged": ("cpu", sequences.ragged_batches),
    "cpu-resets": ("cpu", sequences.resets),
}


def markdown(rows: list[Row]) -> str:
    series = list(dict.fromkeys(row["series"] for row in rows))
    cases = list(dict.fromkeys(row["case"] for row in rows))
    cells = {(row["case"], row["series"]): f"{row['ratio']:.2f}" for row in rows}
    lines = [[case, *(cells[case, name] for name in series)] for case in cases]
    if len(cases) > 4:
        means = [geometric_mean(row for row in rows if row["series"] == name) for name in series]
        lines.append(["geometric mean", *(f"{mean:.2f}" for mean in means)])
    spreads = sorted(
        row[side]["spread"] for row in rows for side in ("numerator", "denominator") if side in row
    )
    note = (
        f" (spread: median {spreads[len(spreads) // 2]:.0%}, worst {spreads[-1]:.0%})"
        if spreads
        else ""
    )
    return markdown_table(f"{rows[0]['table']}{note}", series, lines)


def main() -> None:
    devices = usable_devices()
    usable = [name for name, (device, _) in SUITES.items() if device in devices]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=usable, default=usable)
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder to write to")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    hardware = {kind: hardware_name(torch.device(kind)) for kind in devices}
    if "cuda" in devices:
        # The default stream cannot be captured.
        torch.cuda.set_stream(torch.cuda.Stream())
    torch.manual_seed(0)
    print(hardware)

    everything: list[Row] = []
    for name in arguments.only:
        device, suite = SUITES[name]
        rows = list(suite(torch.device(device)))
        for table in dict.fromkeys(row["table"] for row in rows):
            own = [row for row in rows if row["table"] == table]
            print(markdown(own), flush=True)
            if table in plots.PLOTS:
                file, plot = plots.PLOTS[table]
                plot(own, hardware[device], arguments.out / file)
        everything += rows
        report = {"hardware": hardware, "build": build_info(), "rows": everything}
        (arguments.out / "bench.json").write_text(json.dumps(report, indent=1))
    print(f"\nwrote {arguments.out}/bench.json and its plots")


if __name__ == "__main__":
    main()
