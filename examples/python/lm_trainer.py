"""What the word-level examples share: arguments, epochs, checkpoints and the final report."""

import argparse
import math
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from arguments import default_device, positive, usable_device
from files import check_has_not_diverged, load_checkpoint, prepare_to_save, save_checkpoint
from lm_corpus import END, read_corpus
from lm_model import TextModel, as_streams
from lm_step import TrainingStep

SECONDS_BETWEEN_CHECKPOINTS = 20


def common_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--data", type=Path, required=True, help="folder with train.txt, valid.txt and test.txt")
    add("--batch-size", type=positive, default=20, help="per process")
    add("--generate", type=positive, default=60, help="words to generate at the end")
    add("--device", type=usable_device, default=default_device(), help="cpu or cuda")
    add("--seed", type=int, default=0, help="of all random draws")
    return parser


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


class Trainer(ABC):
    #: The arguments that a checkpoint must share with the run that resumes it.
    setting_names: tuple[str, ...]

    #: What is scored, and saved as the weights. A subclass builds it.
    model: TextModel

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.rank, self.ranks = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        )
        self.vocabulary, splits = read_corpus(arguments.data, arguments.batch_size * self.ranks)
        train, self.valid, self.test = (tokens.to(arguments.device) for tokens in splits)
        streams = as_streams(train, arguments.batch_size * self.ranks)
        self.streams = streams.chunk(self.ranks, 1)[self.rank].contiguous()
        self.settings = {name: getattr(arguments, name) for name in self.setting_names}
        self.settings["vocabulary"] = self.vocabulary
        # nn.LSTM uses TF32 by default; this gives every other product the same.
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        torch.manual_seed(arguments.seed)

    @abstractmethod
    def make_step(self) -> TrainingStep: ...

    @abstractmethod
    def start_epoch(self, step: TrainingStep, epoch: int) -> int:
        """Set the step's rate, and return where in the streams the epoch begins."""

    def validate(self) -> float:
        return self.model.mean_loss(self.valid[:, None])

    def contents(self) -> dict[str, Any]:
        return {"settings": self.settings, "weights": self.model.state_dict()}

    def restore(self, contents: dict[str, Any]) -> None:
        self.model.load_state_dict(contents["weights"])

    def resume(self) -> int:
        """Return the epochs already done. Only rank 0 needs the file."""
        done = [0]
        path = self.arguments.checkpoint
        if self.rank == 0 and (checkpoint := load_checkpoint(path, self.settings)):
            self.restore(checkpoint)
            done = [checkpoint["epochs"]]
            print(f"resumed {path} after epoch {done[0]}")
        if dist.is_initialized():
            dist.broadcast_object_list(done)
        return done[0]

    def train(self, epochs: int) -> None:
        done = self.resume()
        valid_loss, words = math.inf, len(self.vocabulary)
        if self.rank == 0 and done < epochs:
            prepare_to_save(self.arguments.checkpoint)
            valid_loss = self.model.mean_loss(self.valid[:, None]) if done else math.inf
        step, saved_at = self.make_step(), -math.inf
        for epoch in range(done + 1, epochs + 1):
            loss, speed = self.run_epoch(step, epoch, epochs)
            check_has_not_diverged(loss, math.inf, words, f"in epoch {epoch}")
            if self.rank > 0:
                continue
            before, valid_loss = valid_loss, self.validate()
            check_has_not_diverged(valid_loss, before, words, f"in epoch {epoch}")
            print(
                f"epoch {epoch:3}  train perplexity {perplexity(loss):8.2f}  "
                f"valid perplexity {perplexity(valid_loss):8.2f}  {speed:,.0f} words/s",
                flush=True,
            )
            if epoch == epochs or time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS:
                save_checkpoint({**self.contents(), "epochs": epoch}, self.arguments.checkpoint)
                saved_at = time.monotonic()

    def run_epoch(self, step: TrainingStep, epoch: int, epochs: int) -> tuple[float, float]:
        """Return the loss per word, and the words a second of all ranks."""
        # Seeding each epoch makes a resumed run equal an unbroken one.
        torch.manual_seed(hash((self.arguments.seed, epoch, self.rank)))
        streams = self.streams[self.start_epoch(step, epoch) :]
        length, started = self.arguments.steps, time.perf_counter()
        starts, title = range(0, len(streams) - 1, length), f"epoch {epoch} of {epochs}"
        for start in tqdm(starts, title, leave=False, disable=self.rank > 0 or None):
            step(streams[start : start + length + 1])
        if dist.is_initialized():
            dist.all_reduce(step.total_loss)
        words = streams[1:].numel() * self.ranks
        return step.total_loss.item() / words, words / (time.perf_counter() - started)

    def report(self) -> None:
        print(f"test perplexity {perplexity(self.model.mean_loss(self.test[:, None])):.2f}")
        torch.manual_seed(self.arguments.seed)
        tokens = self.model.generate([self.vocabulary.index(END)], self.arguments.generate)
        print(" ".join(self.vocabulary[token] for token in tokens).replace(f"{END} ", "\n"))
