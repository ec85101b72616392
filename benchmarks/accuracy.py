"""How well each recurrent layer learns, at equal steps and equal time. Writes JSON and a plot."""

import argparse
import json
import statistics
import sys
import warnings
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from torch import nn
from tqdm import tqdm

import plots
from learning import WARM_UP_STEPS, Learner, Result
from streams import CorpusError, read_text
from tasks import TASKS, Recurrent
from timing import hardware_name
from torchqrnn_cpp import DropInLSTM, build_info

BASELINE = "nn.LSTM"
MODELS: dict[str, Recurrent] = {BASELINE: nn.LSTM, "nn.GRU": nn.GRU} | {
    f"stages={stages},window={window}": partial(DropInLSTM, stages=stages, window=window)
    for stages, window in ((1, 1), (1, 2), (2, 1), (2, 2), (2, 4))
}
RATE_FACTORS = (0.5, 1, 2)
EQUAL_STEPS, EQUAL_TIME = "equal steps", "equal time"

#: For each way of comparing and each model, a result per seed.
Comparison = dict[str, dict[str, list[Result]]]


def compare(learner: Learner, models: list[str], steps: int, seeds: int, title: str) -> Comparison:
    """Each model gets the rate that validates best on the first seed."""
    results: Comparison = {EQUAL_STEPS: {}, EQUAL_TIME: {}}
    for name in tqdm(dict.fromkeys([BASELINE, *models]), title, leave=False, disable=None):
        train = partial(learner.train, MODELS[name])
        tried = (train(factor * learner.task.rate, steps, 0) for factor in RATE_FACTORS)
        best = min(tried, key=lambda result: result.valid)
        own = [best, *(train(best.rate, steps, seed) for seed in range(1, seeds))]
        results[EQUAL_STEPS][name] = results[EQUAL_TIME][name] = own
        if name != BASELINE:
            speed_up = seconds(results[EQUAL_STEPS][BASELINE]) / seconds(own)
            more = max(int(steps * speed_up), WARM_UP_STEPS + 1)
            results[EQUAL_TIME][name] = [train(best.rate, more, seed) for seed in range(seeds)]
    return results


def seconds(results: list[Result]) -> float:
    return statistics.median(result.seconds for result in results)


def test_score(results: list[Result]) -> str:
    """The mean over the seeds, and half their range."""
    scores = [result.test for result in results]
    return f"{statistics.fmean(scores):.3f} ± {(max(scores) - min(scores)) / 2:.3f}"


def table(title: str, columns: dict[str, dict[str, str]]) -> str:
    rows = [["", *columns], ["---"] * (len(columns) + 1)]
    models = next(iter(columns.values()))
    rows += [[name, *(column[name] for column in columns.values())] for name in models]
    return f"\n{title}\n\n" + "\n".join(f"| {' | '.join(row)} |" for row in rows)


def report(tasks: dict[str, Comparison]) -> str:
    tables = {
        f"Test scores at {way}": {
            task: {name: test_score(own) for name, own in results[way].items()}
            for task, results in tasks.items()
        }
        for way in (EQUAL_STEPS, EQUAL_TIME)
    }
    tables["Milliseconds per training step"] = {
        task: {
            name: f"{1e3 * seconds(own) / own[0].steps:.2f}"
            for name, own in results[EQUAL_STEPS].items()
        }
        for task, results in tasks.items()
    }
    return "\n".join(table(title, columns) for title, columns in tables.items())


def parse_arguments() -> argparse.Namespace:
    has_gpu = bool(build_info()["cuda"]) and torch.cuda.is_available()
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
    add("--device", choices=["cpu", "cuda"][: 1 + has_gpu], default="cuda" if has_gpu else "cpu")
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

    tasks: dict[str, Comparison] = {}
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
    curves = {title: results[EQUAL_TIME] for title, results in tasks.items()}
    plots.learning_curves(curves, hardware, arguments.out / "accuracy.png")
    print(f"\nwrote {arguments.out}/accuracy.json and accuracy.png")


if __name__ == "__main__":
    main()
