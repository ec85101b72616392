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
    warn_unless_flags,
    windows_per_layer,
)
from ._module import Module
from ._native import ops
from ._plain import are_products, call_linear, names_of, parameters_of
from ._stack import Layout, StackCall, call_stack, dropped
from ._tools import (
    is_expanded,
    is_static_int8,
    per_example_batch_dim,
    refuse_per_example_hooks,
    refuse_static_int8,
)
from .state import QRNNState, check_stack_state, join_states, layer_history, state_of_rows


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
        warn_unless_flags(batch_first=batch_first)
        self.input_size = int(input_size)
        self.hidden_size = int(hidden_size)
        self.memory_size = int(memory_size)
        self.num_layers = int(num_layers)
        self.window = window
        self.dropout = float(dropout)
        self.zoneout = float(zoneout)
        self.batch_first = batch_first
        self._windows = windows_per_layer(window, num_layers)
        self._features = [self.input_size] + [self.hidden_size] * (num_layers - 1)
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

    def extra_repr(self) -> str:
        chosen = self._chosen_options(
            {"window": 2, "dropout": 0, "zoneout": 0, "batch_first": False}
        )
        return f"{self.input_size}, {self.hidden_size}, {self.memory_size}{chosen}"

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
        # Its maps get sequences in its own layout, and summaries with the batch first.
        if not self.batch_first or per_example_batch_dim(self) == 1:
            refuse_per_example_hooks(self, "a QRNNDecoder, unless both have batch_first=True")
        if is_static_int8(self.from_cell):
            refuse_static_int8("QRNNDecoder")
        state = QRNNState() if state is None else state
        summaries = self._checked_summaries(input, memory, encoder_final, state)
        lengths = checked_lengths(memory_lengths, memory, self.batch_first, "memory_lengths")
        conditions = [
            call_linear(condition, summary)
            for condition, summary in zip(self.conditions, summaries.unbind(), strict=True)
        ]
        *lower, _ = self.linears
        states = []
        if lower and are_products(lower):
            input, lower_state = self._run_lower_layers(input, conditions[:-1], state)
            states.append(lower_state)
        else:
            for layer in range(len(lower)):
                input, own_state, _ = self._call_linear(
                    layer, "fo", input, conditions[layer], state
                )
                input = dropped(input, self.dropout, self.training)
                states.append(own_state)

        # The last layer's output gate comes after the attention.
        cells, last_state, gates = self._call_linear(len(lower), "f", input, conditions[-1], state)
        query = call_linear(self.query, cells)
        context = ops._attend.default(query, memory, lengths, self.batch_first)
        output_gate = torch.sigmoid(gates[..., 2 * self.hidden_size :])
        mixed = call_linear(self.from_context, context) + call_linear(self.from_cell, cells)
        return output_gate * mixed, join_states([*states, last_state])

    def _run_lower_layers(
        self, input: Tensor, conditions: list[Tensor], state: QRNNState
    ) -> tuple[Tensor, QRNNState]:
        """They are an ordinary stack. Return the last layer's input, and their state."""
        depth = len(conditions)
        cell, history = state_of_rows(state, 0, depth, self._history_size(depth))
        parameters = []
        for linear, condition in zip(self.linears, conditions, strict=False):
            own = parameters_of(linear)
            parameters += [*own, condition]
        call = StackCall(
            input, None, None, None, parameters, f"{names_of(own, 1)} condition", "fo",
            self._windows[:depth], [0], [self.zoneout], self.training, self.batch_first,
            "with_history", cell, None, history, dropout=self.dropout, feeds_more=True,
        )  # fmt: skip
        output, *new_state = call_stack(call)
        return output, QRNNState(*new_state)

    def _call_linear(
        self, layer: int, pooling: str, input: Tensor, condition: Tensor, state: QRNNState
    ) -> tuple[Tensor, QRNNState, Tensor]:
        """One layer's three steps apart. Return its output, its state and its gates."""
        layout, width = Layout(batch_first=self.batch_first), self._windows[layer]
        history = layer_history(state.history, layer, width, self._features[layer])
        earlier = None if history is None else history.to(input.dtype)
        windows = ops._sequence_window.default(input, earlier, width, *layout)
        gates = call_linear(self.linears[layer], windows)
        gates = gates + condition.unsqueeze(int(self.batch_first))
        output, cell = ops._sequence_pool.default(
            gates[..., : 2 * self.hidden_size] if pooling == "f" else gates,
            None if state.cell is None else state.cell[layer],
            pooling, self.zoneout, self.training, *layout,
        )  # fmt: skip
        latest = ops._sequence_history.default(input, history, width, *layout)
        return output, QRNNState(cell, ops._flatten_history.default(latest)), gates

    def _history_size(self, depth: int) -> int:
        """Of the first layers."""
        return max([(self._windows[layer] - 1) * self._features[layer] for layer in range(depth)])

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
        is_plain_tensor = isinstance(weight, Tensor) and not is_expanded(weight)
        summaries: Tensor = ops._decoder_summaries.default(
            input, memory, encoder_final, weight if is_plain_tensor else None,
            self.num_layers, self.memory_size, self.batch_first,
        )  # fmt: skip
        history_size = self._history_size(self.num_layers)
        batch = summaries.size(1)
        check_stack_state(state, self.num_layers, self.hidden_size, history_size, input, batch)
        return summaries
