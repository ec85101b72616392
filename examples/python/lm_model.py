"""Language models: scoring and sampling, and a plain one around a QRNN or an LSTM."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from torchqrnn_cpp import QRNN, DropInLSTM, QRNNState, QuasiLSTM

State = tuple[Tensor, ...]


def summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


class TextModel(nn.Module):
    """Takes (T, B) tokens and a state, and returns (T, B, vocabulary) logits and the next state."""

    output: nn.Linear

    @torch.no_grad()
    def mean_loss(self, tokens: Tensor, steps: int = 1024) -> float:
        """Return the loss per token over (T, B) streams, with the state carried throughout."""
        self.eval()
        total, state = torch.zeros((), device=tokens.device, dtype=torch.float64), State()
        for inputs, targets in zip(tokens[:-1].split(steps), tokens[1:].split(steps), strict=True):
            logits, state = self(inputs, state)
            total += summed_loss(logits, targets)
        return total.item() / tokens[1:].numel()

    @torch.no_grad()
    def generate(self, prompt: Sequence[int], count: int, temperature: float = 0.8) -> list[int]:
        self.eval()
        tokens, state = torch.tensor(prompt, device=self.output.bias.device).view(-1, 1), State()
        generated = []
        for _ in range(count):
            logits, state = self(tokens, state)
            tokens = torch.multinomial((logits[-1] / temperature).softmax(1), 1)
            generated.append(int(tokens))
        return generated


class LanguageModel(TextModel):
    def __init__(
        self,
        kind: str,
        vocabulary_size: int,
        size: int,
        layers: int,
        *,
        window: int = 2,
        dropout: float = 0,
        zoneout: float = 0,
        tied: bool = False,
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, size)
        between = dropout if layers > 1 else 0
        kinds: dict[str, Callable[..., nn.Module]] = {
            "qrnn": partial(QRNN, window=window, zoneout=zoneout),
            "lstm": nn.LSTM,
            "quasi": QuasiLSTM,
            "drop-in": partial(DropInLSTM, stages=2),
        }
        self.rnn = kinds[kind](size, size, layers, dropout=between)
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(size, vocabulary_size)
        if tied:
            self.output.weight = self.embedding.weight

    def forward(self, tokens: Tensor, state: State = ()) -> tuple[Tensor, State]:
        hidden = QRNNState(*state) if isinstance(self.rnn, QRNN) else state or None
        features, state = self.rnn(self.dropout(self.embedding(tokens)), hidden)
        return self.output(self.dropout(features)), tuple(state)


def as_streams(tokens: Tensor, count: int) -> Tensor:
    """Cut a text into `count` streams that run side by side, as (T, count)."""
    return tokens[: len(tokens) // count * count].view(count, -1).t().contiguous()
