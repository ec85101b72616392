"""One QRNN layer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ._arguments import (
    Lengths,
    check_is_cell,
    check_is_tensor,
    check_probabilities,
    check_sizes,
    checked_lengths,
)
from ._module import Module
from ._native import ops
from .state import QRNNState, check_stack_state, layer_history


def _plain_weight(linear: nn.Module) -> Tensor | None:
    """Return the weight if calling `linear` would do no more than multiply by it."""
    if (
        type(linear) is not nn.Linear
        or "forward" in linear.__dict__
        or linear._forward_pre_hooks
        or linear._forward_hooks
        or linear._backward_pre_hooks
        or linear._backward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_backward_pre_hooks
        or torch_module._global_backward_hooks
    ):
        return None
    weight = linear.weight
    # A tensor subclass, such as a quantized weight, knows F.linear but not our operator.
    if torch.compiler.is_exporting() or type(weight) in (nn.Parameter, Tensor):
        return weight
    return None


class QRNNLayer(Module):
    """A window over time, one linear map, and pooling.

    Args:
        input_size: Features of the input.
        hidden_size: Features of the output; `input_size` by default.
        save_prev_x: Keep the last inputs in `prevX` for the next call's window, until `reset`.
        zoneout: The chance that a unit keeps its state for a step in training.
        window: How many steps the linear map sees.
        output_gate: fo-pooling rather than f-pooling.
        use_cuda: Ignored: the tensors' device decides.
        input_gate: ifo-pooling.
        reverse: Run each sequence from its end to its start.
    """

    # Modules pickled by pytorch-qrnn lack these.
    input_gate = False
    batch_first = False
    reverse = False

    def __init__(
        self,
        input_size: int,
        hidden_size: int | None = None,
        save_prev_x: bool = False,
        zoneout: float = 0,
        window: int = 1,
        output_gate: bool = True,
        use_cuda: bool = True,
        *,
        input_gate: bool = False,
        bias: bool = True,
        batch_first: bool = False,
        reverse: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden_size = input_size if hidden_size is None else hidden_size
        check_sizes(input_size=input_size, hidden_size=hidden_size, window=window)
        check_probabilities(zoneout=zoneout)
        if input_gate and not output_gate:
            raise ValueError("input_gate=True (ifo-pooling) needs output_gate=True, got False")
        self.input_size = int(input_size)
        self.hidden_size = int(hidden_size)
        self.save_prev_x = save_prev_x
        self.zoneout = zoneout
        self.window = int(window)
        self.output_gate = output_gate
        self.use_cuda = use_cuda
        self.input_gate = input_gate
        self.batch_first = batch_first
        self.reverse = reverse
        # No buffer: DistributedDataParallel would overwrite it with rank 0's.
        self.prevX: Tensor | None = None
        self.linear: nn.Module = nn.Linear(
            self.window * self.input_size, self.gate_count * self.hidden_size, bias, device, dtype
        )

    @property
    def gate_count(self) -> int:
        return 4 if self.input_gate else 3 if self.output_gate else 2

    @property
    def history_size(self) -> int:
        return (self.window - 1) * self.input_size

    def reset(self) -> None:
        """Forget the saved history, as at the start of a new sequence."""
        self.prevX = None

    def reset_parameters(self) -> None:
        for module in self.linear.modules():
            if isinstance(module, nn.Linear):
                module.reset_parameters()

    def extra_repr(self) -> str:
        pooling = {2: "f", 3: "fo", 4: "ifo"}[self.gate_count]
        options = ("zoneout", "save_prev_x", "batch_first", "reverse")
        chosen = "".join(
            f", {name}={getattr(self, name)}" for name in options if getattr(self, name)
        )
        return f"{self.input_size}, {self.hidden_size}, window={self.window}, {pooling=!s}{chosen}"

    def forward(
        self,
        X: Tensor,
        hidden: Tensor | QRNNState | None = None,
        *,
        lengths: Lengths | None = None,
    ) -> tuple[Tensor, Any]:
        """Return the output and the last cell, (1, B, H).

        `hidden` is the first cell, (B, H) or (1, B, H). Given a `QRNNState`, the layer returns one
        and leaves `prevX` alone.
        """
        check_is_tensor("input", X)
        steps = checked_lengths(lengths, X, self.batch_first)
        if isinstance(hidden, QRNNState):
            return self._stream(X, hidden, steps)
        if hidden is not None:
            check_is_cell(hidden)
        history = None
        if self.window > 1:
            ops._check_sequence.default("input", X, self.input_size)
            self.check_saved_history(X.size(0 if self.batch_first else 1))
            history = None if self.prevX is None else self.prevX.to(X)
        output, cell = self._run(X, hidden, history, steps)
        if self.save_prev_x and self.window > 1:
            self.prevX = self._next_history(X, history, steps).detach()
        return output, cell if cell.dtype == output.dtype else cell.to(output.dtype)

    def check_saved_history(self, batch: int) -> None:
        """Raise unless a call with this many sequences can use and keep `prevX`."""
        if self.window == 1:
            return
        if self.save_prev_x and getattr(self, "_is_replica", False):
            raise RuntimeError(
                "A DataParallel replica cannot keep prevX for save_prev_x=True. Pass a QRNNState "
                "as hidden, as stream() does, or use DistributedDataParallel."
            )
        expected = (self.window - 1, batch, self.input_size)
        if self.prevX is not None and self.prevX.shape != expected:
            raise RuntimeError(
                f"The saved history prevX must have shape {list(expected)} for this input, got "
                f"{list(self.prevX.shape)}. Call reset() before changing the batch size."
            )

    def _stream(
        self, input: Tensor, state: QRNNState, lengths: Tensor | None
    ) -> tuple[Tensor, QRNNState]:
        linear = self.linear
        weight = _plain_weight(linear)
        if weight is not None:
            output, cell, history = ops._stream_layer.default(
                input, weight, linear.bias, *state, lengths, self.window, *self._pooling()
            )
            return output, QRNNState(cell, history)

        ops._check_sequence.default("input", input, self.input_size)
        batch = input.size(0 if self.batch_first else 1)
        check_stack_state(state, 1, self.hidden_size, self.history_size, input, batch)
        history = layer_history(state.history, 0, self.window, self.input_size)
        output, cell = self._run(input, state.cell, history, lengths)
        history = self._next_history(input, history, lengths)
        return output, QRNNState(cell, ops._flatten_history.default(history))

    def _pooling(self) -> tuple[int, float, bool, bool, bool]:
        return self.gate_count, self.zoneout, self.training, self.reverse, self.batch_first

    def _next_history(
        self, input: Tensor, history: Tensor | None, lengths: Tensor | None
    ) -> Tensor:
        latest: Tensor = ops._next_history.default(
            input, history, lengths, self.window, self.reverse, self.batch_first
        )
        return latest

    def _run(
        self, input: Tensor, cell: Tensor | None, history: Tensor | None, lengths: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        linear = self.linear
        weight = _plain_weight(linear)
        if weight is not None:
            output, last_cell = ops._layer.default(
                input, weight, linear.bias, cell, history, lengths, self.window, *self._pooling()
            )
            return output, last_cell

        ops._check_sequence.default("input", input, self.input_size)
        windows = input.transpose(0, 1) if self.batch_first else input
        if cell is not None:
            shape = (1, windows.size(1), self.hidden_size)[cell.dim() == 2 :]
            ops._check_state.default("hidden", cell, shape, input)
        if self.window > 1 or lengths is not None:
            history = None if history is None else history.to(input.dtype)
            windows = ops.window.default(windows, history, lengths, self.window, self.reverse)
        gates = linear(windows)
        gates = gates.transpose(0, 1) if self.batch_first else gates
        output, last_cell = ops.pool.default(gates, cell, lengths, *self._pooling())
        return output, last_cell
