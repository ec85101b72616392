"""Trains QuasiLSTM from the rest of a trained LSTM model's checkpoint, and from scratch.

The model and the recipe are those of the accuracy benchmark's task "words".
"""

import argparse
import copy
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

import accuracy
from learning import Run, train
from reporting import hardware_name
from tasks import Recurrent, Task
from torchqrnn_cpp import QuasiLSTM
from words import Words


def starting_from(trained: nn.Module, task: Task) -> Task:
    """Return the task with models that start from all of `trained` but its recurrent layer."""
    weights = trained.state_dict()
    rest = {name: weights[name] for name in weights if not name.startswith("layer.")}

    def model(recurrent: Recurrent, units: int, dropout: float) -> nn.Module:
        fresh = task.model(recurrent, units, dropout)
        fresh.load_state_dict(rest, strict=False)
        return fresh

    changed = copy.copy(task)
    changed.model = model  # type: ignore[method-assign]
    return changed


def compare(task: Task, seeds: int, device: torch.device) -> dict[str, list[Run]]:
    """Return each seed's run, by how the model started and how long it trained."""
    theirs = accuracy.tuned(task, nn.LSTM, device)
    (lstm,) = train(task, [theirs], 1, device)
    runs = {f"nn.LSTM, {Words.EPOCHS} epochs": lstm}
    long = replace(theirs, layer=QuasiLSTM)
    short = replace(long, steps=long.steps // Words.EPOCHS)
    for start, own in (("scratch", task), ("the checkpoint", starting_from(lstm[0].model, task))):
        after_one, after_all = train(own, [short, long], seeds, device)
        runs[f"QuasiLSTM from {start}, 1 epoch"] = after_one
        runs[f"QuasiLSTM from {start}, {Words.EPOCHS} epochs"] = after_all
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the folder ptb")
    accuracy.add_run_options(parser)
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error("give at least 1 seed")
    device = torch.device(arguments.device)
    task = accuracy.prepare(["words"], arguments.data, device)["words"]
    print(f"Validation perplexity, on {hardware_name(device)}")
    for name, runs in compare(task, arguments.seeds, device).items():
        print(f"{name}: {accuracy.summary([run.best_validation for run in runs])}")


if __name__ == "__main__":
    main()
