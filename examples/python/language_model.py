"""Train a word-level language model. The defaults are the QRNN paper's, for Penn Treebank."""

import argparse
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm import tqdm

from files import (
    InputError,
    default_device,
    load_checkpoint,
    positive,
    probability,
    read_lines,
    save_checkpoint,
    usable_device,
)
from lm_model import LanguageModel, as_streams
from lm_step import TrainingStep

END, UNKNOWN = "<eos>", "<unk>"
SECONDS_BETWEEN_CHECKPOINTS = 20


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--data", type=Path, required=True, help="folder with train.txt, valid.txt and test.txt")
    add("--model", choices=["qrnn", "lstm"], default="qrnn", help="the recurrent layer")
    add("--tied", action="store_true", help="share the embedding with the output layer")
    add("--size", type=positive, default=640, help="of embeddings and layers")
    add("--layers", type=positive, default=2, help="recurrent layers")
    add("--window", type=positive, default=2, help="of each QRNN layer")
    add("--dropout", type=probability, default=0.5, help="before each layer and the softmax")
    add("--zoneout", type=probability, default=0.1, help="of each QRNN layer")
    add("--epochs", type=positive, default=72, help="in all, those of a checkpoint included")
    add("--batch-size", type=positive, default=20, help="per process")
    add("--steps", type=positive, default=105, help="of truncated backpropagation")
    add("--lr", type=float, default=1.0, help="times 0.95 each epoch after the sixth")
    add("--weight-decay", type=float, default=2e-4, help="added after clipping")
    add("--checkpoint", type=Path, help="resumed if it exists; if unset, checkpoints/word_MODEL.pt")
    add("--generate", type=positive, default=60, help="words to generate at the end")
    add("--device", type=usable_device, default=default_device(), help="cpu or cuda")
    add("--seed", type=int, default=0, help="of all random draws")
    arguments = parser.parse_args()
    name = f"word_{arguments.model}{'_tied' * arguments.tied}.pt"
    arguments.checkpoint = arguments.checkpoint or Path("checkpoints", name)
    return arguments


def find_split(folder: Path, split: str) -> Path:
    """Also finds names such as ptb.train.txt and wiki.train.tokens."""
    plain = folder / f"{split}.txt"
    others = sorted(folder.glob(f"*.{split}.*"))
    if plain.exists() or not others:
        return plain
    if len(others) > 1:
        raise InputError(f"both {others[0]} and {others[1]} could be the {split} set")
    return others[0]


def read_corpus(folder: Path, streams: int) -> tuple[list[str], list[Tensor]]:
    """Return the vocabulary, and the tokens of the training, validation and test sets."""
    paths = [find_split(folder, split) for split in ("train", "valid", "test")]
    texts = [[word for line in read_lines(path) if line for word in (*line, END)] for path in paths]
    if len(texts[0]) < 2 * streams:
        raise InputError(f"{paths[0]} has {len(texts[0])} words, too few for a batch of {streams}")
    numbers = {word: n for n, word in enumerate(dict.fromkeys([END, UNKNOWN, *texts[0]]))}
    tokens = [
        torch.tensor([numbers.get(word, numbers[UNKNOWN]) for word in text]) for text in texts
    ]
    return list(numbers), tokens


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


class Trainer:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.rank, self.ranks = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        )
        self.vocabulary, splits = read_corpus(arguments.data, arguments.batch_size * self.ranks)
        train, self.valid, self.test = (tokens.to(arguments.device) for tokens in splits)
        streams = as_streams(train, arguments.batch_size * self.ranks)
        self.streams = streams.chunk(self.ranks, 1)[self.rank].contiguous()

        torch.manual_seed(arguments.seed)
        options = {
            name: getattr(arguments, name) for name in ("window", "dropout", "zoneout", "tied")
        }
        self.model = LanguageModel(
            arguments.model, len(self.vocabulary), arguments.size, arguments.layers, **options
        )
        for parameter in self.model.parameters():
            nn.init.uniform_(parameter, -0.05, 0.05)
        self.model.to(arguments.device)
        names = ("model", "size", "layers", "window", "tied")
        self.settings: dict[str, Any] = {name: getattr(arguments, name) for name in names}
        self.settings["vocabulary"] = self.vocabulary

    def resume(self) -> int:
        """Return the epochs already done. Only rank 0 needs the file."""
        done = [0]
        path = self.arguments.checkpoint
        if self.rank == 0 and (checkpoint := load_checkpoint(path, self.settings)):
            self.model.load_state_dict(checkpoint["weights"])
            done = [checkpoint["epochs"]]
            print(f"resumed {path} after epoch {done[0]}")
        if dist.is_initialized():
            dist.broadcast_object_list(done)
        return done[0]

    def train(self) -> None:
        arguments, done = self.arguments, self.resume()
        distributed = dist.is_initialized()
        wrapped = nn.parallel.DistributedDataParallel(self.model) if distributed else self.model
        capture = arguments.device.type == "cuda" and not distributed
        step = TrainingStep(wrapped, arguments.weight_decay, capture)
        saved_at = -math.inf
        for epoch in range(done + 1, arguments.epochs + 1):
            loss, speed = self.run_epoch(step, epoch)
            if not math.isfinite(loss):
                raise InputError(f"training diverged in epoch {epoch}; lower --lr")
            if self.rank > 0:
                continue
            valid = perplexity(self.model.mean_loss(self.valid[:, None]))
            print(
                f"epoch {epoch:3}  train perplexity {perplexity(loss):8.2f}  "
                f"valid perplexity {valid:8.2f}  {speed:,.0f} words/s",
                flush=True,
            )
            if (
                epoch == arguments.epochs
                or time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS
            ):
                contents = {
                    "settings": self.settings,
                    "epochs": epoch,
                    "weights": self.model.state_dict(),
                }
                save_checkpoint(contents, arguments.checkpoint)
                saved_at = time.monotonic()

    def run_epoch(self, step: TrainingStep, epoch: int) -> tuple[float, float]:
        """Return the loss per word, and the words a second of all ranks."""
        # Seeding each epoch makes a resumed run equal an unbroken one.
        torch.manual_seed(hash((self.arguments.seed, epoch, self.rank)))
        step.start_epoch(self.arguments.lr * 0.95 ** max(epoch - 6, 0))
        length, started = self.arguments.steps, time.perf_counter()
        starts = range(0, len(self.streams) - 1, length)
        for start in tqdm(starts, f"epoch {epoch}", leave=False, disable=self.rank > 0 or None):
            step(self.streams[start : start + length + 1])
        if dist.is_initialized():
            dist.all_reduce(step.total_loss)
        words = self.streams[1:].numel() * self.ranks
        return step.total_loss.item() / words, words / (time.perf_counter() - started)

    def report(self) -> None:
        print(f"test perplexity {perplexity(self.model.mean_loss(self.test[:, None])):.2f}")
        torch.manual_seed(self.arguments.seed)
        tokens = self.model.generate([self.vocabulary.index(END)], self.arguments.generate)
        print(" ".join(self.vocabulary[token] for token in tokens).replace(f"{END} ", "\n"))


def main() -> None:
    arguments = parse_arguments()
    # nn.LSTM uses TF32 by default; this gives every other product the same.
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    on_gpu = arguments.device.type == "cuda"
    if "WORLD_SIZE" in os.environ:
        if on_gpu:
            arguments.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(arguments.device)
        dist.init_process_group("nccl" if on_gpu else "gloo")
    elif on_gpu and arguments.device.index is not None:
        torch.cuda.set_device(arguments.device)
    try:
        trainer = Trainer(arguments)
        trainer.train()
        if trainer.rank == 0:
            trainer.report()
    except InputError as error:
        sys.exit(f"error: {error}")
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
