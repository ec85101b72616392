"""A word-level language model with the usual recipe for an LSTM, which nothing here is tuned to."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from real_data import check_size, read_words
from tasks import SPLITS, Batch, Predict, Recurrent, Split, Task, windows


class WordModel(nn.Module):
    """In training it carries its state from batch to batch."""

    def __init__(self, recurrent: Recurrent, words: int, units: int, dropout: float) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, units), nn.Linear(units, words)
        for weight in (self.embedding.weight, self.head.weight):
            nn.init.uniform_(weight, -0.1, 0.1)
        nn.init.zeros_(self.head.bias)
        self.dropout = nn.Dropout(dropout)
        self.layer = recurrent(units, units, 2, dropout=dropout)
        self.state: Tensor | tuple[Tensor, ...] | None = None

    def forward(self, words: Tensor) -> Tensor:
        carries = self.training and self.state is not None
        given = tree_map(Tensor.clone, self.state) if carries else None
        output, state = self.layer(self.dropout(self.embedding(words)), given)
        state = tree_map(Tensor.detach, state)
        if carries:
            # A CUDA graph replays fixed addresses, so the state is overwritten in place.
            torch._foreach_copy_(tree_leaves(self.state), tree_leaves(state))
        elif self.training:
            self.state = tree_map(Tensor.clone, state)
        logits: Tensor = self.head(self.dropout(output))
        return logits


class Words(Task):
    """Predict each next word of the Penn Treebank. A split is cut into streams side by side."""

    metric, units, batch_size = "perplexity", 200, 20
    rates, dropouts, largest_norm = (20,), (0.2,), 0.25
    WINDOW, EPOCHS = 35, 3

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.numbers: dict[str, int] = {}
        self.streams = {}
        for split in SPLITS:
            words = read_words(path := folder / f"ptb/ptb.{split}.txt")
            check_size(path, "words", words, self.batch_size * (self.WINDOW + 1))
            tokens = [self.numbers.setdefault(word, len(self.numbers)) for word in words]
            whole = torch.tensor(tokens[: len(tokens) // self.batch_size * self.batch_size])
            self.streams[split] = whole.view(self.batch_size, -1).T.contiguous().to(device)
        self.batches = (len(self.streams["train"]) - 1) // self.WINDOW
        self.steps = self.EPOCHS * self.batches
        self.drawn = torch.zeros((), dtype=torch.long, device=device)

    def model(self, recurrent: Recurrent, units: int, dropout: float) -> nn.Module:
        return WordModel(recurrent, len(self.numbers), units, dropout)

    def draw(self) -> Batch:
        start = self.drawn % self.batches * self.WINDOW
        tokens = windows(self.streams["train"], start, self.WINDOW + 1).squeeze(1)
        self.drawn += 1
        return tokens[:-1], tokens[1:]

    def restart(self) -> None:
        self.drawn.zero_()

    def score(self, predict: Predict, split: Split) -> float:
        tokens = self.streams[split]
        return self.loss(predict(tokens[:-1]), tokens[1:]).exp().item()

    def optimizer(self, parameters: Iterator[nn.Parameter], rate: Tensor) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, rate, fused=True)

    def rate_factor(self, share_done: Tensor) -> Tensor:
        """The last third of the steps has a quarter of the rate."""
        return torch.where(share_done < 2 / 3, 1.0, 0.25)
