"""A word-level language model with the usual recipe for an LSTM, which nothing here is tuned to."""

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from streams import Split
from tasks import Batch, Metric, Recipe, Recurrent, Task, log_loss

UNITS, LAYERS, DROPOUT = 200, 2, 0.2
STREAMS, STEPS, EPOCHS = 20, 35, 3

PERPLEXITY = Metric("perplexity", log_loss, lambda y, target: log_loss(y, target).exp())
SGD = Recipe(
    lambda parameters, rate: torch.optim.SGD(parameters, rate, fused=True),
    largest_norm=0.25,
    schedule=lambda share: torch.where(share < (EPOCHS - 1) / EPOCHS, 1.0, 0.25),
)


class WordModel(nn.Module):
    """In training it carries its state from batch to batch."""

    def __init__(self, words: int, recurrent: Recurrent) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, UNITS), nn.Linear(UNITS, words)
        for weight in (self.embedding.weight, self.head.weight):
            nn.init.uniform_(weight, -0.1, 0.1)
        nn.init.zeros_(self.head.bias)
        self.dropout = nn.Dropout(DROPOUT)
        self.layer = recurrent(UNITS, UNITS, LAYERS, dropout=DROPOUT)
        self.state: Tensor | tuple[Tensor, ...] | None = None

    def forward(self, words: Tensor) -> Tensor:
        carries = self.training and self.state is not None
        given = tree_map(Tensor.clone, self.state) if carries else None
        output, state = self.layer(self.dropout(self.embedding(words)), given)
        state = tree_map(Tensor.detach, state)
        if carries:
            torch._foreach_copy_(tree_leaves(self.state), tree_leaves(state))
        elif self.training:
            self.state = tree_map(Tensor.clone, state)
        logits: Tensor = self.head(self.dropout(output))
        return logits


def predict_words(device: torch.device, train: str, held_out: str) -> Task:
    numbers: dict[str, int] = {}

    def as_streams(text: str) -> Tensor:
        words = [
            word for line in text.splitlines() if line.strip() for word in (*line.split(), "\n")
        ]
        tokens = torch.tensor([numbers.setdefault(word, len(numbers)) for word in words])
        return (
            tokens[: len(tokens) // STREAMS * STREAMS].view(STREAMS, -1).T.contiguous().to(device)
        )

    streams, test = as_streams(train), as_streams(held_out)
    batches = (len(streams) - 1) // STEPS
    drawn, rows = (
        torch.zeros((), dtype=torch.long, device=device),
        torch.arange(STEPS + 1, device=device),
    )

    def draw(split: Split, count: int) -> Batch:
        tokens = test
        if split == "train":
            tokens = streams[drawn % batches * STEPS + rows]
            drawn.add_(1)
        return tokens[:-1], tokens[1:]

    return Task(
        PERPLEXITY,
        20,
        lambda layer: WordModel(len(numbers), layer),
        draw,
        SGD,
        EPOCHS * batches,
        drawn.zero_,
    )
