"""Trains one model on one task, and scores it on held-out data as it goes."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from streams import Split
from tasks import Recurrent, Task
from timing import Call, time_eagerly, wall_seconds

BATCH = 64
HELD_OUT: dict[Split, int] = {"valid": 4096, "test": 8192}
WARM_UP_STEPS = 3
POINTS_ON_A_CURVE = 12


@dataclass(frozen=True)
class Result:
    rate: float
    steps: int
    curve: list[float]
    """The validation score at even intervals, the last at the end."""
    test: float
    step_seconds: float
    """In this run, which on a GPU replays a graph."""


@dataclass(frozen=True)
class Replay:
    graph: torch.cuda.CUDAGraph
    step: Callable[[], None]
    """Holds the tensors whose addresses the graph uses."""

    def __call__(self) -> None:
        self.graph.replay()


class Learner:
    def __init__(self, task: Task, device: torch.device) -> None:
        self.task, self.device = task, device
        # No training run has a negative seed.
        torch.manual_seed(-1)
        self.held_out = {split: task.draw(split, count) for split, count in HELD_OUT.items()}

    def train(self, recurrent: Recurrent, rate: float, steps: int, seed: int) -> Result:
        torch.manual_seed(seed)
        model = self.task.model(recurrent).to(self.device)
        # The same batches for every model.
        torch.manual_seed(seed)
        step = self._warmed_up(self._step(model, rate, steps))
        timed, curve, seconds = steps - WARM_UP_STEPS, [], 0.0
        for point in range(POINTS_ON_A_CURVE):
            seconds += wall_seconds(step, len(range(point, timed, POINTS_ON_A_CURVE)), self.device)
            curve.append(self._score(model, "valid"))
        return Result(rate, steps, curve, self._score(model, "test"), seconds / timed)

    def eager_step_seconds(self, layers: dict[str, Recurrent]) -> dict[str, float]:
        """The wall time of a whole step in an ordinary training loop, with the models in turns."""
        calls: dict[str, Call] = {
            name: self._step(self.task.model(layer).to(self.device), self.task.rate, 10**6)
            for name, layer in layers.items()
        }
        times = time_eagerly(calls, self.device, samples=11, least_seconds=0.025)
        return {name: timing.median / 1e6 for name, timing in times.items()}

    def _step(self, model: nn.Module, rate: float, steps: int) -> Callable[[], None]:
        """Adam with clipped gradients. Its rate falls to zero over the last quarter."""
        left = torch.tensor(float(steps), device=self.device)
        current = torch.tensor(rate, device=self.device)
        optimizer = torch.optim.Adam(
            model.parameters(), current, fused=True, capturable=left.is_cuda
        )

        def step() -> None:
            torch.clamp(left * (4 * rate / steps), max=rate, out=current)
            left.sub_(1)
            input, target = self.task.draw("train", BATCH)
            optimizer.zero_grad()
            self.task.metric.loss(model(input), target).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()

        return step

    def _warmed_up(self, step: Callable[[], None]) -> Callable[[], None]:
        """On a GPU, a graph takes the same steps several times as fast."""
        for _ in range(WARM_UP_STEPS):
            step()
        if self.device.type != "cuda":
            return step
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            step()
        return Replay(graph, step)

    @torch.no_grad()
    def _score(self, model: nn.Module, split: Split) -> float:
        input, target = self.held_out[split]
        score = self.task.metric.score(model.eval()(input), target).item()
        model.train()
        return score if math.isfinite(score) else math.inf
