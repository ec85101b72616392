"""A stack whose layers work on different devices at the same time."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree

from .._arguments import Lengths, check_sizes
from .._native import ops
from .._packing import with_data
from ..layer import QRNNLayer
from ..qrnn import QRNN, Hidden
from ..state import QRNNState, layer_history
from ._shards import even_ranges


def _moved(value: Any, device: torch.device) -> Any:
    return _pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), value)


def _explicit_state(layer: nn.Module, state: Any) -> Any:
    """Put `prevX` into the state, so that pieces can carry or split it."""
    if not isinstance(layer, QRNNLayer) or isinstance(state, QRNNState):
        return state
    history = None
    if layer.window > 1 and layer.prevX is not None:
        history = ops._flatten_history.default(layer.prevX)
    return QRNNState(None if state is None else state.unsqueeze(0), history)


def _implicit_state(layer: nn.Module, state: Any, dtype: torch.dtype) -> Any:
    """Undo `_explicit_state`."""
    if not isinstance(layer, QRNNLayer):
        return state
    if layer.save_prev_x and layer.window > 1:
        layer.prevX = layer_history(state.history.detach(), 0, layer.window, layer.input_size)
    return state.cell.to(dtype)


class Pipeline(nn.Module):
    """Spread the layers of `qrnn` over `devices`, in place, and feed them `chunks` pieces.

    Pieces are cut along time, or along the batch if a layer is reversed or is no `QRNNLayer`. GPU
    work is asynchronous, so one device starts the next piece while another finishes the last.
    Results are on the last device.
    """

    def __init__(
        self, qrnn: QRNN, devices: Sequence[torch.device | str | int], chunks: int = 4
    ) -> None:
        super().__init__()
        if not isinstance(qrnn, QRNN):
            raise TypeError(f"qrnn must be a QRNN, got {type(qrnn).__name__}")
        check_sizes(chunks=chunks)
        depth = len(qrnn.layers)
        if not devices:
            raise ValueError("devices must name at least one device, got none")
        # Allocating resolves "cuda" to an index, and fails on a bad device before anything moves.
        self.devices = [torch.empty(0, device=device).device for device in devices]
        self.module = qrnn
        self.chunks = chunks
        stages = zip(self.devices, even_ranges(depth, len(devices)), strict=False)
        self.layer_devices = [device for device, span in stages for _ in span]
        for layer, device in zip(qrnn.all_layers(), self._row_devices(), strict=True):
            layer.to(device)

    def _row_devices(self) -> list[torch.device]:
        directions = 2 if self.module.bidirectional else 1
        return [device for device in self.layer_devices for _ in range(directions)]

    def forward(
        self,
        input: Tensor | PackedSequence,
        hidden: Hidden = None,
        *,
        lengths: Lengths | None = None,
    ) -> tuple[Any, Any]:
        first = self.devices[0]
        if isinstance(input, PackedSequence):
            input = with_data(input, input.data.to(first))
        elif isinstance(input, Tensor):
            input = input.to(first)
        return self.module._forward_through(self._run, input, _moved(hidden, first), lengths)

    def _run(
        self, input: Tensor, given: list[Any], lengths: Tensor | None
    ) -> tuple[Tensor, list[Any]]:
        layers = self.module.all_layers()
        streaming = isinstance(given[0], QRNNState)
        ops._check_sequence.default(
            "input", input, getattr(layers[0], "input_size", input.size(-1))
        )
        states = []
        for layer, state, device in zip(layers, given, self._row_devices(), strict=True):
            if isinstance(layer, QRNNLayer) and not streaming:
                layer.check_saved_history(input.size(0 if self.module.batch_first else 1))
                layer.prevX = None if layer.prevX is None else layer.prevX.to(device, input.dtype)
            states.append(_moved(_explicit_state(layer, state), device))

        causal = all(isinstance(layer, QRNNLayer) and not layer.reverse for layer in layers)
        output, states = (self._cut_time if causal else self._cut_batch)(input, states, lengths)
        if not streaming:
            pairs = zip(layers, states, strict=True)
            states = [_implicit_state(layer, state, output.dtype) for layer, state in pairs]
        return output.to(self.devices[-1]), _moved(states, self.devices[-1])

    def _cut_time(
        self, input: Tensor, states: list[Any], lengths: Tensor | None
    ) -> tuple[Tensor, list[Any]]:
        dim = 1 if self.module.batch_first else 0
        spans = even_ranges(input.size(dim), self.chunks)
        outputs = []
        for span, piece in zip(spans, input.split([len(span) for span in spans], dim), strict=True):
            left = None if lengths is None else (lengths - span.start).clamp(0, len(span))
            output, states = self.module._run_layers(piece, states, left, self.layer_devices)
            outputs.append(output)
        return torch.cat(outputs, dim), states

    def _cut_batch(
        self, input: Tensor, states: list[Any], lengths: Tensor | None
    ) -> tuple[Tensor, list[Any]]:
        dim = 0 if self.module.batch_first else 1
        spans = even_ranges(input.size(dim), self.chunks)
        results = []
        for span, piece in zip(spans, input.split([len(span) for span in spans], dim), strict=True):
            rows = slice(span.start, span.stop)
            own = _pytree.tree_map_only(Tensor, itemgetter((..., rows, slice(None))), states)
            left = None if lengths is None else lengths[rows]
            results.append(self.module._run_layers(piece, own, left, self.layer_devices))
        outputs, pieces = zip(*results, strict=True)
        joined = _pytree.tree_map(lambda *parts: torch.cat(parts, -2), *pieces)
        return torch.cat(outputs, dim), joined
