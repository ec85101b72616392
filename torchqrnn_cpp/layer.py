"""One QRNN layer."""

import warnings
from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from ._arguments import (
    Lengths,
    batch_size,
    check_is_cell,
    check_is_tensor,
    check_probabilities,
    check_sizes,
    is_being_recorded,
    lengths_tensor,
    warn_unless_flags,
)
from ._fx import record_forward
from ._native import ops
from ._plain import plain_parameters
from ._scripting.layer import ScriptableLayer
from ._stack import Layout, run_together
from .state import QRNNState, check_stack_state, layer_history, named_again

_NO_BACKWARD = -1


def _running_backward() -> int:
    """The number of the backward pass inside which this call runs, as a recomputation does."""
    return _NO_BACKWARD if torch.compiler.is_compiling() else torch._C._current_graph_task_id()


class QRNNLayer(ScriptableLayer):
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

    # The backward pass during which `prevX` was last set.
    _history_set_in = _NO_BACKWARD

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
        warn_unless_flags(save_prev_x=save_prev_x, output_gate=output_gate)
        if input_gate and not output_gate:
            raise ValueError("input_gate=True (ifo-pooling) needs output_gate=True, got False")
        self.input_size = int(input_size)
        self.hidden_size = int(hidden_size)
        self.save_prev_x = save_prev_x
        self.zoneout = float(zoneout)
        self.window = int(window)
        self.output_gate = output_gate
        self.use_cuda = use_cuda
        self.input_gate = input_gate
        self.batch_first = batch_first
        self.reverse = reverse
        self.prevX = None
        self.linear: nn.Module = nn.Linear(
            self.window * self.input_size, self.gate_count * self.hidden_size, bias, device, dtype
        )

    @property
    def gate_count(self) -> int:
        return 4 if self.input_gate else 3 if self.output_gate else 2

    @property
    def _pooling(self) -> str:
        return "ifo" if self.input_gate else "fo" if self.output_gate else "f"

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
        pooling = self._pooling
        flags = dict.fromkeys(("zoneout", "save_prev_x", "batch_first", "reverse"), False)
        chosen = self._chosen_options(flags)
        return f"{self.input_size}, {self.hidden_size}, window={self.window}, {pooling=!s}{chosen}"

    @overload
    def forward(
        self,
        X: Tensor,
        hidden: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]: ...

    @overload
    def forward(
        self,
        X: Tensor,
        hidden: QRNNState,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, QRNNState]: ...

    def forward(
        self,
        X: Tensor,
        hidden: Tensor | QRNNState | None = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | QRNNState]:
        """Return the output and the last cell, (1, B, H).

        `hidden` is the first cell, (B, H) or (1, B, H). Given a `QRNNState`, the layer returns one
        and leaves `prevX` alone. `resets` is a bool per step, true where a new sequence starts.
        """
        if isinstance(X, Proxy):
            return record_forward(self, X, hidden, lengths=lengths, resets=resets)
        check_is_tensor("input", X)
        hidden = named_again(hidden)
        parameters = plain_parameters([self.linear])
        if parameters is None:
            return self._call_linear(X, hidden, lengths, resets)
        return run_together(
            [self], parameters, X, hidden, lengths, resets, "layer",
            training=self.training, batch_first=self.batch_first,
        )  # fmt: skip

    def check_saved_history(self, batch: int) -> None:
        """Raise unless a call with this many sequences can use and keep `prevX`."""
        if self.window == 1:
            return
        if self.save_prev_x and getattr(self, "_is_replica", False):
            raise RuntimeError(
                "A DataParallel replica cannot keep prevX for save_prev_x=True. Pass a QRNNState "
                "as hidden, as stream() does, or use DistributedDataParallel."
            )
        if self.save_prev_x and _running_backward() not in (_NO_BACKWARD, self._history_set_in):
            raise RuntimeError(
                "Activation checkpointing runs this layer again, but save_prev_x=True has replaced "
                "the history that it first saw. Pass a QRNNState as hidden, as stream() does."
            )
        if (self.save_prev_x or self.prevX is not None) and is_being_recorded():
            warnings.warn(
                "An exported or traced layer keeps no prevX: every call starts from the history "
                "that it has now. Pass a QRNNState as hidden, as stream() does.",
                stacklevel=2,
            )
        expected = (self.window - 1, batch, self.input_size)
        if self.prevX is not None and self.prevX.shape != expected:
            raise RuntimeError(
                f"The saved history prevX must have shape {list(expected)} for this input, got "
                f"{list(self.prevX.shape)}. Call reset() before changing the batch size."
            )

    def __setattr__(self, name: str, value: Any) -> None:
        # A checkpointed function that resets or restores the history itself is right.
        if name == "prevX" and _running_backward() != self._history_set_in:
            self._history_set_in = _running_backward()
        super().__setattr__(name, value)

    def _call_linear(
        self,
        input: Tensor,
        hidden: Tensor | QRNNState | None,
        lengths: Lengths | None,
        resets: Tensor | None,
    ) -> tuple[Tensor, Tensor | QRNNState]:
        """For a `linear` that a user replaced or hooked."""
        cell, history = self._checked_state(input, hidden)
        if resets is not None:
            check_is_tensor("resets", resets)
        given = None if lengths is None else lengths_tensor(lengths)
        keeps = isinstance(hidden, QRNNState) or (self.save_prev_x and self.window > 1)
        output, last_cell, *latest = self._three_steps(input, cell, history, keeps, given, resets)
        if isinstance(hidden, QRNNState):
            return output, QRNNState(last_cell, ops._flatten_history.default(*latest))
        if latest:
            self.prevX = latest[0].detach()
        return output, last_cell.to(output.dtype)

    def _three_steps(
        self,
        input: Tensor,
        cell: Tensor | None,
        history: Tensor | None,
        keeps_history: bool,
        lengths: Tensor | None,
        resets: Tensor | None,
    ) -> list[Tensor]:
        """Return the output, the last cell and, if asked, the next history. It is TorchScript."""
        batch_first, reverse = bool(self.batch_first), bool(self.reverse)
        if history is not None:
            history = history.to(input)
        if lengths is not None:
            lengths = ops._checked_lengths(lengths, input, batch_first, "lengths")
        if resets is not None:
            resets = ops._checked_resets(resets, input)
        layout = Layout(lengths, resets, batch_first=batch_first, reverse=reverse)

        windows = input.transpose(0, 1) if batch_first else input
        if self.window > 1 or lengths is not None:
            flags = resets.t() if resets is not None and batch_first else resets
            time_first = Layout(lengths, flags, reverse=reverse)
            windows = ops._sequence_window(windows, history, self.window, *time_first)
        gates = self.linear(windows)
        gates = gates.transpose(0, 1) if batch_first else gates
        output, last_cell = ops._sequence_pool(
            gates, cell, self._pooling, float(self.zoneout), self.training, *layout
        )
        if keeps_history:
            return [output, last_cell, ops._sequence_history(input, history, self.window, *layout)]
        return [output, last_cell]

    def _checked_state(
        self, input: Tensor, hidden: Tensor | QRNNState | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return the first cell and the (k - 1, B, I) history."""
        batch = batch_size(input, self.batch_first, self.input_size)
        if isinstance(hidden, QRNNState):
            check_stack_state(hidden, 1, self.hidden_size, self.history_size, input, batch)
            cell = hidden.cell
            history = layer_history(hidden.history, 0, self.window, self.input_size)
        else:
            if hidden is not None:
                check_is_cell(hidden)
                shape = (1, batch, self.hidden_size)[hidden.dim() == 2 :]
                ops._check_state.default("hidden", hidden, shape, input)
            self.check_saved_history(batch)
            cell, history = hidden, self.prevX if self.window > 1 else None
        return cell, history
