"""How well each recurrent layer learns, at equal steps and at equal time. Writes JSON."""

import argparse
import json
import statistics
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import tasks
from learning import WARM_UP_STEPS, Contender, Learner
from reporting import hardware_name, markdown_table, usable_devices
from streams import CorpusError, read_text
from torchqrnn_cpp import QuasiGRU, QuasiLSTM, build_info
from words import predict_words

#: Each task, and the positions of the texts that it takes after the device.
TASKS: dict[str, tuple[Callable[..., tasks.Task], tuple[int, ...]]] = {
    "words": (predict_words, (1, 2)),
    "classify": (tasks.classify, (0, 1)),
    "tag": (tasks.tag, (0,)),
    "characters": (tasks.predict_characters, (0,)),
    "forecast": (tasks.forecast, ()),
    "raw-forecast": (tasks.raw_forecast, ()),
    "rollout": (tasks.roll_out, ()),
    "add": (tasks.add, ()),
    "reverse": (tasks.reverse, ()),
    "parity": (partial(tasks.running_sum, 2), ()),
    "modular": (partial(tasks.running_sum, 5), ()),
    "shuffle": (tasks.shuffle, ()),
}

#: Each model, and the one of torch's whose time it gets.
MODELS = {
    "nn.LSTM": (Contender(nn.LSTM), "nn.LSTM"),
    "QuasiLSTM": (Contender(QuasiLSTM), "nn.LSTM"),
    "QuasiLSTM,bfloat16": (Contender(QuasiLSTM, autocast=True), "nn.LSTM"),
    # A decoder gets the encoder's state, and its window rightly starts empty.
    "QuasiLSTM,window=2": (Contender(partial(QuasiLSTM, window=2, carry_history=False)), "nn.LSTM"),
    "nn.GRU": (Contender(nn.GRU), "nn.GRU"),
    "QuasiGRU": (Contender(QuasiGRU), "nn.GRU"),
    "QuasiGRU,bfloat16": (Contender(QuasiGRU, autocast=True), "nn.GRU"),
}


@dataclass(frozen=True)
class Outcome:
    """One model on one task, with a score for each seed."""

    eager_step_seconds: float
    equal_steps: list[float]
    equal_time: list[float]


def steps_in_equal_time(steps: int, their_seconds: float, our_seconds: float) -> int:
    """Return how many steps our model takes while torch's takes `steps`, from each one's time."""
    return max(int(steps * their_seconds / our_seconds), WARM_UP_STEPS)


def compare(learner: Learner, chosen: list[str], steps: int, seeds: int) -> dict[str, Outcome]:
    wanted = {*chosen, *(MODELS[name][1] for name in chosen)}
    contenders = {name: contender for name, (contender, _) in MODELS.items() if name in wanted}
    seconds = learner.eager_step_seconds(contenders)

    def scores(plan: dict[str, int]) -> dict[str, list[float]]:
        runs = [(contenders[name], own) for name, own in plan.items()]
        return dict(zip(plan, learner.train(runs, seeds), strict=True)) if plan else {}

    equal_steps = scores(dict.fromkeys(contenders, steps))
    equal_time = equal_steps | scores(
        {
            name: steps_in_equal_time(steps, seconds[MODELS[name][1]], seconds[name])
            for name in contenders
            if name != MODELS[name][1]
        }
    )
    return {
        name: Outcome(seconds[name], equal_steps[name], equal_time[name]) for name in contenders
    }


def summary(scores: list[float]) -> str:
    """The mean over the seeds, and half their range."""
    return f"{statistics.fmean(scores):.3f} ± {(max(scores) - min(scores)) / 2:.3f}"


#: Each table's title, and how an outcome fills its cell.
Tables = dict[str, Callable[[Any], str]]
TABLES: Tables = {
    "Test scores at equal steps": lambda outcome: summary(outcome.equal_steps),
    "Test scores at equal time": lambda outcome: summary(outcome.equal_time),
    "Milliseconds per eager step": lambda outcome: f"{1e3 * outcome.eager_step_seconds:.2f}",
}


def report(results: Mapping[str, Mapping[str, Outcome]], tables: Tables = TABLES) -> str:
    models = list(next(iter(results.values())))
    return "\n".join(
        markdown_table(
            title, models, [[task, *map(cell, own.values())] for task, own in results.items()]
        )
        for title, cell in tables.items()
    )


def add_run_options(parser: argparse.ArgumentParser) -> None:
    devices, add = usable_devices(), parser.add_argument
    add("--seeds", type=int, default=3, help="default 3")
    add("--device", choices=devices, default=devices[-1])
    add("--out", type=Path, default=Path("results"), help="folder to write to")


def prepare_run(folder: Path, device: torch.device) -> str:
    """Make the folder for the results, and set the precision. Print and return the hardware."""
    folder.mkdir(parents=True, exist_ok=True)
    print(hardware := hardware_name(device))
    if device.type == "cuda":
        # The recurrent layers use TF32 by default.
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    return hardware


def write_results(path: Path, hardware: str, results: Mapping[str, Mapping[str, Outcome]]) -> None:
    contents = {"hardware": hardware, "build": build_info(), "tasks": results}
    path.write_text(json.dumps(contents, default=asdict))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--texts",
        type=Path,
        nargs="+",
        default=[],
        help="UTF-8: any text, a corpus of words, and its held-out part",
    )
    add("--tasks", nargs="+", choices=TASKS, help="by default, all that have their texts")
    add("--models", nargs="+", choices=MODELS, default=list(MODELS), metavar="NAME")
    add("--steps", type=int, help="by default 3000, and three epochs of words")
    add_run_options(parser)
    arguments = parser.parse_args()
    too_few_steps = arguments.steps is not None and arguments.steps < WARM_UP_STEPS
    if too_few_steps or arguments.seeds < 1 or len(arguments.texts) > 3:
        parser.error(f"give at least {WARM_UP_STEPS} steps and 1 seed, and at most 3 texts")
    wanted = arguments.tasks or list(TASKS)
    lacking = [name for name in wanted if max(TASKS[name][1], default=-1) >= len(arguments.texts)]
    if lacking and arguments.tasks:
        parser.error(f"--texts names too few files for {', '.join(lacking)}")
    if lacking:
        print(f"left out for want of --texts: {', '.join(lacking)}")
    arguments.tasks = [name for name in wanted if name not in lacking]
    return arguments


def main() -> None:
    arguments = parse_arguments()
    try:
        texts = [read_text(path) for path in arguments.texts]
    except CorpusError as error:
        sys.exit(f"error: {error}")
    device = torch.device(arguments.device)
    hardware = prepare_run(arguments.out, device)

    results: dict[str, dict[str, Outcome]] = {}
    for name in arguments.tasks:
        build, positions = TASKS[name]
        task = build(device, *(texts[position] for position in positions))
        print(f"training on {name}", flush=True)
        results[f"{name}, {task.metric.name}"] = compare(
            Learner(task, device), arguments.models, arguments.steps or task.steps, arguments.seeds
        )
        write_results(arguments.out / "accuracy.json", hardware, results)
    print(report(results))
    print(f"\nwrote {arguments.out}/accuracy.json")


if __name__ == "__main__":
    main()
