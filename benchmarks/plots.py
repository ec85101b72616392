"""Pictures of a benchmark run."""

import statistics
from collections.abc import Callable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

import layers
import workloads
from cases import MODES
from timing import Row


def grid_heat_map(rows: list[Row], hardware: str, path: Path) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    figure.suptitle(f"Speed-up of QuasiLSTM over nn.LSTM, H = {layers.GRID_UNITS}, {hardware}")
    for axes, mode in zip(figure.subplots(1, 2), MODES, strict=True):
        ratios = {tuple(row["shape"][:2]): row["ratio"] for row in rows if row["series"] == mode}
        cells = [
            [ratios[steps, batch] for steps in layers.GRID_STEPS] for batch in layers.GRID_BATCHES
        ]
        axes.imshow(cells, cmap="Blues", norm=LogNorm(1, 200), aspect="auto")
        for y, line in enumerate(cells):
            for x, ratio in enumerate(line):
                axes.text(
                    x,
                    y,
                    f"{ratio:.1f}",
                    ha="center",
                    va="center",
                    color="white" if ratio > 25 else "black",
                )
        axes.set_xticks(range(len(layers.GRID_STEPS)), map(str, layers.GRID_STEPS))
        axes.set_yticks(range(len(layers.GRID_BATCHES)), map(str, layers.GRID_BATCHES))
        axes.set(title=mode, xlabel="steps T", ylabel="batch B")
    figure.savefig(path, dpi=110)


def bars(rows: list[Row], hardware: str, path: Path) -> None:
    cases = list(dict.fromkeys(row["case"] for row in rows))
    series = list(dict.fromkeys(row["series"] for row in rows))
    figure = Figure(figsize=(10, 4), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(series)
    for index, name in enumerate(series):
        own = [row for row in rows if row["series"] == name]
        positions = [cases.index(row["case"]) + (index + 0.5) * width - 0.4 for row in own]
        axes.bar(positions, [row["ratio"] for row in own], width, label=name)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(cases)), cases)
    axes.set(title=f"{rows[0]['table']}, {hardware}", xlabel="(T, B, H)")
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=110)


def paired_bars(
    axes: Axes,
    rows: list[Row],
    series: dict[str, str],
    label_of: Callable[[float], str],
    scale: float = 1,
) -> None:
    """Draw two bars for each case. `series` has the two series, by their names in the legend."""
    for offset, (name, own_series) in zip((-0.2, 0.2), series.items(), strict=True):
        own = [row for row in rows if row["series"] == own_series]
        positions = [index + offset for index in range(len(own))]
        drawn = axes.bar(positions, [scale * row["ratio"] for row in own], 0.4, label=name)
        axes.bar_label(drawn, fmt=label_of)
    axes.set_xticks(range(len(own)), [row["case"] for row in own])


def speed_ups(rows: list[Row], hardware: str, path: Path) -> None:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    axes = figure.subplots()
    series = {mode: f"TF32 {mode}" for mode in MODES}
    paired_bars(axes, rows, series, lambda ratio: f"{ratio:.1f}" if ratio < 10 else f"{ratio:.0f}")
    axes.set(title=f"QuasiLSTM over cuDNN's nn.LSTM, in TF32, {hardware}", yscale="log")
    axes.set_yticks([1, 3, 10, 30, 100], ["1", "3", "10", "30", "100"])
    axes.set(ylabel="times as fast", ylim=(1, 1.5 * axes.get_ylim()[1]))
    axes.legend()
    figure.savefig(path, dpi=110)


def shares_of_the_limit(rows: list[Row], hardware: str, path: Path) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    figure.suptitle(f"Whole stacks against the limit of their own products, {hardware}")
    for axes, mode in zip(figure.subplots(1, 2, sharey=True), MODES, strict=True):
        series = {precision: f"{precision} {mode}" for precision in ("TF32", "bfloat16")}
        paired_bars(axes, rows, series, "{:.0f}".format, scale=100)
        axes.set(title=mode, ylim=(0, 100))
    figure.axes[0].set_ylabel("percent of the limit")
    figure.axes[1].legend()
    figure.savefig(path, dpi=110)


def one_stream(rows: list[Row], hardware: str, path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    figure.suptitle(f"{rows[0]['table']} each LSTM, one thread, {hardware.partition(',')[0]}")
    chunks = list(dict.fromkeys(row["steps"] for row in rows))
    for axes, steps in zip(figure.subplots(1, len(chunks), sharey=True), chunks, strict=True):
        for name in dict.fromkeys(row["series"] for row in rows):
            own = [row for row in rows if row["series"] == name and row["steps"] == steps]
            axes.plot(
                [str(row["units"]) for row in own], [row["ratio"] for row in own], "o-", label=name
            )
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=f"T = {steps}", xlabel="units H", yscale="log")
        axes.set_yticks([0.5, 1, 2, 5, 10, 20], ["0.5", "1", "2", "5", "10", "20"])
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=110)


def error_ratios(ratios: dict[str, dict[str, dict[str, float]]], hardware: str, path: Path) -> None:
    """`ratios` has each model's error over that of torch's layer, by budget, model and task."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"Test error over that of nn.LSTM or nn.GRU: lower is better. {hardware}")
    panels = figure.subplots(1, len(ratios), sharex=True, sharey=True)
    names = list(next(iter(ratios.values())))
    for axes, (budget, models) in zip(panels, ratios.items(), strict=True):
        for name, by_task in models.items():
            index = names.index(name)
            rows = by_task | {"geometric mean": statistics.geometric_mean(by_task.values())}
            # Each model has a line of its own in a task's row, so that no marker hides another.
            places = [row + 0.12 * (index - (len(names) - 1) / 2) for row in range(len(rows))]
            axes.plot(list(rows.values()), places, "osD^v"[index], color=f"C{index}", label=name)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(range(len(rows)), list(rows))
        axes.set(title=f"At {budget}", ylim=(len(rows) - 0.5, -0.5))
        for row in range(0, len(rows), 2):
            axes.axhspan(row - 0.5, row + 0.5, color="0.94", zorder=0)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=110)


PLOTS = {
    "One stream, float32: speed-up over": ("one_stream.png", one_stream),
    "cuda workloads: speed-up over nn.LSTM": ("speed_ups.png", speed_ups),
    workloads.SHARE: ("workloads.png", shares_of_the_limit),
    "speed-up over nn.LSTM": ("lstm_grid.png", grid_heat_map),
    "share of the floor, large shapes": ("memory_floor.png", bars),
    "CPU: time over f + x": ("cpu_scan.png", bars),
}
