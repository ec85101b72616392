"""How a `Pipeline` reaches its stack, through the stack's hooks and its own `forward`."""

import threading
from typing import Any, NamedTuple

import torch
from torch import nn


class Placement(NamedTuple):
    module: nn.Module
    layer_devices: list[torch.device]
    chunks: int


class _Current(threading.local):
    placement: Placement | None = None


_current = _Current()


def placement_of(module: nn.Module) -> Placement | None:
    placement = _current.placement
    return placement if placement is not None and placement.module is module else None


def chunks_of(module: nn.Module) -> int:
    """As the stack operator takes them: 0 without a pipeline."""
    placement = placement_of(module)
    return 0 if placement is None else placement.chunks


def call_placed(placement: Placement, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    outer, _current.placement = _current.placement, placement
    try:
        return placement.module(*args, **kwargs)
    finally:
        _current.placement = outer
