"""A grid of small stacks against torch's layer, called eagerly and replayed from a CUDA graph."""

import itertools
from collections.abc import Iterator

import torch

from cases import MODES, Case, check, make_call, precisions
from timing import Row, compare, time_eagerly, time_on_device

UNITS = (32, 64, 128, 256)
STEPS = (30, 200)
BATCHES = (16, 128)
LAYERS_AND_DIRECTIONS = ((1, 1), (2, 2), (3, 1))


def cases(kind: str) -> Iterator[Case]:
    for units, steps, batch, (layers, directions) in itertools.product(
        UNITS, STEPS, BATCHES, LAYERS_AND_DIRECTIONS
    ):
        name = f"({steps}, {batch}, {units}), {layers} x {directions}"
        yield Case(name, steps, batch, units, units, layers, 1, directions == 2, kind=kind)


def grid(kind: str, device: torch.device) -> Iterator[Row]:
    for case in cases(kind):
        module, rival, batch = case.module(device), case.rival(device), case.input(device)
        table = f"small stacks: speed-up over nn.{rival.mode}"
        for precision, autocast in precisions(device).items():
            check(module, batch, autocast)
            for mode in MODES:
                series = f"{precision} {mode}"
                ours, other = (make_call(own, batch, mode, autocast) for own in (module, rival))
                times = time_eagerly({"ours": ours, "rival": other}, device, 5)
                yield compare(f"{table}, eager", case.name, *times.values(), series=series)
                replayed = (time_on_device([call]) for call in (ours, other))
                yield compare(f"{table}, in a graph", case.name, *replayed, series=series)
