"""How well each recurrent layer learns, at equal steps and at equal time. Writes JSON and a plot.

A task's recipe is tuned for torch's layer, on the validation split. Ours then gets it unchanged.
Every run is scored on the test split with the weights that validated best.
"""

import argparse
import bisect
import itertools
import json
import statistics
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

import plots
from learning import WARM_UP_STEPS, Setting, eager_step_seconds, train
from real_data import DataError
from real_tasks import REAL_TASKS
from reporting import hardware_name, markdown_table, usable_devices
from synthetic_tasks import SYNTHETIC_TASKS
from tasks import Recurrent, Task
from torchqrnn_cpp import QuasiGRU, QuasiLSTM, build_info
from words import Words

TASKS = REAL_TASKS | {"words": Words} | SYNTHETIC_TASKS
TORCH_LAYERS = {"nn.LSTM": nn.LSTM, "nn.GRU": nn.GRU}


@dataclass(frozen=True)
class Contender:
    """One of our layers, and the layer of torch's whose recipe it gets."""

    replaces: str
    layer: Recurrent
    bfloat16: bool = False
    has_equal_size: bool = False
    """Its model is widened until it has about as many parameters as torch's."""
    also_at_equal_time: bool = False


CONTENDERS = {
    "QuasiLSTM": Contender("nn.LSTM", QuasiLSTM, also_at_equal_time=True),
    "QuasiLSTM, bfloat16": Contender("nn.LSTM", QuasiLSTM, bfloat16=True),
    # Each call's window starts from zeros, since a decoder must not see its encoder's last input.
    "QuasiLSTM, window=2": Contender("nn.LSTM", partial(QuasiLSTM, window=2, carry_history=False)),
    "QuasiGRU": Contender("nn.GRU", QuasiGRU, also_at_equal_time=True),
    "QuasiGRU, equal size": Contender("nn.GRU", QuasiGRU, has_equal_size=True),
}


@dataclass(frozen=True)
class Outcome:
    """One model on one task, with a test score for each seed."""

    equal_steps: list[float]
    equal_time: list[float]
    """It is empty for a contender that ran only at equal steps."""
    eager_step_seconds: float
    rate: float
    dropout: float
    units: int
    parameters: int


#: The outcomes by task, and then by model.
Results = dict[str, dict[str, Outcome]]


def tuned(task: Task, layer: Recurrent, device: torch.device) -> Setting:
    grid = [
        Setting(layer, task.units, rate, dropout, task.steps)
        for rate, dropout in itertools.product(task.rates, task.dropouts)
    ]
    if len(grid) == 1:
        return grid[0]
    runs = [run for (run,) in train(task, grid, 1, device)]
    return min(runs, key=lambda run: run.best_validation).setting


def count_parameters(task: Task, setting: Setting) -> int:
    with torch.device("meta"):
        model = task.model(setting.layer, setting.units, setting.dropout)
    return sum(parameter.numel() for parameter in model.parameters())


def setting_of(contender: Contender, task: Task, theirs: Setting) -> Setting:
    """Return the setting of torch's layer, with the contender in that layer's place.

    At equal size, it has the most units, in steps of 8, that give no more parameters than theirs.
    """
    ours = replace(theirs, layer=contender.layer, bfloat16=contender.bfloat16)
    if not contender.has_equal_size:
        return ours
    size_of = partial(count_parameters, task)
    wider = [replace(ours, units=units) for units in range(ours.units, 3 * ours.units, 8)]
    return wider[bisect.bisect(wider, size_of(theirs), lo=1, key=size_of) - 1]


def compare(task: Task, torch_layer: str, seeds: int, device: torch.device) -> dict[str, Outcome]:
    """Train one of torch's layers, and each contender that replaces it."""
    theirs = tuned(task, TORCH_LAYERS[torch_layer], device)
    ours = {
        name: setting_of(contender, task, theirs)
        for name, contender in CONTENDERS.items()
        if contender.replaces == torch_layer
    }
    settings = {torch_layer: theirs} | ours
    seconds = eager_step_seconds(task, settings, device)

    def in_equal_time(name: str) -> Setting:
        steps = int(theirs.steps * seconds[torch_layer] / seconds[name])
        return replace(ours[name], steps=max(steps, WARM_UP_STEPS))

    def scores_of(plan: dict[str, Setting]) -> dict[str, list[float]]:
        groups = zip(plan, train(task, list(plan.values()), seeds, device), strict=True)
        return {name: [run.score("test") for run in runs] for name, runs in groups}

    equal_steps = scores_of(settings)
    equal_time = {torch_layer: equal_steps[torch_layer]} | scores_of(
        {name: in_equal_time(name) for name in ours if CONTENDERS[name].also_at_equal_time}
    )
    return {
        name: Outcome(
            equal_steps[name], equal_time.get(name, []), seconds[name],
            own.rate, own.dropout, own.units, count_parameters(task, own),
        )
        for name, own in settings.items()
    }  # fmt: skip


#: The two ways to give the models an equal amount of training, and an outcome's scores for each.
BUDGETS: dict[str, Callable[[Outcome], list[float]]] = {
    "equal steps": lambda outcome: outcome.equal_steps,
    "equal time": lambda outcome: outcome.equal_time,
}


def error_ratios(results: Results, budget: str) -> dict[str, dict[str, float]]:
    """Return each contender's mean error over that of torch's layer, for each real task."""
    scores_of = BUDGETS[budget]
    ratios: dict[str, dict[str, float]] = {}
    for task, (name, contender) in itertools.product(REAL_TASKS, CONTENDERS.items()):
        outcomes = results.get(task, {})
        if name in outcomes and (ours := scores_of(outcomes[name])):
            theirs = scores_of(outcomes[contender.replaces])
            ratios.setdefault(name, {})[task] = statistics.fmean(ours) / statistics.fmean(theirs)
    return ratios


def summary(scores: list[float]) -> str:
    """Give the mean over the seeds, and half their range."""
    if not scores:
        return ""
    return f"{statistics.fmean(scores):.3f} ± {(max(scores) - min(scores)) / 2:.3f}"


#: Each table's title, and how an outcome fills its cell.
TABLES: dict[str, Callable[[Outcome], str]] = {
    "Test scores at equal steps": lambda outcome: summary(outcome.equal_steps),
    "Test scores at equal time": lambda outcome: summary(outcome.equal_time),
    "Milliseconds per eager step": lambda outcome: f"{1e3 * outcome.eager_step_seconds:.2f}",
    "Thousands of parameters": lambda outcome: f"{outcome.parameters / 1e3:.0f}",
    "Rate and dropout": lambda outcome: f"{outcome.rate:g}, {outcome.dropout:g}",
}


def report(results: Results) -> str:
    models, tables = list(next(iter(results.values()))), []
    for title, cell in TABLES.items():
        rows = [
            [f"{task}, {TASKS[task].metric}", *map(cell, outcomes.values())]
            for task, outcomes in results.items()
        ]
        tables.append(markdown_table(title, models, rows))
    rows = [
        [f"{name}, at {budget}", f"{statistics.geometric_mean(ratios.values()):.3f}"]
        for budget in BUDGETS
        for name, ratios in error_ratios(results, budget).items()
    ]
    if rows:
        tables.append(markdown_table("Error over torch's on real tasks", ["geometric mean"], rows))
    return "\n".join(tables)


def write_results(results: Results, hardware: str, folder: Path) -> None:
    contents = {"hardware": hardware, "build": build_info(), "tasks": results}
    (folder / "accuracy.json").write_text(json.dumps(contents, default=asdict))
    ratios = {budget: error_ratios(results, budget) for budget in BUDGETS}
    if ratios["equal steps"]:
        plots.error_ratios(ratios, hardware, folder / "accuracy.png")


def parse_with_run_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Add the options that fine_tuning.py has too, and parse the command line."""
    devices = usable_devices()
    parser.add_argument("--seeds", type=int, default=3, help="default 3")
    parser.add_argument("--device", choices=devices, default=devices[-1])
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error("give at least 1 seed")
    return arguments


def prepare(names: list[str], folder: Path, device: torch.device) -> dict[str, Task]:
    """Set the precision, and read all the data, so that a bad file shows before any training."""
    if device.type == "cuda":
        # The recurrent layers use TF32 by default.
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        return {name: TASKS[name](folder, device) for name in names}
    except DataError as error:
        sys.exit(f"error: {error}. docs/accuracy.md says where to get each data set.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path, nargs="?", help="the folder of data sets that docs/accuracy.md lists")
    add("--tasks", nargs="+", choices=TASKS, help="by default all; without data, the synthetic")
    add("--layers", nargs="+", choices=TORCH_LAYERS, default=list(TORCH_LAYERS))
    add("--steps", type=int, help="by default 2000 to 4000, by the task")
    add("--out", type=Path, default=Path("results"), help="folder to write to")
    arguments = parse_with_run_options(parser)
    if arguments.steps is not None and arguments.steps < WARM_UP_STEPS:
        parser.error(f"give at least {WARM_UP_STEPS} steps")
    possible = TASKS if arguments.data else SYNTHETIC_TASKS
    arguments.tasks = arguments.tasks or list(possible)
    if lacking := [name for name in arguments.tasks if name not in possible]:
        parser.error(f"give the folder of data sets, which {', '.join(lacking)} must read")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    device = torch.device(arguments.device)
    tasks = prepare(arguments.tasks, arguments.data, device)
    arguments.out.mkdir(parents=True, exist_ok=True)
    print(hardware := hardware_name(device))
    results: Results = {}
    for name, task in tasks.items():
        print(f"training on {name}", flush=True)
        task.steps = arguments.steps or task.steps
        results[name] = {}
        for torch_layer in arguments.layers:
            results[name] |= compare(task, torch_layer, arguments.seeds, device)
        # A long run that is cut short keeps the tasks that it has finished.
        write_results(results, hardware, arguments.out)
    print(report(results))
    print(f"\nThe results are in {arguments.out}.")


if __name__ == "__main__":
    main()
