"""A stack of QRNN layers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ._arguments import (
    CheckedLengths,
    Lengths,
    check_is_cell,
    check_is_tensor,
    check_probabilities,
    check_sizes,
    checked_lengths,
    windows_per_layer,
)
from ._module import Module
from ._native import ops
from ._packing import unpack
from .layer import QRNNLayer
from .state import QRNNState, check_stack_state, join_cells, join_states

Hidden = Tensor | QRNNState | list[Tensor] | None

#: Takes the input, one state per layer and the lengths; returns the output and the new states.
LayerRunner = Callable[[Tensor, list[Any], Tensor | None], tuple[Tensor, list[Any]]]


def _is_one_cell_per_layer(cells: list[Tensor], layers: int) -> bool:
    """pytorch-qrnn only ever indexed its state, so its programs may pass such a list."""
    return len(cells) == layers and all(cell.dim() == 2 or len(cell) == 1 for cell in cells)


class QRNN(Module):
    """A stack of `QRNNLayer`.

    Args:
        dropout: Applied to the output of each layer but the last.
        bidirectional: Add a reversed layer at each depth, and join the two outputs.
        layers: Layers to use in place of new ones, each called as ``layer(input, hidden)``.
        dense: Feed each layer the input and the outputs of all earlier layers.
        layer_options: Passed to each `QRNNLayer`. `window` may also be one size per layer.
    """

    # Modules pickled by pytorch-qrnn lack this.
    dense = False

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0,
        bidirectional: bool = False,
        layers: Iterable[nn.Module] | None = None,
        *,
        dense: bool = False,
        **layer_options: Any,
    ) -> None:
        super().__init__()
        check_sizes(input_size=input_size, hidden_size=hidden_size, num_layers=num_layers)
        check_probabilities(dropout=dropout)
        custom = [] if layers is None else list(layers)
        if bidirectional and (custom or layer_options.get("reverse")):
            raise ValueError(
                "bidirectional=True makes its own layers: leave out layers and reverse"
            )
        sizes = sorted({layer.hidden_size for layer in custom if isinstance(layer, QRNNLayer)})
        if len(sizes) > 1:
            raise ValueError(f"layers must share one hidden_size, as c_n stacks them, got {sizes}")
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.num_layers = len(custom) or num_layers
        self.bias = bias
        self.batch_first = batch_first
        self.dropout = dropout
        self.bidirectional = bidirectional
        self.dense = dense
        self.layers = nn.ModuleList(custom or self._new_layers(**layer_options))
        if bidirectional:
            # The previous call's inputs do not come before a reversed layer's first step.
            layer_options.update(reverse=True, save_prev_x=False)
            self.reverse_layers = nn.ModuleList(self._new_layers(**layer_options))

    def _new_layers(self, window: int | Sequence[int] = 1, **options: Any) -> list[nn.Module]:
        options.update(bias=self.bias, batch_first=self.batch_first)
        layers: list[nn.Module] = []
        features = self.input_size
        for width in windows_per_layer(window, self.num_layers):
            layers.append(QRNNLayer(features, self.hidden_size, window=width, **options))
            features = self.hidden_size * (1 + self.bidirectional) + features * self.dense
        return layers

    def all_layers(self) -> list[Any]:
        """Return the layers in the order of the rows of `c_n`."""
        if not self.bidirectional:
            return list(self.layers)
        pairs = zip(self.layers, self.reverse_layers, strict=True)
        return [layer for pair in pairs for layer in pair]

    def reset(self) -> None:
        """Forget each layer's saved history, as at the start of a new sequence."""
        for layer in self.all_layers():
            if hasattr(layer, "reset"):
                layer.reset()

    def reset_parameters(self) -> None:
        for layer in (*self.layers, *(self.reverse_layers if self.bidirectional else ())):
            if hasattr(layer, "reset_parameters"):
                layer.reset_parameters()

    def flatten_parameters(self) -> None:
        """Do nothing: only cuDNN needs this."""

    def forward(
        self,
        input: Tensor | PackedSequence,
        hidden: Hidden = None,
        *,
        lengths: Lengths | None = None,
    ) -> tuple[Any, Any]:
        """Return the last layer's output and every layer's last cell, (L * D, B, H).

        Given a `QRNNState` as `hidden`, the stack returns one and leaves `prevX` alone.
        """
        return self._forward_through(self._run_layers, input, hidden, lengths)

    def stream(
        self,
        input: Tensor | PackedSequence,
        state: QRNNState | None = None,
        *,
        lengths: Lengths | None = None,
    ) -> tuple[Any, QRNNState]:
        """Run one piece of a sequence, and return the state that the next piece needs."""
        if state is not None and not isinstance(state, QRNNState):
            raise TypeError(f"state must be a QRNNState, got {type(state).__name__}")
        output, state = self(input, QRNNState() if state is None else state, lengths=lengths)
        return output, state

    def _forward_through(
        self,
        run_layers: LayerRunner,
        input: Tensor | PackedSequence,
        hidden: Hidden,
        lengths: Lengths | None,
    ) -> tuple[Any, Any]:
        if isinstance(input, PackedSequence):
            if lengths is not None:
                raise ValueError("lengths must be None with a PackedSequence, which has its own")
            batch = unpack(input, self.batch_first)
            output, state = self._forward_through(
                run_layers, batch.padded, hidden, CheckedLengths(batch.lengths)
            )
            return batch.repack(output), state

        check_is_tensor("input", input)
        layers = self.all_layers()
        steps = checked_lengths(lengths, input, self.batch_first)
        output, states = run_layers(input, self._layer_states(layers, input, hidden), steps)
        return output, join_states(states) if isinstance(hidden, QRNNState) else join_cells(states)

    def _layer_states(self, layers: list[Any], input: Tensor, hidden: Hidden) -> list[Any]:
        """Check, before any layer runs, all that a later one could refuse. Then split the state."""
        streaming = isinstance(hidden, QRNNState)
        if streaming and self.bidirectional:
            raise ValueError("A bidirectional stack takes no QRNNState: it needs whole sequences")
        if streaming and not all(hasattr(layer, "history_size") for layer in layers):
            raise TypeError("A QRNNState needs every one of layers to be a QRNNLayer")
        if len(layers) == 1 and (streaming or hidden is None):
            return [hidden]
        ops._check_sequence.default(
            "input", input, getattr(layers[0], "input_size", self.input_size)
        )
        batch = input.size(0 if self.batch_first else 1)
        units = getattr(layers[-1], "hidden_size", self.hidden_size)

        if isinstance(hidden, QRNNState):
            sizes = [layer.history_size for layer in layers]
            check_stack_state(hidden, len(layers), units, max(sizes), input, batch)
            cell, history = hidden
            return [
                QRNNState(
                    None if cell is None else cell[row : row + 1],
                    None if history is None or size == 0 else history[row : row + 1, :, :size],
                )
                for row, size in enumerate(sizes)
            ]

        for layer in layers:
            if isinstance(layer, QRNNLayer):
                layer.check_saved_history(batch)
        if hidden is None:
            return [None] * len(layers)
        if isinstance(hidden, list) and _is_one_cell_per_layer(hidden, len(layers)):
            hidden = join_cells(hidden)
        check_is_cell(hidden)
        ops._check_state.default("hidden", hidden, (len(layers), batch, units), input)
        return [hidden[row] for row in range(len(layers))]

    def _run_layers(
        self,
        features: Tensor,
        states: list[Any],
        lengths: Tensor | None,
        devices: Sequence[torch.device] | None = None,
    ) -> tuple[Tensor, list[Any]]:
        layers = self.all_layers()
        directions = 2 if self.bidirectional else 1
        new_states = []
        for depth, first in enumerate(range(0, len(layers), directions)):
            if devices is not None:
                features = features.to(devices[depth])
                lengths = None if lengths is None else lengths.to(devices[depth])
            outputs = []
            for row in range(first, first + directions):
                output, state = self._call_layer(layers[row], features, states[row], lengths)
                outputs.append(output)
                new_states.append(state)
            output = torch.cat(outputs, 2) if self.bidirectional else outputs[0]
            if first + directions < len(layers):
                if self.dropout:
                    output = nn.functional.dropout(output, self.dropout, self.training)
                features = torch.cat([features, output], 2) if self.dense else output
        return output, new_states

    def _call_layer(
        self, layer: Any, input: Tensor, state: Any, lengths: Tensor | None
    ) -> tuple[Tensor, Any]:
        transposed = getattr(layer, "batch_first", False) != self.batch_first
        input = input.transpose(0, 1) if transposed else input
        if lengths is None:
            output, state = layer(input, state)
        else:
            ours = type(layer).forward is QRNNLayer.forward
            output, state = layer(
                input, state, lengths=CheckedLengths(lengths) if ours else lengths
            )
        return output.transpose(0, 1) if transposed else output, state
