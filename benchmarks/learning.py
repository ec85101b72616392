"""Trains many models on one task side by side, and keeps the weights that validate best."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from tasks import Batch, Recurrent, Split, Task
from timing import Call, time_eagerly

WARM_UP_STEPS = 3
VALIDATIONS = 20


@dataclass(frozen=True)
class Setting:
    """All that a run is given, but for its seed."""

    layer: Recurrent
    units: int
    rate: float
    dropout: float
    steps: int
    bfloat16: bool = False
    checkpoint: Mapping[str, Tensor] = field(default_factory=dict)
    """The model starts from these weights, and from its seed's for all that are missing here."""


class Run:
    """One model with its optimizer. Its rate stays at zero after its last step."""

    def __init__(self, task: Task, setting: Setting, seed: int, device: torch.device) -> None:
        torch.manual_seed(seed)
        self.task, self.setting = task, setting
        self.model = task.model(setting.layer, setting.units, setting.dropout).to(device)
        self.model.load_state_dict(setting.checkpoint, strict=False)
        self.autocast = torch.autocast(
            device.type, torch.bfloat16, setting.bfloat16, cache_enabled=False
        )
        # A graph reads and writes fixed addresses, so all that changes lives in tensors.
        self.done, self.rate = (torch.zeros((), device=device) for _ in range(2))
        self.optimizer = task.optimizer(self.model.parameters(), self.rate)
        self.validated_steps = {
            max(setting.steps * (index + 1) // VALIDATIONS, WARM_UP_STEPS)
            for index in range(VALIDATIONS)
        }
        self.best_validation, self.best_weights = math.inf, self.model.state_dict()

    def step(self, batch: Batch) -> None:
        share = self.done / self.setting.steps
        self.rate.copy_(self.setting.rate * self.task.rate_factor(share) * (share < 1))
        self.done += 1
        self.optimizer.zero_grad()
        self.task.loss(self._output(batch[0]), batch[1]).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), self.task.largest_norm)
        self.optimizer.step()

    @torch.no_grad()
    def score(self, split: Split) -> float:
        self.model.eval()
        score = self.task.score(self._output, split)
        self.model.train()
        return score if math.isfinite(score) else math.inf

    def validate(self) -> None:
        if (score := self.score("valid")) < self.best_validation:
            self.best_validation, self.best_weights = score, copy.deepcopy(self.model.state_dict())

    def _output(self, input: Tensor) -> Tensor:
        with self.autocast:
            output: Tensor = self.model(input)
        return output.float()


def train(
    task: Task, settings: Sequence[Setting], seeds: int, device: torch.device
) -> list[list[Run]]:
    """Train each setting from each seed, on the same batches. A run ends with its best weights."""
    grouped = [[Run(task, own, seed, device) for seed in range(seeds)] for own in settings]
    runs = [run for group in grouped for run in group]
    torch.manual_seed(0)
    task.restart()
    step, last = together(runs, task.draw, device), max(own.steps for own in settings)
    for done in range(WARM_UP_STEPS, last + 1):
        for run in runs:
            if done in run.validated_steps:
                run.validate()
        if done < last:
            step()
    for run in runs:
        run.model.load_state_dict(run.best_weights)
    return grouped


def together(
    runs: Sequence[Run], draw: Callable[[], Batch], device: torch.device
) -> Callable[[], None]:
    """Warm the runs up, and return a function that trains each of them on one new batch.

    On a GPU that function replays a CUDA graph, in which each run has a stream of its own.
    """
    module = torch.get_device_module(device)
    streams = [module.Stream() for _ in runs]

    def step() -> None:
        batch, main = draw(), module.current_stream()
        for stream, run in zip(streams, runs, strict=True):
            stream.wait_stream(main)
            with module.stream(stream):
                run.step(batch)
        for stream in streams:
            main.wait_stream(stream)

    for _ in range(WARM_UP_STEPS):
        step()
    if device.type != "cuda":
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def eager_step_seconds(
    task: Task, settings: dict[str, Setting], device: torch.device
) -> dict[str, float]:
    """Return the wall time of a whole step in an ordinary training loop. The models take turns."""

    def step(run: Run) -> None:
        run.step(task.draw())

    calls: dict[str, Call] = {
        name: partial(step, Run(task, replace(setting, steps=10**6), 0, device))
        for name, setting in settings.items()
    }
    times = time_eagerly(calls, device, samples=9, least_seconds=0.02)
    return {name: timing.median / 1e6 for name, timing in times.items()}
