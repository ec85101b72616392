"""QRNN's calls in TorchScript. It calls each layer, so that any `linear` will do."""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._native import ops
from .._packing import with_data
from ..state import QRNNState, state_of_rows
from .base import Lengths, Scriptable, as_tensor


def _swapped(tensor: Tensor, swaps: bool) -> Tensor:
    return tensor.transpose(0, 1) if swaps else tensor


def _row(cells: Tensor | None, row: int) -> Tensor | None:
    return None if cells is None else cells[row]


def _check_rows(name: str, state: Tensor | None, rows: int) -> None:
    if state is not None and (state.dim() != 3 or state.size(0) != rows):
        raise RuntimeError(f"{name} must have 3 dimensions and {rows} rows, got {state.shape}")


class ScriptableQRNN(Scriptable):
    __constants__ = ["bidirectional", "dense"]  # noqa: RUF012

    def _overloads(self) -> dict[str, list[str]]:
        return {
            "forward": ["_forward", "_forward_packed", "_forward_with_state"],
            "stream": ["_stream"],
            "reset": ["_reset"],
        }

    @property
    def _compiles_overloads(self) -> None:
        self._forward  # noqa: B018
        self._forward_packed  # noqa: B018
        self._forward_with_state  # noqa: B018
        self._stream  # noqa: B018
        self._reset  # noqa: B018

    def _forward(
        self,
        input: Tensor,
        hidden: Tensor | None = None,
        lengths: Lengths = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        _check_rows("hidden", hidden, self.num_layers * (2 if self.bidirectional else 1))
        given, output, cells = as_tensor(lengths), input, []
        if self.bidirectional:
            for depth, (layer, back) in enumerate(zip(self.layers, self.reverse_layers)):  # noqa: B905
                input = self._next_input(depth, input, output)
                output, cell = layer(input, _row(hidden, 2 * depth), lengths=given, resets=resets)
                other, last = back(input, _row(hidden, 2 * depth + 1), lengths=given, resets=resets)
                output = torch.cat([output, other], 2)
                cells += [cell, last]
        else:
            for depth, layer in enumerate(self.layers):
                input = self._next_input(depth, input, output)
                swaps = bool(layer.batch_first) != bool(self.batch_first)
                flags = None if resets is None else _swapped(resets, swaps)
                output, cell = layer(
                    _swapped(input, swaps), _row(hidden, depth), lengths=given, resets=flags
                )
                output = _swapped(output, swaps)
                cells.append(cell)
        return output, torch.cat(cells)

    def _forward_packed(
        self, input: PackedSequence, hidden: Tensor | None = None
    ) -> tuple[PackedSequence, Tensor]:
        padded, lengths, rows = ops._unpack(
            input.data, input.batch_sizes, input.sorted_indices, bool(self.batch_first)
        )
        output, cells = self._forward(padded, hidden, lengths)
        return with_data(input, output.flatten(0, 1).index_select(0, rows)), cells

    def _forward_with_state(
        self,
        input: Tensor,
        hidden: QRNNState,
        lengths: Lengths = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, QRNNState]:
        if self.bidirectional:
            raise ValueError("A bidirectional stack takes no QRNNState: it needs whole sequences")
        _check_rows("state.cell", hidden.cell, self.num_layers)
        _check_rows("state.history", hidden.history, self.num_layers)
        widest, history = max([layer.history_size for layer in self.layers]), hidden.history
        if history is not None and history.size(2) != widest:
            raise RuntimeError(f"state.history must have {widest} columns, got {history.shape}")
        given, output, cells, histories = as_tensor(lengths), input, [], []
        for depth, layer in enumerate(self.layers):
            input = self._next_input(depth, input, output)
            swaps = bool(layer.batch_first) != bool(self.batch_first)
            flags = None if resets is None else _swapped(resets, swaps)
            own = state_of_rows(hidden, depth, depth + 1, layer.history_size)
            output, state = layer(_swapped(input, swaps), own, lengths=given, resets=flags)
            output, (cell, latest) = _swapped(output, swaps), state
            assert cell is not None
            assert latest is not None
            cells.append(cell)
            histories.append(latest)
        return output, QRNNState(torch.cat(cells), ops._join_histories(histories))

    def _stream(
        self,
        input: Tensor,
        state: QRNNState | None = None,
        lengths: Lengths = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, QRNNState]:
        given = QRNNState() if state is None else state
        return self._forward_with_state(input, given, lengths, resets)

    def _reset(self) -> None:
        for layer in self.layers:
            layer.reset()

    def _next_input(self, depth: int, input: Tensor, output: Tensor) -> Tensor:
        """From the last layer's input and output."""
        if depth == 0:
            return input
        output = nn.functional.dropout(output, float(self.dropout), self.training)
        return torch.cat([input, output], 2) if self.dense else output
