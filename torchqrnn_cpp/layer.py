"""One QRNN layer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.jit import is_scripting  # type: ignore[attr-defined]

from ._core import arguments, hooks, now
from ._core.arguments import Lengths
from ._core.int8 import replace_torchs_int8_linear
from ._core.module import Resets, Scriptable, ScriptLengths, as_tensor, record_in_fx
from ._core.native import ops
from ._core.stack import Layout, StackCall, call_stack
from .state import QRNNState, check_hidden_type, check_state, layer_history, named_again

_NO_BACKWARD = -1


def _running_backward() -> int:
    """Return the number of the backward pass that this call is in, as a recomputation is."""
    if torch.compiler.is_compiling():
        # Compiled code gives all passes one number, or it would be compiled again for each.
        return 0 if now.is_in_backward else _NO_BACKWARD
    return torch._C._current_graph_task_id()


def _is_autocast(input: Tensor) -> bool:
    if is_scripting():
        return torch.is_autocast_enabled() if input.is_cuda else torch.is_autocast_cpu_enabled()
    return torch.is_autocast_enabled("cuda" if input.is_cuda else "cpu")


class QRNNLayer(Scriptable):
    """One layer of a QRNN: a window over time, one linear map, and pooling.

    Args:
        input_size: I, the features of each step of the input.
        hidden_size: H, the features of the output; `input_size` by default.
        save_prev_x: Keep the last inputs in `prevX` for the next call's window, until `reset`.
        zoneout: The chance that a unit keeps its state for a step in training.
        window: How many steps the linear map sees.
        output_gate: fo-pooling rather than f-pooling.
        use_cuda: Ignored: the tensors' device decides.
        input_gate: ifo-pooling.
        bias: Whether the gates have biases.
        batch_first: Inputs and outputs have the batch first, and time second.
        reverse: Run each sequence from its end to its start.
        device: Where the parameters are made.
        dtype: The parameters' dtype.

    Shape:
        - X: (T, B, I) for T steps of B sequences.
        - hidden: Optional (B, H) or (1, B, H), or a `QRNNState`. Zeros by default.
        - Returns ``output, c_n``: (T, B, H), and (1, B, H) or a `QRNNState`.

    Example:
        >>> output, c_n = QRNNLayer(10, 20, window=2)(torch.randn(5, 3, 10))
        >>> output.shape, c_n.shape
        (torch.Size([5, 3, 20]), torch.Size([1, 3, 20]))
    """

    __constants__ = ["_is_fused", "_fused_names", "_pooling", "history_size"]  # noqa: RUF012
    __jit_unused_properties__ = [*__constants__, "gate_count"]  # noqa: RUF012
    __constants__ += ["batch_first", "reverse"]

    # It is no buffer, since DistributedDataParallel would overwrite it with rank 0's.
    prevX: Tensor | None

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
        arguments.check_sizes(input_size=input_size, hidden_size=hidden_size, window=window)
        arguments.check_probabilities(zoneout=zoneout)
        arguments.warn_unless_flags(save_prev_x=save_prev_x, output_gate=output_gate)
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
        self.linear: Any = nn.Linear(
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
        if is_scripting():
            self._calls = self._calls_with_replicas[0]

    def reset_parameters(self) -> None:
        for module in self.linear.modules():
            if isinstance(module, nn.Linear):
                module.reset_parameters()

    def extra_repr(self) -> str:
        pooling = self._pooling
        flags = dict.fromkeys(("zoneout", "save_prev_x", "batch_first", "reverse"), False)
        chosen = self._chosen_options(flags)
        return f"{self.input_size}, {self.hidden_size}, window={self.window}, {pooling=!s}{chosen}"

    def forward(
        self,
        X: Tensor,
        hidden: Tensor | QRNNState | None = None,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | QRNNState]:
        """Return the output and the last cell, (1, B, H).

        `hidden` is the first cell, (B, H) or (1, B, H). Given a `QRNNState`, the layer returns one
        and leaves `prevX` alone. `resets` is a bool per step, true where a new sequence starts.
        """
        if isinstance(X, Proxy):
            return record_in_fx("forward", self, X, hidden, lengths=lengths, resets=resets)
        arguments.check_is_tensor("input", X)
        check_hidden_type(hidden := named_again(hidden))
        _, lengths, resets, _ = arguments.as_sequences(X, lengths, resets)
        if isinstance(hidden, QRNNState):
            return self._forward_with_state(X, hidden, lengths, resets)
        return self._forward(X, hidden, lengths, resets)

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
        if now.is_recording:
            return "an exported or traced layer would lose prevX after each call"
        if now.is_capturing:
            return "a CUDA graph would lose prevX after each replay"
        if _running_backward() not in (_NO_BACKWARD, self._history_set_in):
            return "activation checkpointing would run this layer again from a later prevX"
        return None

    def __setattr__(self, name: str, value: Any) -> None:
        # A checkpointed function that resets or restores the history itself is right.
        if name == "prevX" and self.save_prev_x and _running_backward() != self._history_set_in:
            self._history_set_in = _running_backward()
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        # `quantize_dynamic` ends by deleting each module's qconfig. It may have put torch's int8
        # Linear here, which rounds a token by the range of the whole batch.
        if name == "qconfig" and hooks.is_plain(self.linear, type(self.linear)):
            self.linear = replace_torchs_int8_linear(self.linear)
        super().__delattr__(name)

    # TorchScript compiles the methods from here on, and eager calls share them.

    def _overloads(self) -> dict[str, list[str]]:
        return {"forward": ["_forward", "_forward_with_state"]}

    def _add_script_attributes(self) -> None:
        vars(self).update(_calls=0, _calls_with_replicas=[0])

    @property
    def _compiles_overloads(self) -> None:
        self._forward  # noqa: B018
        self._forward_with_state  # noqa: B018

    @property
    def _is_fused(self) -> bool:
        return bool(self._fused_names)

    @property
    def _fused_names(self) -> str:
        return hooks.fused_names(self.linear)

    def _forward(
        self,
        X: Tensor,
        hidden: Tensor | None = None,
        lengths: ScriptLengths = None,
        resets: Resets = None,
    ) -> tuple[Tensor, Tensor]:
        keeps = bool(self.save_prev_x) and self.window > 1
        saved: list[Tensor] | None = None
        if keeps or (self.window > 1 and self.prevX is not None):
            ops._check_sequence("input", X, self.input_size)
            saved = [self._saved_history(X, X.size(0 if self.batch_first else 1))]
        results = self._run(X, QRNNState(hidden), False, saved, as_tensor(lengths), resets)
        if keeps:
            self.prevX = results[2].detach()
            if is_scripting():
                self._calls += 1
                self._calls_with_replicas[0] += 1
        return results[0], results[1]

    def _forward_with_state(
        self, X: Tensor, hidden: QRNNState, lengths: ScriptLengths = None, resets: Resets = None
    ) -> tuple[Tensor, QRNNState]:
        output, cell, history = self._run(X, hidden, True, None, as_tensor(lengths), resets)
        return output, QRNNState(cell, history)

    def _saved_history(self, input: Tensor, batch: int) -> Tensor:
        """Return `prevX`, or zeros in its place. Raise unless this call can use and keep it."""
        shape = [self.window - 1, batch, self.input_size]
        history = self.prevX
        history = input.new_zeros(shape) if history is None else history
        if not is_scripting():
            self.check_saved_history(batch)
        elif self.save_prev_x:
            ops._check_state("prevX", history, shape, input)
            # Nothing marks a scripted replica. But it shares the list, and only copies the number.
            if self._calls != self._calls_with_replicas[0]:
                raise RuntimeError(
                    "With save_prev_x=True, a DataParallel replica has lost prevX. Pass a "
                    "QRNNState as hidden, as stream() does, or call reset() to start anew."
                )
        return history

    def _run(
        self,
        input: Tensor,
        state: QRNNState,
        streams: bool,
        saved: list[Tensor] | None,
        lengths: Tensor | None,
        resets: Resets,
    ) -> list[Tensor]:
        """Return the output, the last cell, and the next history if one is streamed or saved."""
        names = self._fused_names
        parameters: list[Tensor] = []
        if not is_scripting():
            parameters = hooks.fused_tensors(self.linear) if names else []
        elif self._is_fused:
            # This restates `fused_tensors`, since TorchScript cannot pass a module to a function.
            weight = self.linear.weight
            if hasattr(self.linear, "coefficients"):
                parameters = [weight, self.linear.coefficients]
            else:
                bias = self.linear.bias
                parameters = [weight] if bias is None else [weight, bias]
        call = StackCall(
            input, lengths, resets, None, parameters, names, self._pooling, [self.window],
            [int(bool(self.reverse))], [float(self.zoneout)], self.training, bool(self.batch_first),
            "with_history" if streams else "layer", state.cell, None, state.history, saved,
        )  # fmt: skip
        return call_stack(call) if self._is_fused else self._run_plain(call)

    def _run_plain(self, call: StackCall) -> list[Tensor]:
        """The plain route: a window, a call of the replaced or hooked `linear`, and a pooling."""
        input, cell, history, saved = call.input, call.cell, call.history, call.saved_inputs
        lengths, resets, streams = call.lengths, call.resets, call.form == "with_history"
        batch_first, reverse = bool(self.batch_first), bool(self.reverse)
        if not is_scripting():  # noqa: SIM102
            if hooks.is_static_int8(self.linear):
                hooks.refuse_static_int8("A QRNN")
        ops._check_sequence("input", input, self.input_size)
        batch = input.size(0 if batch_first else 1)
        shape = [1, batch, self.hidden_size]
        if cell is not None and cell.dim() == 2 and not streams:
            shape = shape[1:]
        check_state(QRNNState(cell, history), streams, shape, self.history_size, input)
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
            gets_batch_first = hooks.per_example_batch_dim(self.linear) == 0
            gates = hooks.call_linear(
                self.linear, windows.transpose(0, 1) if gets_batch_first else windows
            )
        gates = gates.transpose(0, 1) if batch_first != gets_batch_first else gates
        output, last_cell = ops._sequence_pool(
            gates, cell, self._pooling, float(self.zoneout), self.training, *layout
        )
        # The rule is that of `returns_half_cells` in csrc/ops/stack/stack.cpp.
        stays_precise = streams or _is_autocast(input)
        if cell is not None:
            stays_precise = stays_precise or cell.dtype == torch.float32
        results = [output, last_cell if stays_precise else last_cell.to(output.dtype)]
        if streams or saved is not None:
            latest = ops._sequence_history(input, history, self.window, *layout)
            results.append(ops._flatten_history(latest) if streams else latest.to(input.dtype))
        return results

    def _call_in_stack(
        self, input: Tensor, state: QRNNState, streams: bool, lengths: Tensor | None, resets: Resets
    ) -> tuple[Tensor, QRNNState]:
        """A scripted QRNN calls this, since TorchScript cannot pass a module to a function."""
        cell, history = state
        if streams:
            history = None if history is None else history[:, :, : self.history_size]
            output, state = self(input, QRNNState(cell, history), lengths=lengths, resets=resets)
            return output, state
        output, last = self(
            input, None if cell is None else cell[0], lengths=lengths, resets=resets
        )
        return output, QRNNState(last)
