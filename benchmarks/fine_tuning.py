"""Trains QuasiLSTM from the rest of a trained LSTM model's checkpoint, and from scratch.

The model and the recipe are those of the accuracy benchmark's task "words".
"""

import argparse
import dataclasses
import statistics
import sys
from pathlib import Path

import torch
from torch import nn

from learning import Contender, Learner
from reporting import hardware_name
from streams import CorpusError, read_text
from tasks import Recurrent, Task
from torchqrnn_cpp import QuasiLSTM
from words import EPOCHS, predict_words


def compare(task: Task, device: torch.device, seeds: int) -> dict[str, list[float]]:
    """Return each seed's perplexity, by how the model started and how long it trained."""
    built: list[nn.Module] = []

    def remembered(layer: Recurrent) -> nn.Module:
        built.append(task.model(layer))
        return built[-1]

    def from_checkpoint(layer: Recurrent) -> nn.Module:
        model = task.model(layer)
        trained = built[0].state_dict()
        rest = {name: value for name, value in trained.items() if not name.startswith("layer.")}
        model.load_state_dict(rest, strict=False)
        return model

    teacher = Learner(dataclasses.replace(task, model=remembered), device)
    scores = {f"nn.LSTM, {EPOCHS} epochs": teacher.train([(Contender(nn.LSTM), task.steps)], 1)[0]}
    plan = [(Contender(QuasiLSTM), task.steps // EPOCHS * epochs) for epochs in (1, EPOCHS)]
    for start, model in (("from scratch", task.model), ("from the checkpoint", from_checkpoint)):
        short, long = Learner(dataclasses.replace(task, model=model), device).train(plan, seeds)
        scores[f"QuasiLSTM {start}, 1 epoch"] = short
        scores[f"QuasiLSTM {start}, {EPOCHS} epochs"] = long
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="such as ptb.train.txt")
    parser.add_argument("held_out", type=Path, help="such as ptb.valid.txt")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error("give at least 1 seed")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        # The recurrent layers use TF32 by default.
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        task = predict_words(device, read_text(arguments.train), read_text(arguments.held_out))
    except CorpusError as error:
        sys.exit(f"error: {error}")
    print(hardware_name(device))
    for name, scores in compare(task, device, arguments.seeds).items():
        print(f"{name}: {statistics.mean(scores):.1f} ± {(max(scores) - min(scores)) / 2:.1f}")


if __name__ == "__main__":
    main()
