"""How well each recurrent layer learns, at equal steps and equal time. Writes JSON and a plot."""

import argparse
import json
import statistics
import sys
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn
from tqdm import tqdm

import plots
from learning import WARM_UP_STEPS, Learner, Result
from reporting import hardware_name, markdown_table, usable_devices
from streams import CorpusError, read_text
from tasks import TASKS, Recurrent
from torchqrnn_cpp import DropInLSTM, build_info

BASELINE = "nn.LSTM"
MODELS: dict[str, Recurrent] = {BASELINE: nn.LSTM, "nn.GRU": nn.GRU} | {
    f"stages={stages},window={window}": partial(DropInLSTM, stages=stages, window=window)
    for stages, window in ((1, 1), (1, 2), (2, 1), (2, 2), (2, 4))
}
MODELS["stages=2,window=4,zoneout=0.1"] = partial(DropInLSTM, stages=2, window=4, zoneout=0.1)
RATE_FACTORS = (0.5, 1, 2)


@dataclass(frozen=True)
class Outcome:
    """One model on one task, with a result for each seed."""

    eager_step_seconds: float
    equal_steps: list[Result]
    equal_time: list[Result]

    def curves(self) -> plots.Curves:
        seconds = self.eager_step_seconds * self.equal_time[0].steps
        return seconds, [result.curve for result in self.equal_time]


def compare(
    learner: Learner, models: list[str], steps: int, seeds: int, title: str
) -> dict[str, Outcome]:
    """Each model gets the rate that validates best on the first seed."""
    step_seconds = learner.eager_step_seconds({name: MODELS[name] for name in (BASELINE, *models)})
    outcomes = {}
    for name in tqdm(step_seconds, title, leave=False, disable=None):
        train = partial(learner.train, MODELS[name])
        tried = (train(factor * learner.task.rate, steps, 0) for factor in RATE_FACTORS)
        best = min(tried, key=lambda result: result.curve[-1])
        equal_steps = equal_time = [
            best,
            *(train(best.rate, steps, seed) for seed in range(1, seeds)),
        ]
        if name != BASELINE:
            fitting = max(
                int(steps * step_seconds[BASELINE] / step_seconds[name]), WARM_UP_STEPS + 1
            )
            equal_time = [train(best.rate, fitting, seed) for seed in range(seeds)]
        outcomes[name] = Outcome(step_seconds[name], equal_steps, equal_time)
    return outcomes


def test_score(results: list[Result]) -> str:
    """The mean over the seeds, and half their range."""
    scores = [result.test for result in results]
    return f"{statistics.fmean(scores):.3f} ± {(max(scores) - min(scores)) / 2:.3f}"


def milliseconds(outcome: Outcome) -> str:
    in_the_runs = statistics.median(result.step_seconds for result in outcome.equal_steps)
    return f"{1e3 * outcome.eager_step_seconds:.2f} / {1e3 * in_the_runs:.2f}"


def report(tasks: dict[str, dict[str, Outcome]]) -> str:
    tables: dict[str, Callable[[Outcome], str]] = {
        "Test scores at equal steps": lambda outcome: test_score(outcome.equal_steps),
        "Test scores at equal time": lambda outcome: test_score(outcome.equal_time),
        "Milliseconds per step, eager / in these runs (on a GPU, from a graph)": milliseconds,
    }
    models, printed = next(iter(tasks.values())), []
    for title, cell in tables.items():
        rows = [[name, *(cell(outcomes[name]) for outcomes in tasks.values())] for name in models]
        printed.append(markdown_table(title, list(tasks), rows))
    return "\n".join(printed)


def parse_arguments() -> argparse.Namespace:
    devices = usable_devices()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--texts",
        type=Path,
        nargs="+",
        default=[],
        help="UTF-8 files: tag and characters use the first, and classify two",
    )
    add(
        "--tasks", nargs="+", choices=TASKS, help="by default, all that have their texts but parity"
    )
    add(
        "--models",
        nargs="+",
        choices=MODELS,
        default=list(MODELS),
        help="beside nn.LSTM",
        metavar="NAME",
    )
    add("--steps", type=int, default=3000, help="of nn.LSTM; default 3000")
    add("--seeds", type=int, default=3, help="default 3")
    add("--device", choices=devices, default=devices[-1])
    add("--out", type=Path, default=Path("results"), help="folder to write to")
    arguments = parser.parse_args()
    if arguments.steps <= WARM_UP_STEPS or arguments.seeds < 1 or len(arguments.texts) > 2:
        parser.error(f"give more than {WARM_UP_STEPS} steps, at least 1 seed and at most 2 texts")
    wanted = arguments.tasks or [name for name in TASKS if name != "parity"]
    lacking = [name for name in wanted if TASKS[name][1] > len(arguments.texts)]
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
    arguments.out.mkdir(parents=True, exist_ok=True)
    device = torch.device(arguments.device)
    hardware = hardware_name(device)
    print(hardware)
    if device.type == "cuda":
        # The recurrent layers use TF32 by default. The default stream cannot be captured.
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        torch.cuda.set_stream(torch.cuda.Stream())
    # A decoder gets the encoder's state, and its window rightly starts empty.
    warnings.filterwarnings("ignore", "With window > 1")

    tasks: dict[str, dict[str, Outcome]] = {}
    for name in arguments.tasks:
        build, count = TASKS[name]
        task = build(device, *texts[:count])
        title = f"{name}, {task.metric.name}"
        tasks[title] = compare(
            Learner(task, device), arguments.models, arguments.steps, arguments.seeds, title
        )
        contents = {"hardware": hardware, "build": build_info(), "tasks": tasks}
        (arguments.out / "accuracy.json").write_text(json.dumps(contents, default=asdict))
    print(report(tasks))
    curves = {
        title: {name: outcome.curves() for name, outcome in outcomes.items()}
        for title, outcomes in tasks.items()
    }
    plots.learning_curves(curves, hardware, arguments.out / "accuracy.png")
    print(f"\nwrote {arguments.out}/accuracy.json and accuracy.png")


if __name__ == "__main__":
    main()
