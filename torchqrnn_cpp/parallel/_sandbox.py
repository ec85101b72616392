"""Run a module and leave no trace of it."""

import copy
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def sandbox(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Puts back random generators, gradients, and each submodule's mode, buffers and attributes."""
    with ExitStack() as undo:
        undo.enter_context(torch.no_grad())
        gpus = [device] if device.type == "cuda" else []
        undo.enter_context(torch.cuda.device(device if gpus else -1))
        undo.enter_context(torch.random.fork_rng(gpus))
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
        # The cache would hand the caller's run weights that were cast without a gradient.
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        for parameter in module.parameters():
            if parameter.is_leaf:
                undo.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
        for part in list(module.modules()):
            _lend_copies(part, undo)
        yield


def _lend_copies(module: nn.Module, undo: ExitStack) -> None:
    attributes = vars(module)
    undo.callback(attributes.update, dict(attributes))
    undo.callback(attributes.clear)
    attributes.update({name: _disposable(value) for name, value in attributes.items()})
    # A scripted module keeps these two elsewhere.
    undo.callback(setattr, module, "training", module.training)
    for name, buffer in list(module._buffers.items()):
        undo.callback(module._buffers.__setitem__, name, buffer)
        module._buffers[name] = _disposable(buffer)


def _disposable(value: Any) -> Any:
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        return value.clone()
    is_edited_in_place = isinstance(value, (list, dict, set, torch.Generator, random.Random))
    return copy.copy(value) if is_edited_in_place else value
