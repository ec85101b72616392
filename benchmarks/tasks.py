"""What a task of the accuracy benchmark is: data in three splits, a model, and how to train it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

Split = Literal["train", "valid", "test"]
SPLITS: tuple[Split, ...] = ("train", "valid", "test")

#: Takes nn.LSTM's arguments.
Recurrent = Callable[..., nn.Module]
#: An input with time first, and its target.
Batch = tuple[Tensor, Tensor]
#: Runs a model in eval mode.
Predict = Callable[[Tensor], Tensor]


class Task(ABC):
    """A lower score is better.

    A training batch has a fixed shape and is drawn on the device, so that a CUDA graph can replay
    a step.
    """

    metric: str
    units: int
    steps: int
    batch_size: int
    #: Tuning tries each rate with each dropout.
    rates: tuple[float, ...] = (1e-3, 3e-3, 1e-2)
    dropouts: tuple[float, ...] = (0.1, 0.3, 0.5)
    largest_norm = 1.0

    @abstractmethod
    def __init__(self, folder: Path, device: torch.device) -> None: ...

    @abstractmethod
    def model(self, recurrent: Recurrent, units: int, dropout: float) -> nn.Module: ...

    @abstractmethod
    def draw(self) -> Batch:
        """Return a training batch."""

    @abstractmethod
    def score(self, predict: Predict, split: Split) -> float:
        """Return the score over the whole of a split."""

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(output.flatten(0, 1), target.flatten())

    def optimizer(self, parameters: Iterator[nn.Parameter], rate: Tensor) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, rate, fused=True, capturable=rate.is_cuda)

    def rate_factor(self, share_done: Tensor) -> Tensor:
        """The rate falls to zero over the last quarter of the steps."""
        return (4 * (1 - share_done)).clamp(max=1)

    def restart(self) -> None:  # noqa: B027
        """A task that draws its batches in order goes back to the first."""


def windows(series: Tensor, starts: Tensor, steps: int) -> Tensor:
    """Return `steps` consecutive rows from each start on, with time first."""
    return series[starts + torch.arange(steps, device=starts.device)[:, None]]
