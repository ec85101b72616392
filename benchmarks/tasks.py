"""Small tasks of the kinds that LSTMs are used for. Lower scores are better."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from streams import Split, mackey_glass, numbered, positions, words_of

#: Takes nn.LSTM's arguments.
Recurrent = Callable[..., nn.Module]
#: An input with time first, and its target.
Batch = tuple[Tensor, Tensor]

EMBEDDING = 32


class Reader(nn.Module):
    """An encoder of the input, a recurrent layer, and a linear map of its output or its h_n."""

    def __init__(
        self, encoder: nn.Module, head: nn.Module, layer: nn.Module, *, reads_h_n: bool
    ) -> None:
        super().__init__()
        self.encoder, self.head, self.layer, self.reads_h_n = encoder, head, layer, reads_h_n

    def forward(self, input: Tensor) -> Tensor:
        output, state = self.layer(self.encoder(input))
        h_n = state if isinstance(state, Tensor) else state[0]
        result: Tensor = self.head(h_n[0] if self.reads_h_n else output)
        return result


class Reverser(nn.Module):
    """All that its decoder knows of the source comes through the state."""

    DIGITS, UNITS = 8, 128
    START = 10

    def __init__(self, recurrent: Recurrent) -> None:
        super().__init__()
        self.embedding = nn.Embedding(self.START + 1, EMBEDDING)
        self.head = nn.Linear(self.UNITS, 10)
        self.encoder, self.decoder = (recurrent(EMBEDDING, self.UNITS) for _ in range(2))

    def forward(self, digits: Tensor) -> Tensor:
        """In training the decoder is fed the right digits, and otherwise its own."""
        state = self.encoder(self.embedding(digits))[1]
        start = torch.full_like(digits[:1], self.START)

        def decode(earlier: Tensor) -> Tensor:
            logits: Tensor = self.head(
                self.decoder(self.embedding(torch.cat([start, earlier])), state)[0]
            )
            return logits

        logits = decode(digits.flip(0)[:-1] if self.training else digits[:0])
        while len(logits) < len(digits):
            logits = decode(logits.argmax(2))
        return logits


class Roller(Reader):
    """In training it predicts each next value. Otherwise it goes on from its own predictions."""

    KNOWN, AHEAD = 36, 30

    def forward(self, input: Tensor) -> Tensor:
        if self.training:
            return super().forward(input)
        for _ in range(self.AHEAD):
            input = torch.cat([input, super().forward(input)[-1:]])
        return input[self.KNOWN :]


def log_loss(logits: Tensor, target: Tensor) -> Tensor:
    return cross_entropy(logits.view(target.numel(), -1), target.flatten())


@dataclass(frozen=True)
class Metric:
    name: str
    loss: Callable[[Tensor, Tensor], Tensor]
    score: Callable[[Tensor, Tensor], Tensor]


ERRORS = Metric("error %", log_loss, lambda y, target: 100 * y.argmax(-1).ne(target).float().mean())
BITS = Metric("bits", log_loss, lambda y, target: log_loss(y, target) / math.log(2))
VARIANCE = Metric("MSE %", mse_loss, lambda y, target: 100 * mse_loss(y, target) / target.var())
DEVIATION = Metric("RMSE %", mse_loss, lambda y, target: 10 * VARIANCE.score(y, target).sqrt())


@dataclass(frozen=True)
class Recipe:
    optimizer: Callable[[Iterator[nn.Parameter], Tensor], torch.optim.Optimizer]
    largest_norm: float
    schedule: Callable[[Tensor], Tensor]
    """The rate's factor, from the share of the steps that is done."""


ADAM = Recipe(
    lambda parameters, rate: torch.optim.Adam(
        parameters, rate, fused=True, capturable=rate.is_cuda
    ),
    largest_norm=1,
    schedule=lambda share: (4 * (1 - share)).clamp(max=1),
)


@dataclass(frozen=True)
class Task:
    metric: Metric
    rate: float
    model: Callable[[Recurrent], nn.Module]
    draw: Callable[[Split, int], Batch]
    recipe: Recipe = ADAM
    steps: int = 3000
    restart: Callable[[], object] = lambda: None
    """For a task that draws its batches in order."""


def symbol_reader(
    symbols: int,
    features: int,
    units: int,
    classes: int,
    *,
    reads_h_n: bool = False,
    both_ways: bool = False,
) -> Callable[[Recurrent], nn.Module]:
    # The layer comes last, so that a seed gives every model the same embedding and head.
    return lambda recurrent: Reader(
        nn.Embedding(symbols, features),
        nn.Linear(units * (1 + both_ways), classes),
        recurrent(features, units, bidirectional=both_ways),
        reads_h_n=reads_h_n,
    )


def regressor(features: int) -> Callable[[Recurrent], nn.Module]:
    return lambda recurrent: Reader(
        nn.Identity(), nn.Linear(64, 1), recurrent(features, 64), reads_h_n=True
    )


def classify(device: torch.device, text: str, other_text: str) -> Task:
    """Which of two texts are 32 letters from, and do they run backwards?"""
    texts = words_of(text), words_of(other_text)
    length = min(map(len, texts))
    both, symbols = numbered("".join(own[:length] for own in texts), device)

    def draw(split: Split, count: int) -> Batch:
        which, backwards = torch.randint(2, (2, count), device=device)
        letters = both[positions(length, split, 32, count, device) + length * which]
        return letters.where(backwards == 0, letters.flip(0)), 2 * backwards + which

    return Task(ERRORS, 5e-3, symbol_reader(symbols, EMBEDDING, 64, 4, reads_h_n=True), draw)


def tag(device: torch.device, text: str) -> Task:
    """Which of 32 letters end a word, with the spaces taken out? The layer reads both ways."""
    words = words_of(text).split()
    letters, symbols = numbered("".join(words), device)
    ends = torch.zeros_like(letters)
    ends[torch.tensor([*map(len, words)]).cumsum(0) - 1] = 1

    def draw(split: Split, count: int) -> Batch:
        chosen = positions(len(letters), split, 32, count, device)
        return letters[chosen], ends[chosen]

    return Task(ERRORS, 5e-3, symbol_reader(symbols, EMBEDDING, 64, 2, both_ways=True), draw)


def predict_characters(device: torch.device, text: str) -> Task:
    """The next character, at each of 64."""
    characters, symbols = numbered(text, device)

    def draw(split: Split, count: int) -> Batch:
        chosen = characters[positions(len(characters), split, 65, count, device)]
        return chosen[:-1], chosen[1:]

    return Task(BITS, 5e-3, symbol_reader(symbols, 64, 256, symbols), draw)


def forecast(device: torch.device) -> Task:
    """A chaotic series 20 steps ahead, from 48."""
    series = mackey_glass(20_000, device).unsqueeze(1)

    def draw(split: Split, count: int) -> Batch:
        chosen = series[positions(len(series), split, 48 + 20, count, device)]
        return chosen[:48], chosen[-1]

    return Task(VARIANCE, 1e-2, regressor(1), draw)


def raw_forecast(device: torch.device) -> Task:
    """The same from values between about 0 and 255, as a sensor or an image gives them."""
    standard = forecast(device)

    def draw(split: Split, count: int) -> Batch:
        known, target = standard.draw(split, count)
        return 128 + 56 * known, target

    return replace(standard, draw=draw)


def roll_out(device: torch.device) -> Task:
    """The next value of two noisy sines, and then 30 more from the model's own."""

    def draw(split: Split, count: int) -> Batch:
        length = 48 if split == "train" else Roller.KNOWN + Roller.AHEAD
        times = torch.arange(length, device=device).view(-1, 1, 1)
        fast, slow = math.tau * torch.rand(2, count, 1, device=device)
        clean = torch.sin(math.tau / 12 * times + fast) + torch.sin(0.17 * times + slow) / 2
        seen = clean + 0.03 * torch.randn_like(clean)
        return (
            (seen[:-1], seen[1:])
            if split == "train"
            else (seen[: Roller.KNOWN], clean[Roller.KNOWN :])
        )

    def model(recurrent: Recurrent) -> nn.Module:
        return Roller(nn.Identity(), nn.Linear(32, 1), recurrent(1, 32), reads_h_n=False)

    return Task(DEVIATION, 5e-3, model, draw)


def add(device: torch.device) -> Task:
    """The sum of two marked numbers, one in each half of 50."""
    half = torch.arange(25, device=device).view(1, -1, 1, 1)

    def draw(split: Split, count: int) -> Batch:
        numbers = torch.rand(50, count, 1, device=device)
        marks = (half == torch.randint(25, (2, 1, count, 1), device=device)).flatten(0, 1).float()
        return torch.cat([numbers, marks], 2), (numbers * marks).sum(0)

    return Task(VARIANCE, 1e-2, regressor(2), draw)


def reverse(device: torch.device) -> Task:
    """Eight digits backwards, by an encoder and a decoder without attention."""

    def draw(split: Split, count: int) -> Batch:
        digits = torch.randint(10, (Reverser.DIGITS, count), device=device)
        return digits, digits.flip(0)

    return Task(ERRORS, 5e-3, Reverser, draw)


def running_sum(modulus: int, device: torch.device) -> Task:
    """The sum of the digits so far, modulo their base, at each of 32."""

    def draw(split: Split, count: int) -> Batch:
        digits = torch.randint(modulus, (32, count), device=device)
        return digits, digits.cumsum(0) % modulus

    return Task(ERRORS, 1e-2, symbol_reader(modulus, 16, 64, modulus), draw)


def shuffle(device: torch.device) -> Task:
    """Where a ball is under three cups, after each of 16 swaps. Their order matters."""
    signs = 1 - torch.arange(16, device=device).unsqueeze(1) % 2 * 2

    def draw(split: Split, count: int) -> Batch:
        # Swap s takes place p to s - p, so the places are an alternating sum.
        swaps = torch.randint(3, (16, count), device=device)
        return swaps, signs * (signs * swaps).cumsum(0) % 3

    return Task(ERRORS, 1e-2, symbol_reader(3, 16, 64, 3), draw)
