"""Trains QuasiLSTM from the rest of a trained LSTM model's checkpoint, and from scratch.

The model and the recipe are those of the accuracy benchmark's task "words".
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

import accuracy
from learning import Run, train
from reporting import hardware_name
from tasks import Task
from torchqrnn_cpp import QuasiLSTM
from words import Words


def compare(task: Task, seeds: int, device: torch.device) -> dict[str, list[Run]]:
    """Return each seed's run, by how the model started and how long it trained."""
    theirs = accuracy.tuned(task, nn.LSTM, device)
    (lstm,) = train(task, [theirs], 1, device)
    runs = {f"nn.LSTM, {Words.EPOCHS} epochs": lstm}
    trained = lstm[0].model.state_dict()
    rest = {name: weight for name, weight in trained.items() if not name.startswith("layer.")}
    for start, checkpoint in (("scratch", {}), ("the checkpoint", rest)):
        long = replace(theirs, layer=QuasiLSTM, checkpoint=checkpoint)
        short = replace(long, steps=long.steps // Words.EPOCHS)
        after_one, after_all = train(task, [short, long], seeds, device)
        runs[f"QuasiLSTM from {start}, 1 epoch"] = after_one
        runs[f"QuasiLSTM from {start}, {Words.EPOCHS} epochs"] = after_all
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the folder ptb")
    arguments = accuracy.parse_with_run_options(parser)
    device = torch.device(arguments.device)
    task = accuracy.prepare(["words"], arguments.data, device)["words"]
    print(f"Validation perplexity, on {hardware_name(device)}")
    for name, runs in compare(task, arguments.seeds, device).items():
        print(f"{name}: {accuracy.summary([run.best_validation for run in runs])}")


if __name__ == "__main__":
    main()
