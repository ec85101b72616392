"""QRNN's calls in TorchScript. It calls each layer, so that any `linear` will do."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._native import ops
from .._packing import with_data
from .._stack import dropped
from ..state import QRNNState, state_of_rows
from .base import Lengths, Scriptable, as_tensor, check_rows


def _swapped(tensor: Tensor, swaps: bool) -> Tensor:
    return tensor.transpose(0, 1) if swaps else tensor


def _first(cells: Tensor | None) -> Tensor | None:
    return None if cells is None else cells[0]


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
        check_rows("hidden", hidden, self.num_layers * (2 if self.bidirectional else 1))
        output, cells, _ = self._call_layers(input, QRNNState(hidden), False, lengths, resets)
        return output, cells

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
        widest = max([layer.history_size for layer in self.layers])
        check_rows("state.cell", hidden.cell, self.num_layers)
        check_rows("state.history", hidden.history, self.num_layers, widest)
        output, cells, histories = self._call_layers(input, hidden, True, lengths, resets)
        return output, QRNNState(cells, ops._join_histories(histories))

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

    def _call_layers(
        self,
        input: Tensor,
        state: QRNNState,
        streams: bool,
        lengths: Lengths,
        resets: Tensor | None,
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return the output, the cells, and the histories if it `streams`."""
        cells: list[Tensor] = []
        given, output, histories = as_tensor(lengths), input, []
        for depth, layer in enumerate(self.layers):
            if depth > 0:
                output = dropped(output, float(self.dropout), self.training)
                input = torch.cat([input, output], 2) if self.dense else output
            swaps = bool(layer.batch_first) != bool(self.batch_first)
            steps, flags = (
                _swapped(input, swaps),
                None if resets is None else _swapped(resets, swaps),
            )
            own = state_of_rows(state, len(cells), len(cells) + 1, layer.history_size)
            if streams:
                output, (last, latest) = layer(steps, own, lengths=given, resets=flags)
                assert last is not None
                assert latest is not None
                cells.append(last)
                histories.append(latest)
            else:
                output, cell = layer(steps, _first(own.cell), lengths=given, resets=flags)
                cells.append(cell)
            output = _swapped(output, swaps)
            if self.bidirectional:
                # TorchScript indexes modules by literals alone.
                for index, back in enumerate(self.reverse_layers):
                    if index == depth:
                        own = state_of_rows(state, len(cells), len(cells) + 1, 0)
                        other, cell = back(input, _first(own.cell), lengths=given, resets=resets)
                        output = torch.cat([output, other], 2)
                        cells.append(cell)
        return output, torch.cat(cells), histories
