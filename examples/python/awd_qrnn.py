"""Train AWD-QRNN, the best published QRNN language model. The defaults suit Penn Treebank."""

import argparse
import copy
import math
import os
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import AveragedModel

from arguments import natural, positive
from awd_model import AwdModel
from files import InputError
from lm_model import State
from lm_step import TrainingStep
from lm_trainer import Trainer, common_parser

SIZE_PENALTY, CHANGE_PENALTY = 2, 1

# Neighbouring steps add little to an average, and each costs a pass over the weights.
STEPS_BETWEEN_AVERAGED = 16


def parse_arguments() -> argparse.Namespace:
    parser = common_parser(__doc__)
    add = parser.add_argument
    add("--embedding", type=positive, default=400, help="size of the words and the last layer")
    add("--size", type=positive, default=1552, help="of the other layers")
    add("--layers", type=positive, default=4, help="recurrent layers")
    add("--epochs", type=positive, default=220, help="before fine-tuning")
    add("--fine-tune", type=natural, default=355, help="more epochs, from the best weights")
    add("--patience", type=positive, default=5, help="epochs that decide when averaging starts")
    add("--steps", type=positive, default=70, help="of truncated backpropagation")
    add("--lr", type=float, default=30, help="constant")
    add("--weight-decay", type=float, default=1.2e-6, help="added after clipping")
    add("--checkpoint", type=Path, default="checkpoints/word_awd.pt", help="resumed if it exists")
    return parser.parse_args()


class AwdStep(TrainingStep):
    max_gradient_norm = 0.2
    model: AwdModel

    def __init__(self, model: AwdModel, weight_decay: float, capture: bool) -> None:
        super().__init__(model, weight_decay, capture)
        self.average = AveragedModel(model)
        self.is_averaging = False
        self.steps_in_epoch = 0

    def start_epoch(self, rate: float) -> None:
        super().start_epoch(rate)
        self.steps_in_epoch = 0

    def restart_average(self) -> None:
        self.average.n_averaged.zero_()
        self.is_averaging = True

    def __call__(self, tokens: Tensor) -> None:
        super().__call__(tokens)
        if self.is_averaging and self.steps_in_epoch % STEPS_BETWEEN_AVERAGED == 0:
            self.average.update_parameters(self.model)
        self.steps_in_epoch += 1

    def losses(self, tokens: Tensor) -> tuple[Tensor, Tensor, State]:
        with torch.autocast("cuda", torch.bfloat16, tokens.is_cuda, cache_enabled=False):
            raw, dropped, state = self.model.encode(tokens[:-1], self.state)
            logits = self.model.output(dropped).flatten(0, 1)
        # Outside autocast, which would copy all the log-probabilities to float32.
        loss = cross_entropy(logits, tokens[1:].flatten(), reduction="none").float().sum()
        objective = loss / tokens[1:].numel() + SIZE_PENALTY * dropped.float().square().mean()
        if len(raw) > 1:
            objective = objective + CHANGE_PENALTY * raw.float().diff(dim=0).square().mean()
        return objective, loss, state


class AwdTrainer(Trainer):
    """SGD, whose weights are averaged once validation stalls. `model` keeps the best so far."""

    setting_names = ("embedding", "size", "layers")

    def __init__(self, arguments: argparse.Namespace) -> None:
        super().__init__(arguments)
        model = AwdModel(
            len(self.vocabulary), arguments.embedding, arguments.size, arguments.layers
        )
        self.model = copy.deepcopy(model.to(arguments.device))
        self.step = AwdStep(model, arguments.weight_decay, arguments.device.type == "cuda")
        self.valid_losses: list[float] = []
        self.fine_tuned_after: int | None = None

    def make_step(self) -> TrainingStep:
        return self.step

    def start_epoch(self, step: TrainingStep, epoch: int) -> int:
        if epoch > self.arguments.epochs and self.fine_tuned_after is None:
            print("fine-tuning: a new average, from the best weights")
            self.fine_tuned_after = self.arguments.epochs
            self.step.model.load_state_dict(self.model.state_dict())
            self.step.restart_average()
        step.start_epoch(self.arguments.lr)
        # The paper draws each batch's length, so that the cuts move. A graph needs one length.
        return int(torch.randint(min(self.arguments.steps, len(self.streams) // 2), ()))

    def validate(self) -> float:
        step, losses = self.step, self.valid_losses
        candidate: Any = step.average.module if step.is_averaging else step.model
        loss: float = candidate.mean_loss(self.valid[:, None], steps=4096)
        if loss < min(losses, default=math.inf):
            self.model.load_state_dict(candidate.state_dict())
        if not step.is_averaging and loss > min(
            losses[: -self.arguments.patience], default=math.inf
        ):
            print("validation has stalled: averaging the weights from here on")
            step.restart_average()
        losses.append(loss)
        return loss

    def contents(self) -> dict[str, Any]:
        return super().contents() | {
            "current": self.step.model.state_dict(),
            "average": self.step.average.state_dict() if self.step.is_averaging else None,
            "valid_losses": self.valid_losses,
            "fine_tuned_after": self.fine_tuned_after,
        }

    def restore(self, contents: dict[str, Any]) -> None:
        self.fine_tuned_after = contents["fine_tuned_after"]
        if self.fine_tuned_after not in (None, self.arguments.epochs):
            raise InputError(
                f"{self.arguments.checkpoint} has been fine-tuned since epoch "
                f"{self.fine_tuned_after}: give that as --epochs, and raise --fine-tune to go on"
            )
        super().restore(contents)
        self.step.model.load_state_dict(contents["current"])
        self.valid_losses = contents["valid_losses"]
        self.step.is_averaging = contents["average"] is not None
        if self.step.is_averaging:
            self.step.average.load_state_dict(contents["average"])


def main() -> None:
    arguments = parse_arguments()
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        sys.exit("error: this recipe runs in one process; language_model.py runs under torchrun")
    if arguments.device.type == "cuda" and arguments.device.index is not None:
        torch.cuda.set_device(arguments.device)
    try:
        trainer = AwdTrainer(arguments)
        trainer.train(arguments.epochs + arguments.fine_tune)
        trainer.report()
    except InputError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
