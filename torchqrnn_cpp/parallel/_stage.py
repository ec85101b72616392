"""Consecutive layers of a pipeline that run in one call, on one device."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree

from .._loop import State, run_layers
from .._native import ops
from .._packing import with_data
from ..layer import QRNNLayer
from ..qrnn import QRNN
from ..state import QRNNState, layer_history, state_of_rows


def moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, PackedSequence):
        return with_data(value, value.data.to(device))
    return _pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), value)


@dataclass
class Stage:
    qrnn: QRNN
    device: torch.device
    first_row: int
    layers: list[Any]
    feeds_more: bool = True

    def first_state(self, hidden: State, dtype: torch.dtype) -> State:
        """Return this stage's part. `prevX` goes into it, so that pieces can carry or split it."""
        rows = self.first_row, self.first_row + len(self.layers)
        if isinstance(hidden, QRNNState):
            state: State = state_of_rows(
                hidden, *rows, max(layer.history_size for layer in self.layers)
            )
        else:
            state = None if hidden is None else hidden[slice(*rows)]
            if isinstance(self.layers[0], QRNNLayer):
                state = QRNNState(state, self._saved_history(dtype))
        own: State = moved(state, self.device)
        return own

    def _saved_history(self, dtype: torch.dtype) -> Tensor | None:
        saved = [layer.prevX if layer.window > 1 else None for layer in self.layers]
        like = next((inputs for inputs in saved if inputs is not None), None)
        if like is None:
            return None
        rows = [
            like.new_zeros(1, like.size(1), layer.history_size)
            if inputs is None
            else ops._flatten_history.default(inputs.to(like.device))
            for layer, inputs in zip(self.layers, saved, strict=True)
        ]
        history: Tensor = ops._join_histories.default(rows)
        return history.to(dtype)

    def last_cells(self, state: Any, dtype: torch.dtype) -> Tensor:
        """Undo `first_state` for a caller who gave no `QRNNState`."""
        is_ours = isinstance(self.layers[0], QRNNLayer)
        for row, layer in enumerate(self.layers if is_ours else []):
            if layer.save_prev_x and layer.window > 1:
                layer.prevX = layer_history(
                    state.history.detach(), row, layer.window, layer.input_size
                )
        cells: Tensor = state.cell.to(dtype) if is_ours else state
        return cells

    def __call__(
        self, input: Any, state: State, lengths: Tensor | None, resets: Tensor | None
    ) -> tuple[Any, State]:
        return run_layers(
            self.qrnn, self.layers, moved(input, self.device), state, lengths, resets,
            checked=True, feeds_more=self.feeds_more,
        )  # fmt: skip


def cut_into_stages(qrnn: QRNN, layer_devices: list[torch.device]) -> list[Stage]:
    """A stage ends where the device changes. A layer that is no `QRNNLayer` is one by itself."""
    layers, directions = qrnn.all_layers(), 2 if qrnn.bidirectional else 1
    stages: list[Stage] = []
    for row, layer in enumerate(layers):
        device = layer_devices[row // directions]
        both_ours = isinstance(layer, QRNNLayer) and isinstance(layers[row - 1], QRNNLayer)
        if not stages or stages[-1].device != device or not (both_ours or row % directions):
            stages.append(Stage(qrnn, device, row, []))
        stages[-1].layers.append(layer)
    stages[-1].feeds_more = False
    return stages
