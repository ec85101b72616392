"""One QRNN layer."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.jit import is_scripting  # type: ignore[attr-defined]
from torch.nn.utils.rnn import PackedSequence

from . import _now
from ._arguments import (
    Lengths,
    batch_size,
    check_is_cell,
    check_is_tensor,
    check_probabilities,
    check_sizes,
    warn_unless_flags,
)
from ._fx import record_forward
from ._native import ops
from ._packing import data_of, like
from ._plain import are_products, call_linear, names_of, parameters_of
from ._scripting.layer import ScriptableLayer
from ._stack import Layout, StackCall, as_sequences, call_stack
from ._tools import is_static_int8, per_example_batch_dim, refuse_static_int8
from .state import QRNNState, check_state_types, layer_history, named_again

_NO_BACKWARD = -1


def _running_backward() -> int:
    """The number of the backward pass inside which this call runs, as a recomputation does."""
    if torch.compiler.is_compiling():
        # Compiled code gives all passes one number, or it would be compiled again for each.
        return 0 if _now.is_in_backward else _NO_BACKWARD
    return torch._C._current_graph_task_id()


def _is_autocast(input: Tensor) -> bool:
    if is_scripting():
        return torch.is_autocast_enabled() if input.is_cuda else torch.is_autocast_cpu_enabled()
    return torch.is_autocast_enabled("cuda" if input.is_cuda else "cpu")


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
        return run_together(
            [self], X, named_again(hidden), lengths, resets, "layer", self.batch_first,
            calls_linear=not are_products([self.linear]),
        )  # fmt: skip

    def check_saved_history(self, batch: int) -> None:
        """Raise unless a call with this many sequences can use and keep `prevX`."""
        if self.window == 1:
            return
        if self.save_prev_x and (cause := self._why_history_is_lost()):
            raise RuntimeError(
                f"With save_prev_x=True, {cause}. Pass a QRNNState as hidden, as stream() does."
            )
        expected = (self.window - 1, batch, self.input_size)
        if self.prevX is not None and self.prevX.shape != expected:
            raise RuntimeError(
                f"The saved history prevX must have shape {list(expected)} for this input, got "
                f"{list(self.prevX.shape)}. Call reset() before changing the batch size."
            )

    def _why_history_is_lost(self) -> str | None:
        if getattr(self, "_is_replica", False):
            return "a DataParallel replica would lose prevX after each call"
        if _now.is_recording:
            return "an exported or traced layer would lose prevX after each call"
        if _now.is_capturing:
            return "a CUDA graph would lose prevX after each replay"
        if _running_backward() not in (_NO_BACKWARD, self._history_set_in):
            return "activation checkpointing would run this layer again from a later prevX"
        return None

    def __setattr__(self, name: str, value: Any) -> None:
        # A checkpointed function that resets or restores the history itself is right.
        if name == "prevX" and self.save_prev_x and _running_backward() != self._history_set_in:
            self._history_set_in = _running_backward()
        super().__setattr__(name, value)

    def _call_linear(self, call: StackCall) -> list[Tensor]:
        """Stand in for the operator, around a replaced or hooked `linear`. It is TorchScript."""
        input, cell, history, saved = call.input, call.cell, call.history, call.saved_inputs
        lengths, resets, streams = call.lengths, call.resets, call.form == "with_history"
        batch_first, reverse = bool(self.batch_first), bool(self.reverse)
        if not is_scripting():  # noqa: SIM102
            if is_static_int8(self.linear):
                refuse_static_int8("A QRNN")
        ops._check_sequence("input", input, self.input_size)
        batch = input.size(0 if batch_first else 1)
        if cell is not None:
            shape = [1, batch, self.hidden_size][int(cell.dim() == 2 and not streams) :]
            ops._check_state("state.cell" if streams else "hidden", cell, shape, input)
        if history is not None:
            ops._check_state("state.history", history, [1, batch, self.history_size], input)
        if saved is None:
            history = layer_history(history, 0, self.window, self.input_size)
        else:
            history = saved[0]
        if history is not None:
            history = history.to(input.device)
        if lengths is not None:
            lengths = ops._checked_lengths(lengths, input, batch_first, "lengths")
        if resets is not None:
            resets = ops._checked_resets(resets, input)
        layout = Layout(lengths, resets, batch_first=batch_first, reverse=reverse)

        windows = input.transpose(0, 1) if batch_first else input
        if self.window > 1 or lengths is not None:
            flags = resets.t() if resets is not None and batch_first else resets
            time_first = Layout(lengths, flags, reverse=reverse)
            earlier = None if history is None else history.to(input.dtype)
            windows = ops._sequence_window(windows, earlier, self.window, *time_first)
        # `linear` gets time first, unless a tool takes per-example gradients along dimension 0.
        if is_scripting():
            gets_batch_first = False
            gates = self.linear(windows)
        else:
            gets_batch_first = per_example_batch_dim(self.linear) == 0
            gates = call_linear(
                self.linear, windows.transpose(0, 1) if gets_batch_first else windows
            )
        gates = gates.transpose(0, 1) if batch_first != gets_batch_first else gates
        output, last_cell = ops._sequence_pool(
            gates, cell, self._pooling, float(self.zoneout), self.training, *layout
        )
        # The rule is that of `returns_half_cells` in csrc/ops/layers/stack.cpp.
        stays_precise = streams or _is_autocast(input)
        if cell is not None:
            stays_precise = stays_precise or cell.dtype == torch.float32
        results = [output, last_cell if stays_precise else last_cell.to(output.dtype)]
        if streams or saved is not None:
            latest = ops._sequence_history(input, history, self.window, *layout)
            results.append(ops._flatten_history(latest) if streams else latest.to(input.dtype))
        return results


def run_together(
    layers: Sequence[QRNNLayer],
    input: Tensor | PackedSequence,
    hidden: Tensor | QRNNState | None,
    lengths: Lengths | None,
    resets: Tensor | None,
    form: str,
    batch_first: bool,
    calls_linear: bool = False,
    **options: Any,
) -> tuple[Any, Tensor | QRNNState]:
    """Run layers in one call. `form` is the operator's name for a `hidden` of cells."""
    sequences = as_sequences(input, lengths, resets)
    wide = [layer for layer in layers if layer.window > 1]
    if isinstance(hidden, QRNNState):
        check_state_types(hidden)
        form, (cell, history), saved = "with_history", hidden, None
    else:
        if hidden is not None:
            check_is_cell(hidden)
        cell, history = hidden, None
        saved = _saved_inputs(wide, input, batch_first, layers[0].input_size) if wide else None
    parameters, kinds, windows, zoneouts, directions = [], [], [], [], []
    for layer in layers:
        parameters += [] if calls_linear else parameters_of(layer.linear)
        kinds.append(layer._pooling)
        windows.append(layer.window)
        zoneouts.append(layer.zoneout)
        directions.append(1 if layer.reverse else 0)
    call = StackCall(
        *sequences, parameters, names_of(parameters, len(layers)), " ".join(kinds), windows,
        directions, zoneouts, layers[0].training, batch_first, form, cell, None, history, saved,
        **options,
    )  # fmt: skip
    output, last_cell, *rest = layers[0]._call_linear(call) if calls_linear else call_stack(call)
    if isinstance(hidden, QRNNState):
        return like(input, output), QRNNState(last_cell, *rest)
    for layer, inputs in zip(wide, rest, strict=False):
        if layer.save_prev_x:
            layer.prevX = inputs.detach()
    return like(input, output), last_cell


def _saved_inputs(
    layers: list[QRNNLayer], input: Tensor | PackedSequence, batch_first: bool, features: int
) -> list[Tensor] | None:
    """Each layer's `prevX` or zeros, unless no layer has or keeps one."""
    if not any(layer.save_prev_x or layer.prevX is not None for layer in layers):
        return None
    batch = batch_size(input, batch_first, features)
    for layer in layers:
        layer.check_saved_history(batch)
    return [
        data_of(input).new_zeros(layer.window - 1, batch, layer.input_size)
        if layer.prevX is None
        else layer.prevX
        for layer in layers
    ]
