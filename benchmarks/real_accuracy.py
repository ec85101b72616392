"""How well each recurrent layer learns on real data. Writes JSON and a plot.

A task's recipe is tuned for torch's layer, on the validation split. Ours then gets it unchanged.
Every run is scored on the test split with the weights that validated best.
"""

import argparse
import bisect
import copy
import itertools
import math
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

import accuracy
import plots
from learning import WARM_UP_STEPS, Contender, Run, together
from real_tasks import REAL_TASKS, RealTask, Split
from reporting import markdown_table
from streams import CorpusError
from tasks import Metric, Task
from timing import time_eagerly

RATES, DROPOUTS = (1e-3, 3e-3, 1e-2), (0.1, 0.3, 0.5)
VALIDATIONS = 20

#: Each of torch's layers, with the models that share the recipe which is tuned for it.
FAMILIES = {
    "nn.LSTM": ("nn.LSTM", "QuasiLSTM", "QuasiLSTM,window=2"),
    "nn.GRU": ("nn.GRU", "QuasiGRU", "QuasiGRU,equal size"),
}
CONTENDERS = {name: contender for name, (contender, _) in accuracy.MODELS.items()}
CONTENDERS["QuasiGRU,equal size"] = CONTENDERS["QuasiGRU"]


@dataclass(frozen=True)
class Setting:
    """All that a run is given, but for its seed."""

    contender: Contender
    units: int
    rate: float
    dropout: float
    steps: int


class StoppingRun(Run):
    """A run that keeps the weights with the best validation score."""

    def __init__(self, real: RealTask, setting: Setting, seed: int, device: torch.device) -> None:
        task = Task(
            Metric(real.metric, real.loss, real.loss),
            setting.rate,
            partial(real.model, units=setting.units, dropout=setting.dropout),
            lambda split, count: real.draw(),
        )
        super().__init__(task, setting.contender, seed, setting.steps, device)
        self.real, self.best_score, self.best_model = real, math.inf, self.model
        self.validated_steps = {
            max(setting.steps * (index + 1) // VALIDATIONS, WARM_UP_STEPS)
            for index in range(VALIDATIONS)
        }

    @torch.no_grad()
    def score_on(self, split: Split, model: nn.Module) -> float:
        score = self.real.score(model.eval(), split)
        model.train()
        return score if math.isfinite(score) else math.inf

    def validate(self) -> None:
        if (score := self.score_on("valid", self.model)) < self.best_score:
            self.best_score, self.best_model = score, copy.deepcopy(self.model)


@dataclass(frozen=True)
class Outcome(accuracy.Outcome):
    """It adds the recipe that was tuned, and the model's size."""

    rate: float
    dropout: float
    units: int
    parameters: int


def train(
    task: RealTask, settings: Sequence[Setting], seeds: int, device: torch.device
) -> list[list[StoppingRun]]:
    """Train each setting from each seed, side by side on the same batches."""
    grouped = [[StoppingRun(task, own, seed, device) for seed in range(seeds)] for own in settings]
    runs = [run for group in grouped for run in group]
    torch.manual_seed(0)
    step, last = together(runs, task.draw, device), max(own.steps for own in settings)
    for done in range(WARM_UP_STEPS, last + 1):
        for run in runs:
            if done in run.validated_steps:
                run.validate()
        if done < last:
            step()
    return grouped


def tuned(task: RealTask, contender: Contender, steps: int, device: torch.device) -> Setting:
    grid = [
        Setting(contender, task.units, *own, steps) for own in itertools.product(RATES, DROPOUTS)
    ]
    scores = [run.best_score for (run,) in train(task, grid, 1, device)]
    return grid[scores.index(min(scores))]


def count_parameters(task: RealTask, setting: Setting) -> int:
    with torch.device("meta"):
        model = task.model(setting.contender.layer, setting.units, setting.dropout)
    return sum(parameter.numel() for parameter in model.parameters())


def widened(task: RealTask, setting: Setting, parameters: int) -> Setting:
    """Return the widest model, in steps of 8 units, that has at most this many parameters."""
    wider = [replace(setting, units=units) for units in range(task.units, 3 * task.units, 8)]
    return wider[bisect.bisect(wider, parameters, lo=1, key=partial(count_parameters, task)) - 1]


def eager_step_seconds(
    task: RealTask, settings: dict[str, Setting], device: torch.device
) -> dict[str, float]:
    def step(run: Run) -> None:
        run.step(task.draw())

    calls = {
        name: partial(step, StoppingRun(task, replace(setting, steps=10**6), 0, device))
        for name, setting in settings.items()
    }
    times = time_eagerly(dict(calls), device, samples=9, least_seconds=0.02)
    return {name: timing.median / 1e6 for name, timing in times.items()}


def compare(
    task: RealTask, family: str, steps: int, seeds: int, device: torch.device
) -> dict[str, Outcome]:
    recipe = tuned(task, CONTENDERS[family], steps, device)
    settings = {name: replace(recipe, contender=CONTENDERS[name]) for name in FAMILIES[family]}
    for name in settings:
        if name.endswith("equal size"):
            settings[name] = widened(task, settings[name], count_parameters(task, recipe))
    seconds = eager_step_seconds(task, settings, device)

    def test_scores(plan: dict[str, Setting]) -> dict[str, list[float]]:
        groups = zip(plan, train(task, list(plan.values()), seeds, device), strict=True)
        return {name: [run.score_on("test", run.best_model) for run in own] for name, own in groups}

    equal_steps = test_scores(settings)
    equal_time = equal_steps | test_scores(
        {
            name: replace(
                own, steps=accuracy.steps_in_equal_time(steps, seconds[family], seconds[name])
            )
            for name, own in settings.items()
            if name != family
        }
    )
    return {
        name: Outcome(
            seconds[name], equal_steps[name], equal_time[name],
            own.rate, own.dropout, own.units, count_parameters(task, own),
        )
        for name, own in settings.items()
    }  # fmt: skip


def error_ratios(results: dict[str, dict[str, Outcome]]) -> dict[str, dict[str, float]]:
    """Return each of our models' mean error over that of torch's layer, at equal steps."""
    return {
        name: {
            task: statistics.fmean(own[name].equal_steps)
            / statistics.fmean(own[family].equal_steps)
            for task, own in results.items()
        }
        for family, members in FAMILIES.items()
        for name in members
        if name != family and all(name in own for own in results.values())
    }


def report(results: dict[str, dict[str, Outcome]]) -> str:
    tables = accuracy.TABLES | {
        "Thousands of parameters": lambda outcome: f"{outcome.parameters / 1e3:.0f}",
        "Rate and dropout": lambda outcome: f"{outcome.rate:g}, {outcome.dropout:g}",
    }
    means = [
        [name, f"{statistics.geometric_mean(ratios.values()):.3f}"]
        for name, ratios in error_ratios(results).items()
    ]
    return "\n".join(
        [
            accuracy.report(results, tables),
            markdown_table("Error over torch's", ["geometric mean"], means),
        ]
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="the folder with the data sets; docs/accuracy.md lists them")
    add("--tasks", nargs="+", choices=REAL_TASKS, default=list(REAL_TASKS))
    add("--layers", nargs="+", choices=FAMILIES, default=list(FAMILIES), help="those to replace")
    add("--steps", type=int, help="by default 2000 to 4000, by the task")
    accuracy.add_run_options(parser)
    arguments = parser.parse_args()
    if (arguments.steps is not None and arguments.steps < WARM_UP_STEPS) or arguments.seeds < 1:
        parser.error(f"give at least {WARM_UP_STEPS} steps and 1 seed")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    device = torch.device(arguments.device)
    try:
        tasks = {name: REAL_TASKS[name](arguments.data, device) for name in arguments.tasks}
    except CorpusError as error:
        sys.exit(f"error: {error}. docs/accuracy.md says where to get each data set.")
    hardware = accuracy.prepare_run(arguments.out, device)

    results: dict[str, dict[str, Outcome]] = {}
    for name, task in tasks.items():
        print(f"training on {name}", flush=True)
        outcomes = results[f"{name}, {task.metric}"] = {}
        for family in arguments.layers:
            outcomes |= compare(
                task, family, arguments.steps or task.steps, arguments.seeds, device
            )
        accuracy.write_results(arguments.out / "real_accuracy.json", hardware, results)
    plots.error_ratios(error_ratios(results), hardware, arguments.out / "real_accuracy.png")
    print(report(results))
    print(f"\nwrote {arguments.out}/real_accuracy.json and its plot")


if __name__ == "__main__":
    main()
