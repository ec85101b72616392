"""Trains many models on one task side by side, and scores them on held-out data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from tasks import Batch, Recurrent, Task
from timing import Call, time_eagerly

BATCH = 64
HELD_OUT = 8192
WARM_UP_STEPS = 3


@dataclass(frozen=True)
class Contender:
    layer: Recurrent
    autocast: bool = False
    """In bfloat16."""


class Run:
    """One model with its optimizer. Its rate stays at zero after its last step."""

    def __init__(
        self, task: Task, contender: Contender, seed: int, steps: int, device: torch.device
    ) -> None:
        torch.manual_seed(seed)
        self.task, self.steps = task, steps
        self.model = task.model(contender.layer).to(device)
        self.autocast = torch.autocast(
            device.type, torch.bfloat16, contender.autocast, cache_enabled=False
        )
        # A graph reads and writes fixed addresses, so all that changes lives in tensors.
        self.done, self.rate = (torch.zeros((), device=device) for _ in range(2))
        self.optimizer = task.recipe.optimizer(self.model.parameters(), self.rate)

    def step(self, batch: Batch) -> None:
        share = self.done / self.steps
        self.rate.copy_(self.task.rate * self.task.recipe.schedule(share) * (share < 1))
        self.done += 1
        self.optimizer.zero_grad()
        self.task.metric.loss(self._output(batch[0]), batch[1]).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), self.task.recipe.largest_norm)
        self.optimizer.step()

    @torch.no_grad()
    def score(self, batch: Batch) -> float:
        self.model.eval()
        score = self.task.metric.score(self._output(batch[0]), batch[1]).item()
        return score if math.isfinite(score) else math.inf

    def _output(self, input: Tensor) -> Tensor:
        with self.autocast:
            output: Tensor = self.model(input)
        return output.float()


class Learner:
    def __init__(self, task: Task, device: torch.device) -> None:
        self.task, self.device = task, device
        # No training run has a negative seed.
        torch.manual_seed(-1)
        self.held_out = task.draw("test", HELD_OUT)

    def train(self, plan: Sequence[tuple[Contender, int]], seeds: int) -> list[list[float]]:
        """Train each contender for its steps on the same batches. Return each seed's score."""
        runs = [
            [Run(self.task, own, seed, steps, self.device) for seed in range(seeds)]
            for own, steps in plan
        ]
        torch.manual_seed(0)
        self.task.restart()
        draw = partial(self.task.draw, "train", BATCH)
        step = together([run for own in runs for run in own], draw, self.device)
        for _ in range(max(steps for _, steps in plan) - WARM_UP_STEPS):
            step()
        return [[run.score(self.held_out) for run in own] for own in runs]

    def eager_step_seconds(self, contenders: dict[str, Contender]) -> dict[str, float]:
        """The wall time of a whole step in an ordinary training loop, with the models in turns."""

        def call(contender: Contender) -> Call:
            run = Run(self.task, contender, 0, 10**6, self.device)
            return lambda: run.step(self.task.draw("train", BATCH))

        calls = {name: call(contender) for name, contender in contenders.items()}
        times = time_eagerly(calls, self.device, samples=9, least_seconds=0.02)
        return {name: timing.median / 1e6 for name, timing in times.items()}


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
