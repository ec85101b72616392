"""A stack whose layers work on different devices at the same time."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.arguments import Batch, Lengths, check_sizes, moved
from .._core.native import extension
from .._core.stack import pipeline
from .._rnn.base import RNNBase
from ..qrnn import QRNN


def _homes(layers: list[list[Tensor]], devices: list[torch.device]) -> list[torch.device]:
    """Return the device of each layer, given its tensors."""
    return [devices[index] for index in extension.assign_layers(layers, len(devices))]


def _spread_qrnn(qrnn: QRNN, devices: list[torch.device]) -> list[torch.device]:
    layers, directions = qrnn.all_layers(), 2 if qrnn.bidirectional else 1
    levels = [
        nn.ModuleList(layers[row : row + directions]) for row in range(0, len(layers), directions)
    ]
    homes = _homes([[*level.parameters(), *level.buffers()] for level in levels], devices)
    for level, home in zip(levels, homes, strict=True):
        for layer in level:
            layer.to(home)
    return homes


def _spread_lstm(lstm: RNNBase, devices: list[torch.device]) -> list[torch.device]:
    layers: list[list[Tensor]] = [[] for _ in range(lstm.num_layers)]
    named = (
        *lstm.named_parameters(remove_duplicate=False),
        *lstm.named_buffers(remove_duplicate=False),
    )
    # Weight drop and parametrizations keep a weight's name within a longer one.
    for name, tensor in named:
        if index := re.search(r"(?:weight|bias)_(?:ih|hh|hr)_l(\d+)", name):
            layers[int(index[1])].append(tensor)
    homes = _homes(layers, devices)
    targets = {
        id(moving): home
        for tensors, home in zip(layers, homes, strict=True)
        for tensor in tensors
        for moving in (tensor, tensor.grad)
    }
    lstm._apply(lambda tensor: tensor.to(targets.get(id(tensor), tensor.device)))  # type: ignore[no-untyped-call]
    return homes


class Pipeline(nn.Module):
    """Spread the layers of `qrnn` over `devices`, in place, and feed them `chunks` pieces.

    Pieces are cut along time, or along the batch if that is packed or a layer is reversed. GPU work
    is asynchronous, so one device starts the next piece while another finishes the last. Layers
    that a user replaced or hooked get the batch whole. Results are on the last device.

    Args:
        qrnn: A `QuasiLSTM`, `QuasiGRU`, `QRNN` or `DropInLSTM`. The wrapper is called as it is.
        devices: Each gets an even share of the layers, in order.
        chunks: How many pieces a call is cut into.

    Example:
        >>> devices = list(range(torch.cuda.device_count())) or ["cpu"]
        >>> pipeline = parallel.Pipeline(QuasiLSTM(10, 20, num_layers=4), devices)
        >>> output, (h_n, c_n) = pipeline(torch.randn(100, 3, 10))
        >>> output.shape
        torch.Size([100, 3, 20])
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
        if isinstance(qrnn, QRNN):
            self.layer_devices = _spread_qrnn(qrnn, self.devices)
        else:
            self.layer_devices = _spread_lstm(qrnn, self.devices)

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
        outer = pipeline.module, pipeline.layer_devices, pipeline.chunks
        pipeline.module, pipeline.layer_devices = self.module, tuple(self.layer_devices)
        pipeline.chunks = self.chunks
        try:
            results: tuple[Batch, Any] = moved(self.module(*given, **kwargs), self.devices[-1])
        finally:
            pipeline.module, pipeline.layer_devices, pipeline.chunks = outer
        return results
