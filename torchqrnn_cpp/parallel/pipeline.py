"""A stack whose layers work on different devices at the same time."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._arguments import Lengths, check_sizes
from .._native import extension
from .._packing import Batch, moved
from .._placement import Placement, call_placed
from .._rnn_base import RNNBase
from ..qrnn import QRNN


def _tensors_by_layer(stack: QRNN | RNNBase) -> list[list[Tensor]]:
    if isinstance(stack, QRNN):
        layers: list[list[Tensor]] = [[] for _ in stack.layers]
        for row, layer in enumerate(stack.all_layers()):
            layers[row // 2 if stack.bidirectional else row] += [
                *layer.parameters(),
                *layer.buffers(),
            ]
        return layers
    layers = [[] for _ in range(stack.num_layers)]
    named = (stack.named_parameters, stack.named_buffers)
    # Weight drop and parametrizations keep a weight's name within a longer one.
    for name, tensor in (pair for own in named for pair in own(remove_duplicate=False)):
        if index := re.search(r"(?:weight|bias)_(?:ih|hh|hr)_l(\d+)", name):
            layers[int(index[1])].append(tensor)
    return layers


def _spread(stack: QRNN | RNNBase, devices: list[torch.device]) -> list[torch.device]:
    """Move the layers, and return the device of each."""
    layers = _tensors_by_layer(stack)
    homes = [devices[stage] for stage in extension.stages_of(layers, len(devices))]
    if isinstance(stack, QRNN):
        for row, layer in enumerate(stack.all_layers()):
            layer.to(homes[row // 2 if stack.bidirectional else row])
        return homes
    targets = {
        id(moving): home
        for tensors, home in zip(layers, homes, strict=True)
        for tensor in tensors
        for moving in (tensor, tensor.grad)
    }
    stack._apply(lambda tensor: tensor.to(targets.get(id(tensor), tensor.device)))  # type: ignore[no-untyped-call]
    return homes


class Pipeline(nn.Module):
    """Spread the layers of `qrnn` over `devices`, in place, and feed them `chunks` pieces.

    Pieces are cut along time, or along the batch if that is packed or a layer is reversed. GPU work
    is asynchronous, so one device starts the next piece while another finishes the last. Layers
    that a user replaced or hooked get the batch whole. Results are on the last device.
    """

    def __init__(
        self,
        qrnn: QRNN | RNNBase,
        devices: Sequence[torch.device | str | int],
        chunks: int = 4,
    ) -> None:
        super().__init__()
        if not isinstance(qrnn, (QRNN, RNNBase)):
            raise TypeError(
                "qrnn must be a QuasiLSTM, a QuasiGRU, a QRNN or a DropInLSTM, "
                f"got {type(qrnn).__name__}"
            )
        check_sizes(chunks=chunks)
        if not devices:
            raise ValueError("devices must name at least one device, got none")
        # Allocating resolves "cuda" to an index, and fails on a bad device before anything moves.
        self.devices = [torch.empty(0, device=device).device for device in devices]
        self.module = qrnn
        self.chunks = chunks
        self.layer_devices = _spread(qrnn, self.devices)

    def forward(
        self,
        input: Batch,
        hidden: Any = None,
        *args: Any,
        lengths: Lengths | None = None,
        **kwargs: Any,
    ) -> tuple[Batch, Tensor | tuple[Tensor | None, ...]]:
        """Call the stack with these arguments."""
        # A subclass's forward gets only what was given.
        given = (input,) if hidden is None and not args else (input, hidden, *args)
        # Lengths stay where they are, so that those on the CPU can be read without a wait.
        given, kwargs = moved((given, kwargs), self.devices[0], keeps_integers=True)
        if lengths is not None:
            kwargs["lengths"] = lengths
        placement = Placement(self.module, self.layer_devices, self.chunks)
        results: tuple[Batch, Any] = moved(call_placed(placement, given, kwargs), self.devices[-1])
        return results
