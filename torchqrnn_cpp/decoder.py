"""The decoder of the QRNN paper. It takes the plain route: each layer is three separate steps."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ._core import arguments, hooks
from ._core.hooks import call_linear
from ._core.module import Module
from ._core.native import ops
from ._core.stack import Layout, dropped
from .state import QRNNState, check_hidden_type, check_state, join_states, layer_history


class QRNNDecoder(Module):
    """A QRNN whose gates see an encoder's last cells, and whose last layer attends to its output.

    Args:
        input_size: I, the features of each step of the input.
        hidden_size: H, the features of each layer's cell and of the output.
        memory_size: M, the features of the encoder's output.
        num_layers: L, the layers in the stack.
        window: How many steps the gates see: one size, or one per layer.
        dropout: Applied to the output of each layer but the last.
        zoneout: The chance that a unit keeps its state for a step in training.
        batch_first: The input, the memory and the output have the batch first, and time second.

    Example:
        >>> memory, final = QRNN(10, 16, bidirectional=True)(torch.randn(7, 3, 10))
        >>> decoder = QRNNDecoder(8, 20, memory_size=32)
        >>> output, state = decoder(torch.randn(5, 3, 8), memory, final)
        >>> output.shape
        torch.Size([5, 3, 20])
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
        arguments.check_sizes(input_size=input_size, hidden_size=hidden_size)
        arguments.check_sizes(memory_size=memory_size, num_layers=num_layers)
        arguments.check_probabilities(dropout=dropout, zoneout=zoneout)
        arguments.warn_unless_flags(batch_first=batch_first)
        self.input_size = int(input_size)
        self.hidden_size = int(hidden_size)
        self.memory_size = int(memory_size)
        self.num_layers = int(num_layers)
        self.window = window
        self.dropout = float(dropout)
        self.zoneout = float(zoneout)
        self.batch_first = batch_first
        self._windows = arguments.windows_per_layer(window, num_layers)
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
        memory_lengths: arguments.Lengths | None = None,
    ) -> tuple[Tensor, QRNNState]:
        """Return the output, (T, B, H), and the state with which decoding goes on.

        Args:
            input: (T, B, I).
            memory: The encoder's output, (S, B, M).
            encoder_final: Its last cells, (L, B, M), or a bidirectional one's (2L, B, M / 2).
            state: What the call before returned. Zeros by default.
            memory_lengths: Optional (B,). The attention ignores the memory's later steps.
        """
        # Opacus needs the batch in one dimension of every Linear's input. The summaries have it in
        # dimension 0, so the sequences must have it there too.
        if not self.batch_first or hooks.per_example_batch_dim(self) == 1:
            hooks.refuse_per_example_hooks(self, "a QRNNDecoder, unless both have batch_first=True")
        if hooks.is_static_int8(self.from_cell):
            hooks.refuse_static_int8("QRNNDecoder")
        state = QRNNState() if state is None else state
        summaries = self._checked_summaries(input, memory, encoder_final, state)
        lengths = None
        if memory_lengths is not None:
            given = arguments.lengths_tensor(memory_lengths)
            lengths = ops._checked_lengths(given, memory, self.batch_first, "memory_lengths")

        layout, states = Layout(batch_first=self.batch_first), []
        for layer, width in enumerate(self._windows):
            input = dropped(input, self.dropout, self.training) if layer else input
            history = layer_history(state.history, layer, width, self._features[layer])
            latest = ops._sequence_history(input, history, width, *layout)
            earlier = None if history is None else history.to(input.dtype)
            gates = call_linear(
                self.linears[layer], ops._sequence_window(input, earlier, width, *layout)
            )
            condition = call_linear(self.conditions[layer], summaries[layer])
            gates = gates + condition.unsqueeze(int(self.batch_first))
            # The last layer's output gate comes after the attention, so its pooling has none.
            pooling = "fo" if layer + 1 < self.num_layers else "f"
            input, cell = ops._sequence_pool(
                gates if pooling == "fo" else gates[..., : 2 * self.hidden_size],
                None if state.cell is None else state.cell[layer],
                pooling, self.zoneout, self.training, *layout,
            )  # fmt: skip
            states.append(QRNNState(cell, ops._flatten_history(latest)))

        context = ops._attend(call_linear(self.query, input), memory, lengths, self.batch_first)
        mixed = call_linear(self.from_context, context) + call_linear(self.from_cell, input)
        return torch.sigmoid(gates[..., 2 * self.hidden_size :]) * mixed, join_states(states)

    def _checked_summaries(
        self, input: Tensor, memory: Tensor, encoder_final: Tensor, state: QRNNState
    ) -> Tensor:
        """Check every argument, and return `encoder_final` as (L, B, memory_size)."""
        arguments.check_is_tensor("input", input)
        arguments.check_is_tensor("memory", memory)
        arguments.check_is_tensor("encoder_final", encoder_final)
        if not isinstance(state, QRNNState):
            raise TypeError(f"state must be a QRNNState, got {type(state).__name__}")
        ops._check_sequence.default("input", input, self.input_size)
        weight = getattr(self.from_cell, "weight", None)
        is_plain_tensor = isinstance(weight, Tensor) and not hooks.is_expanded(weight)
        summaries: Tensor = ops._decoder_summaries.default(
            input, memory, encoder_final, weight if is_plain_tensor else None,
            self.num_layers, self.memory_size, self.batch_first,
        )  # fmt: skip
        sizes = zip(self._windows, self._features, strict=True)
        widest = max([(width - 1) * features for width, features in sizes])
        check_hidden_type(state)
        check_state(
            state, True, [self.num_layers, summaries.size(1), self.hidden_size], widest, input
        )
        return summaries
