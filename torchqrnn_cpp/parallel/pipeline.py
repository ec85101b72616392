"""A stack whose layers work on different devices at the same time."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from .._arguments import Lengths, check_sizes
from .._loop import State, check_call
from .._packing import data_of
from ..layer import QRNNLayer
from ..qrnn import QRNN, Batch, Cells, Hidden
from ..state import QRNNState, join_cells, join_states
from ._shards import Shards, even_ranges
from ._stage import Stage, cut_into_stages, moved


def _through(
    stages: list[Stage],
    piece: Any,
    states: list[State],
    lengths: Tensor | None,
    resets: Tensor | None,
) -> tuple[Any, list[State]]:
    new_states = []
    for stage, state in zip(stages, states, strict=True):
        piece, state = stage(piece, state, lengths, resets)
        new_states.append(state)
    return piece, new_states


class Pipeline(nn.Module):
    """Spread the layers of `qrnn` over `devices`, in place, and feed them `chunks` pieces.

    Pieces are cut along time, or along the batch if that is packed, or a layer is reversed or is no
    `QRNNLayer`. GPU work is asynchronous, so one device starts the next piece while another
    finishes the last. Results are on the last device.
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
        for stage in cut_into_stages(qrnn, self.layer_devices):
            for layer in stage.layers:
                layer.to(stage.device)

    @overload
    def forward(
        self,
        input: Batch,
        hidden: Cells = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Batch, Tensor]: ...

    @overload
    def forward(
        self,
        input: Batch,
        hidden: QRNNState,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Batch, QRNNState]: ...

    def forward(
        self,
        input: Batch,
        hidden: Hidden = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Batch, Tensor | QRNNState]:
        qrnn, first, last = self.module, self.devices[0], self.devices[-1]
        layers = qrnn.all_layers()
        input, given = moved(input, first), qrnn._as_state(moved(hidden, first))
        lengths, resets = check_call(qrnn, layers, input, given, lengths, resets)
        stages = cut_into_stages(qrnn, self.layer_devices)
        states: list[Any] = [stage.first_state(given, data_of(input).dtype) for stage in stages]

        causal = all(isinstance(layer, QRNNLayer) and not layer.reverse for layer in layers)
        cut = self._cut_time if causal and isinstance(input, Tensor) else self._cut_batch
        output, states = cut(stages, input, states, lengths, resets)
        if isinstance(given, QRNNState):
            return moved(output, last), join_states(moved(states, last))
        cells = [
            stage.last_cells(state, data_of(output).dtype)
            for stage, state in zip(stages, states, strict=True)
        ]
        return moved(output, last), join_cells(moved(cells, last))

    def _cut_time(
        self,
        stages: list[Stage],
        input: Any,
        states: list[Any],
        lengths: Tensor | None,
        resets: Tensor | None,
    ) -> tuple[Any, list[Any]]:
        dim = 1 if self.module.batch_first else 0
        spans = even_ranges(input.size(dim), self.chunks)
        outputs = []
        for span, piece in zip(spans, input.split([len(span) for span in spans], dim), strict=True):
            left = None if lengths is None else (lengths - span.start).clamp(0, len(span))
            flags = None if resets is None else resets.narrow(dim, span.start, len(span))
            output, states = _through(stages, piece, states, left, flags)
            outputs.append(output)
        return torch.cat(outputs, dim), states

    def _cut_batch(
        self,
        stages: list[Stage],
        input: Any,
        states: list[Any],
        lengths: Tensor | None,
        resets: Tensor | None,
    ) -> tuple[Any, list[Any]]:
        shards = Shards(input, self.module.batch_first, self.chunks)
        first = [self.devices[0]] * len(shards.ranges)
        named = {"input": input, "lengths": lengths, "resets": resets}
        arguments = [shards.split(name, value, True, first) for name, value in named.items()]
        results = []
        for span, piece, left, flags in zip(shards.ranges, *arguments, strict=True):
            rows = itemgetter((slice(None), slice(span.start, span.stop)))
            results.append(
                _through(stages, piece, _pytree.tree_map_only(Tensor, rows, states), left, flags)
            )
        outputs, pieces = zip(*results, strict=True)
        joined = _pytree.tree_map(lambda *parts: torch.cat(parts, 1), *pieces)
        return shards.join(outputs, stages[-1].device), joined
