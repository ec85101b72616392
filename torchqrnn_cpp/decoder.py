"""The decoder of the QRNN paper."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ._arguments import (
    Lengths,
    check_is_tensor,
    check_probabilities,
    check_sizes,
    checked_lengths,
    windows_per_layer,
)
from ._module import Module
from ._native import ops
from .state import QRNNState, check_stack_state, join_states, layer_history


class QRNNDecoder(Module):
    """A QRNN whose gates see an encoder's last cells, and whose last layer attends to its output.

    Args:
        memory_size: Features of the encoder's output.
        window: One size, or one per layer.
        dropout: Applied to the output of each layer but the last.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        memory_size: int,
        num_layers: int = 1,
        window: int | Sequence[int] = 2,
        dropout: float = 0,
        zoneout: float = 0,
        batch_first: bool = False,
    ) -> None:
        super().__init__()
        check_sizes(input_size=input_size, hidden_size=hidden_size)
        check_sizes(memory_size=memory_size, num_layers=num_layers)
        check_probabilities(dropout=dropout, zoneout=zoneout)
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.memory_size = memory_size
        self.num_layers = num_layers
        self.window = window
        self.dropout = dropout
        self.zoneout = zoneout
        self.batch_first = batch_first
        self._windows = windows_per_layer(window, num_layers)
        self._features = [input_size] + [hidden_size] * (num_layers - 1)
        self.linears = nn.ModuleList(
            nn.Linear(width * features, 3 * hidden_size)
            for width, features in zip(self._windows, self._features, strict=True)
        )
        self.conditions = nn.ModuleList(
            nn.Linear(memory_size, 3 * hidden_size, bias=False) for _ in range(num_layers)
        )
        # c · (P m) = (Pᵀ c) · m, and projecting the query costs less at each decoded step.
        self.query = (
            nn.Identity()
            if memory_size == hidden_size
            else nn.Linear(hidden_size, memory_size, bias=False)
        )
        self.from_context = nn.Linear(memory_size, hidden_size, bias=False)
        self.from_cell = nn.Linear(hidden_size, hidden_size, bias=False)

    def reset_parameters(self) -> None:
        for module in self.modules():
            if isinstance(module, nn.Linear):
                module.reset_parameters()

    def forward(
        self,
        input: Tensor,
        memory: Tensor,
        encoder_final: Tensor,
        state: QRNNState | None = None,
        *,
        memory_lengths: Lengths | None = None,
    ) -> tuple[Tensor, QRNNState]:
        """Return the output and the state with which decoding goes on.

        Args:
            input: (T, B, input_size).
            memory: The encoder's output, (S, B, memory_size).
            encoder_final: (L, B, memory_size), or a bidirectional (2L, B, memory_size / 2).
        """
        state = QRNNState() if state is None else state
        summaries = self._checked_summaries(input, memory, encoder_final, state)
        lengths = checked_lengths(memory_lengths, memory, self.batch_first, "memory_lengths")
        layout = (False, self.batch_first)
        states = []
        for layer, (linear, condition) in enumerate(
            zip(self.linears, self.conditions, strict=True)
        ):
            width = self._windows[layer]
            history = layer_history(state.history, layer, width, self._features[layer])
            history = None if history is None else history.to(input.dtype)
            gates = linear(ops.window.default(input, history, None, width, *layout))
            gates = gates + condition(summaries[layer]).unsqueeze(int(self.batch_first))
            history = ops._next_history.default(input, history, None, width, *layout)

            # The last layer's output gate comes after the attention.
            is_last = layer == self.num_layers - 1
            pooled = 2 if is_last else 3
            input, cell = ops.pool.default(
                gates[..., : pooled * self.hidden_size],
                None if state.cell is None else state.cell[layer],
                None, pooled, self.zoneout, self.training, *layout,
            )  # fmt: skip
            states.append(QRNNState(cell, ops._flatten_history.default(history)))
            if self.dropout and not is_last:
                input = nn.functional.dropout(input, self.dropout, self.training)

        context = ops._attend.default(self.query(input), memory, lengths, self.batch_first)
        output_gate = torch.sigmoid(gates[..., 2 * self.hidden_size :])
        return output_gate * (self.from_context(context) + self.from_cell(input)), join_states(
            states
        )

    def _checked_summaries(
        self, input: Tensor, memory: Tensor, encoder_final: Tensor, state: QRNNState
    ) -> Tensor:
        """Check every argument, and return `encoder_final` as (L, B, memory_size)."""
        check_is_tensor("input", input)
        check_is_tensor("memory", memory)
        check_is_tensor("encoder_final", encoder_final)
        if not isinstance(state, QRNNState):
            raise TypeError(f"state must be a QRNNState, got {type(state).__name__}")
        ops._check_sequence.default("input", input, self.input_size)
        weight = getattr(self.from_cell, "weight", None)
        summaries: Tensor = ops._decoder_summaries.default(
            input, memory, encoder_final, weight if isinstance(weight, Tensor) else None,
            self.num_layers, self.memory_size, self.batch_first,
        )  # fmt: skip
        sizes = zip(self._windows, self._features, strict=True)
        history_size = max([(width - 1) * features for width, features in sizes])
        batch = summaries.size(1)
        check_stack_state(state, self.num_layers, self.hidden_size, history_size, input, batch)
        return summaries
