"""Train a word-level language model. The defaults are the QRNN paper's, for Penn Treebank."""

import argparse
import os
import re
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

# Imported later, by the optimizer, it would keep the group alive, and Gloo can then abort at exit.
import torch.distributed.nn
from torch import nn

from arguments import positive, probability
from files import InputError
from lm_model import LanguageModel
from lm_step import TrainingStep
from lm_trainer import Trainer, common_parser, perplexity


def parse_arguments() -> argparse.Namespace:
    parser = common_parser(__doc__)
    add = parser.add_argument
    add(
        "--model",
        choices=["qrnn", "lstm", "quasi", "drop-in"],
        default="qrnn",
        help="quasi is QuasiLSTM, the LSTM's replacement",
    )
    add("--int8", action="store_true", help="score it again with that layer quantized, on the CPU")
    add("--compile", action="store_true", help="train through torch.compile")
    add("--profile", action="store_true", help="at the end, list the paths of a training step")
    add("--tied", action="store_true", help="share the embedding with the output layer")
    add("--size", type=positive, default=640, help="of embeddings and layers")
    add("--layers", type=positive, default=2, help="recurrent layers")
    add("--window", type=positive, default=2, help="of each QRNN layer")
    add("--dropout", type=probability, default=0.5, help="before each layer and the softmax")
    add("--zoneout", type=probability, default=0.1, help="of each QRNN layer")
    add("--epochs", type=positive, default=72, help="in all, those of a checkpoint included")
    add("--steps", type=positive, default=105, help="of truncated backpropagation")
    add("--lr", type=float, help="if unset 1, or 0.1 for drop-in; decays by 0.95 from epoch 7")
    add("--weight-decay", type=float, default=2e-4, help="added after clipping")
    add("--checkpoint", type=Path, help="resumed if it exists; if unset, checkpoints/word_MODEL.pt")
    arguments = parser.parse_args()
    if arguments.lr is None:
        # Two stages diverge at the rate of the paper.
        arguments.lr = 0.1 if arguments.model == "drop-in" else 1.0
    name = f"word_{arguments.model}{'_tied' * arguments.tied}.pt"
    arguments.checkpoint = arguments.checkpoint or Path("checkpoints", name)
    return arguments


class PaperTrainer(Trainer):
    setting_names = ("model", "size", "layers", "window", "tied")

    def __init__(self, arguments: argparse.Namespace) -> None:
        super().__init__(arguments)
        options = {
            name: getattr(arguments, name) for name in ("window", "dropout", "zoneout", "tied")
        }
        self.model = LanguageModel(
            arguments.model, len(self.vocabulary), arguments.size, arguments.layers, **options
        )
        for parameter in self.model.parameters():
            nn.init.uniform_(parameter, -0.05, 0.05)
        self.model.to(arguments.device)
        self.trained: Any = torch.compile(self.model) if arguments.compile else self.model

    def make_step(self) -> TrainingStep:
        distributed = dist.is_initialized()
        wrapped = nn.parallel.DistributedDataParallel(self.trained) if distributed else self.trained
        capture = self.arguments.device.type == "cuda" and not distributed
        return TrainingStep(wrapped, self.arguments.weight_decay, capture)

    def report(self) -> None:
        super().report()
        if self.arguments.profile:
            self.print_paths()
        if self.arguments.int8:
            model = self.model.cpu()
            small = torch.ao.quantization.quantize_dynamic(model, {"rnn"})
            for name, own in (("float32", model), ("int8", small)):
                loss = own.mean_loss(self.test[:, None].cpu())
                print(f"on the CPU in {name}: test perplexity {perplexity(loss):.2f}")

    def print_paths(self) -> None:
        self.model.train()
        with torch.profiler.profile() as profile:
            self.trained(self.streams[: self.arguments.steps], ())[0].sum().backward()
        for event in profile.key_averages():
            if re.fullmatch(r"torchqrnn::[a-z]+_(forward|backward)", event.key):
                print(f"{event.key}: {event.count} levels")

    def start_epoch(self, step: TrainingStep, epoch: int) -> int:
        step.start_epoch(self.arguments.lr * 0.95 ** max(epoch - 6, 0))
        return 0


def main() -> None:
    arguments = parse_arguments()
    on_gpu = arguments.device.type == "cuda"
    if "WORLD_SIZE" in os.environ:
        if on_gpu:
            arguments.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(arguments.device)
        dist.init_process_group("nccl" if on_gpu else "gloo")
    elif on_gpu and arguments.device.index is not None:
        torch.cuda.set_device(arguments.device)
    try:
        trainer = PaperTrainer(arguments)
        trainer.train(arguments.epochs)
        if trainer.rank == 0:
            trainer.report()
    except InputError as error:
        sys.exit(f"error: {error}")
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
