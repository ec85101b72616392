"""The call of `_run_stack`, the operator that holds the engine's loop over layers."""

import threading
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]
from torch.overrides import has_torch_function

from .native import extension, ops


class Layout(NamedTuple):
    """The arguments with which each `_sequence_*` operator ends: a checked SequenceLayout."""

    lengths: Tensor | None = None
    resets: Tensor | None = None
    tokens: Tensor | None = None
    bounds: Tensor | None = None
    batch_first: bool = False
    reverse: bool = False


class StackCall(NamedTuple):
    """The arguments of `_run_stack`, which csrc/ops/stack/stack.h explains."""

    input: Tensor
    lengths: Tensor | None
    resets: Tensor | None
    packing: list[Tensor] | None
    parameters: list[Tensor]
    names: str
    kinds: str
    windows: list[int]
    reversed: list[int]
    zoneouts: list[float]
    training: bool
    batch_first: bool
    form: str
    cell: Tensor | None = None
    last_output: Tensor | None = None
    history: Tensor | None = None
    saved_inputs: list[Tensor] | None = None
    bidirectional: bool = False
    dense: bool = False
    dropout: float = 0.0
    feeds_more: bool = False
    chunks: int = 0


def call_stack(call: StackCall) -> list[Tensor]:
    """Return the output and the parts of the state. TorchScript compiles this too."""
    if not is_scripting():
        # Only torch.ops, which is slower, shows a call to the compiler and to __torch_function__.
        arguments = (*call, *call.parameters, *(call.saved_inputs or ()))
        if not (torch.compiler.is_compiling() or has_torch_function(arguments)):
            return extension.run_stack(*call)
    results: list[Tensor] = ops._run_stack(*call)
    return results


def dropped(output: Tensor, dropout: float, training: bool) -> Tensor:
    """Apply the plain route's dropout between layers, with the mask that the engine would draw."""
    if not training or dropout == 0:
        return output
    kept = output.new_empty(output.shape, dtype=torch.bool).bernoulli_(1 - dropout)
    return output * kept * (1 / (1 - dropout) if dropout < 1 else 0.0)


class _CurrentPipeline(threading.local):
    """The `Pipeline` that this thread is calling. So it reaches its stack's `forward`, through
    hooks and subclasses.
    """

    module: nn.Module | None = None
    layer_devices: tuple[torch.device, ...] = ()
    chunks = 0


pipeline = _CurrentPipeline()


def chunks_of(module: nn.Module) -> int:
    """Return the pieces into which a Pipeline cuts this module's batch, or 0 without one."""
    return pipeline.chunks if pipeline.module is module else 0
