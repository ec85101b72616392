"""Tasks on made-up data. Each shows an ability or a weakness that no real task here isolates."""

import math
from abc import abstractmethod
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from task_models import Reader, reader
from tasks import SPLITS, Batch, Predict, Recurrent, Split, Task, windows

HELD_OUT = 8192


class SyntheticTask(Task):
    """It is not tuned, since torch's layers solve some of these at any rate."""

    units, steps, batch_size = 64, 3000, 64
    rates, dropouts = (1e-2,), (0,)

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.device = device
        # No training run has a negative seed.
        torch.manual_seed(-1)
        self.held_out = {split: self.sample(split, HELD_OUT) for split in SPLITS[1:]}

    @abstractmethod
    def sample(self, split: Split, count: int) -> Batch: ...

    def draw(self) -> Batch:
        return self.sample("train", self.batch_size)


class Counting(SyntheticTask):
    """Give the sum of the digits so far, modulo their base, at each of 32."""

    metric = "error %"
    SYMBOLS = 5

    def sample(self, split: Split, count: int) -> Batch:
        digits = torch.randint(self.SYMBOLS, (32, count), device=self.device)
        return digits, digits.cumsum(0) % self.SYMBOLS

    def model(self, recurrent: Recurrent, units: int, dropout: float) -> nn.Module:
        embedding = nn.Embedding(self.SYMBOLS, 16)
        return reader(embedding, recurrent, (16, units, self.SYMBOLS), 1, dropout)

    def score(self, predict: Predict, split: Split) -> float:
        symbols, target = self.held_out[split]
        return 100 * predict(symbols).argmax(2).ne(target).float().mean().item()


class Shuffle(Counting):
    """Say where a ball is under three cups, after each of 16 swaps. Their order matters."""

    SYMBOLS = 3

    def sample(self, split: Split, count: int) -> Batch:
        # Swap s takes place p to s - p, so the places are an alternating sum.
        signs = 1 - torch.arange(16, device=self.device)[:, None] % 2 * 2
        swaps = torch.randint(self.SYMBOLS, (16, count), device=self.device)
        return swaps, signs * (signs * swaps).cumsum(0) % self.SYMBOLS


class Regression(SyntheticTask):
    """Its score is the root of the mean squared error, as a share of the target's deviation."""

    metric = "RMSE %"

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return mse_loss(output, target)

    def score(self, predict: Predict, split: Split) -> float:
        known, target = self.held_out[split]
        return 100 * (self.loss(predict(known), target) / target.var()).sqrt().item()


def mackey_glass(length: int) -> Tensor:
    """Return the chaotic series with a delay of 17, standardised, with 2% of noise."""
    delay, settling = 17, 1000
    values = [1.2] * (delay + 1)
    while len(values) < settling + length:
        delayed = values[-1 - delay]
        values.append(0.9 * values[-1] + 0.2 * delayed / (1 + delayed**10))
    series = torch.tensor(values[settling:])
    noise = torch.randn(length, generator=torch.Generator().manual_seed(0))
    return (series - series.mean()) / series.std() + 0.02 * noise


class RawInputs(Regression):
    """Predict a chaotic series from values between about 0 and 255, as a sensor gives them."""

    PAST, AHEAD = 48, 20

    def __init__(self, folder: Path, device: torch.device) -> None:
        parts = mackey_glass(22_000).to(device)[:, None].split([18_000, 2000, 2000])
        self.series = dict(zip(SPLITS, parts, strict=True))
        super().__init__(folder, device)

    def sample(self, split: Split, count: int) -> Batch:
        series, steps = self.series[split], self.PAST + self.AHEAD
        starts = torch.randint(len(series) - steps + 1, (count,), device=self.device)
        chosen = windows(series, starts, steps)
        return 128 + 56 * chosen[: self.PAST], chosen[-1]

    def model(self, recurrent: Recurrent, units: int, dropout: float) -> nn.Module:
        return reader(nn.Identity(), recurrent, (1, units, 1), 1, dropout, reads_h_n=True)


class Roller(Reader):
    """In training it predicts each next value. Otherwise it goes on from its own predictions."""

    KNOWN, AHEAD = 36, 30

    def forward(self, input: Tensor) -> Tensor:
        if self.training:
            return super().forward(input)
        for _ in range(self.AHEAD):
            input = torch.cat([input, super().forward(input)[-1:]])
        return input[self.KNOWN :]


class Rollout(Regression):
    """Learn the next value of two noisy sines, and then continue them from the model's own."""

    units, rates = 32, (5e-3,)

    def sample(self, split: Split, count: int) -> Batch:
        length = 48 if split == "train" else Roller.KNOWN + Roller.AHEAD
        times = torch.arange(length, device=self.device).view(-1, 1, 1)
        fast, slow = math.tau * torch.rand(2, count, 1, device=self.device)
        clean = torch.sin(math.tau / 12 * times + fast) + torch.sin(0.17 * times + slow) / 2
        seen = clean + 0.03 * torch.randn_like(clean)
        if split == "train":
            return seen[:-1], seen[1:]
        return seen[: Roller.KNOWN], clean[Roller.KNOWN :]

    def model(self, recurrent: Recurrent, units: int, dropout: float) -> nn.Module:
        return Roller(nn.Identity(), nn.Linear(units, 1), recurrent(1, units), reads_h_n=False)


SYNTHETIC_TASKS: dict[str, type[Task]] = {
    "counting": Counting,
    "shuffle": Shuffle,
    "raw-inputs": RawInputs,
    "rollout": Rollout,
}
