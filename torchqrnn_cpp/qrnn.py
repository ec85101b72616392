"""A stack of QRNN layers, and its two routes.

Plain layers go to the engine in one call. If a user has replaced or hooked any, and always in
TorchScript, the plain route calls the layers one by one.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.jit import is_scripting  # type: ignore[attr-defined]
from torch.nn.utils.rnn import PackedSequence

from ._core import arguments, hooks
from ._core.arguments import Batch, Lengths, with_data
from ._core.module import Resets, Scriptable, ScriptLengths, as_tensor, record_in_fx
from ._core.native import ops
from ._core.stack import StackCall, call_stack, chunks_of, dropped, pipeline
from .layer import QRNNLayer
from .state import QRNNState, check_hidden_type, check_state, join_states, named_again


def _swapped(tensor: Tensor, swaps: bool) -> Tensor:
    return tensor.transpose(0, 1) if swaps else tensor


def _state_of_layer(state: QRNNState, row: int) -> QRNNState:
    cell, history = state
    return QRNNState(
        None if cell is None else cell[row : row + 1],
        None if history is None else history[row : row + 1],
    )


def _call_layer(
    layer: Any,
    input: Tensor,
    state: QRNNState,
    streams: bool,
    lengths: Tensor | None,
    resets: Resets,
) -> tuple[Tensor, QRNNState]:
    """It is `QRNNLayer._call_in_stack` for an eager call, in which the layer may be a user's."""
    # A user's layer gets only the keywords that were given, and finds them on the input's device.
    given: dict[str, Any] = {} if resets is None else {"resets": resets.to(input.device)}
    if lengths is not None and type(layer).forward is QRNNLayer.forward:
        given["lengths"] = lengths
    elif lengths is not None:
        batch_first = bool(getattr(layer, "batch_first", False))
        given["lengths"] = ops._checked_lengths(lengths, input, batch_first, "lengths")
    cell, history = state
    if streams:
        history = None if history is None else history[:, :, : layer.history_size]
        output, state = layer(input, QRNNState(cell, history), **given)
        return output, state
    output, cell = layer(input, None if cell is None else cell[0], **given)
    return output, QRNNState(cell)


class QRNN(Scriptable):
    """The Quasi-Recurrent Neural Network of Bradbury et al. (2016): a stack of `QRNNLayer`.

    Its state is the cells alone. To replace an LSTM or a GRU, prefer `QuasiLSTM` or `QuasiGRU`.

    Args:
        input_size: I, the features of each step of the input.
        hidden_size: H, the features of each layer's cell and output.
        num_layers: L, the layers in the stack.
        bias: Whether the gates have biases.
        batch_first: Inputs and outputs have the batch first, and time second. States never do.
        dropout: Applied to the output of each layer but the last.
        bidirectional: Give each layer a reversed one, and join their outputs. D is then 2, else 1.
        layers: Layers to use in place of new ones, each called as ``layer(input, hidden)``.
        dense: Feed each layer the input and the outputs of all earlier layers.
        layer_options: Passed to each `QRNNLayer`. `window` may also be one size per layer.

    Shape:
        - input: (T, B, I) for T steps of B sequences, or a `PackedSequence`.
        - hidden: Optional (L·D, B, H), or a `QRNNState`. Zeros by default.
        - lengths: Optional (B,). Later steps output zeros, and leave the state alone.
        - resets: Optional (T, B) bools, true where a new sequence starts from a state of zeros.
        - Returns ``output, c_n``: (T, B, D·H), and a state like `hidden`.

    Example:
        >>> qrnn = QRNN(10, 20, num_layers=2, window=2)
        >>> output, c_n = qrnn(torch.randn(5, 3, 10))
        >>> output.shape, c_n.shape
        (torch.Size([5, 3, 20]), torch.Size([2, 3, 20]))
    """

    __jit_unused_properties__ = ["_state_sizes"]  # noqa: RUF012
    __constants__ = ["bidirectional", "dense", *__jit_unused_properties__]  # noqa: RUF012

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
        arguments.check_sizes(input_size=input_size, hidden_size=hidden_size, num_layers=num_layers)
        arguments.check_probabilities(dropout=dropout)
        arguments.warn_unless_flags(bias=bias, batch_first=batch_first, bidirectional=bidirectional)
        custom = [] if layers is None else list(layers)
        if bidirectional and (custom or layer_options.get("reverse")):
            raise ValueError(
                "bidirectional=True makes its own layers: leave out layers and reverse"
            )
        sizes = sorted({layer.hidden_size for layer in custom if isinstance(layer, QRNNLayer)})
        if len(sizes) > 1:
            raise ValueError(f"layers must share one hidden_size, as c_n stacks them, got {sizes}")
        is_miscounted = num_layers not in (1, len(custom))
        idle = [*layer_options, *(["bias"] * (not bias)), *(["num_layers"] * is_miscounted)]
        if custom and idle:
            arguments.warn(
                f"QRNN ignores {', '.join(idle)} when it is given layers, which keep their "
                "own options"
            )
        self.input_size = int(input_size)
        self.hidden_size = int(hidden_size)
        self.num_layers = len(custom) or int(num_layers)
        self.bias = bias
        self.batch_first = batch_first
        self.dropout = float(dropout)
        self.bidirectional = bidirectional
        self.dense = dense
        self.layers: Any = nn.ModuleList(custom or self._new_layers(**layer_options))
        if bidirectional:
            # The previous call's inputs do not come before a reversed layer's first step.
            layer_options.update(reverse=True, save_prev_x=False)
            self.reverse_layers: Any = nn.ModuleList(self._new_layers(**layer_options))

    def _new_layers(self, window: int | Sequence[int] = 1, **options: Any) -> list[nn.Module]:
        options.update(bias=bool(self.bias), batch_first=bool(self.batch_first))
        layers: list[nn.Module] = []
        features = self.input_size
        for width in arguments.windows_per_layer(window, self.num_layers):
            layers.append(QRNNLayer(features, self.hidden_size, window=width, **options))
            features = self.hidden_size * (1 + self.bidirectional) + features * self.dense
        return layers

    def all_layers(self) -> list[nn.Module]:
        """Return the layers in the order of the rows of `c_n`."""
        if not self.bidirectional:
            return list(self.layers)
        pairs = zip(self.layers, self.reverse_layers, strict=True)
        return [layer for pair in pairs for layer in pair]

    def reset(self) -> None:
        """Forget each layer's saved history, as at the start of a new sequence."""
        for layer in self.all_layers():
            if callable(reset := getattr(layer, "reset", None)):
                reset()

    def reset_parameters(self) -> None:
        for layer in (*self.layers, *(self.reverse_layers if self.bidirectional else ())):
            if hasattr(layer, "reset_parameters"):
                layer.reset_parameters()

    def flatten_parameters(self) -> None:
        """Do nothing: only cuDNN needs this."""

    def extra_repr(self) -> str:
        defaults = {"batch_first": False, "dropout": 0, "bidirectional": False, "dense": False}
        return f"{self.input_size}, {self.hidden_size}{self._chosen_options(defaults)}"

    def forward(
        self,
        input: Batch,
        hidden: Tensor | list[Tensor] | QRNNState | None = None,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Batch, Tensor | QRNNState]:
        """Return the last layer's output and every layer's last cell, (L * D, B, H).

        Given a `QRNNState` as `hidden`, the stack returns one and leaves `prevX` alone. `resets` is
        a bool per step, true where a new sequence starts.
        """
        if isinstance(input, Proxy):
            return record_in_fx("forward", self, input, hidden, lengths=lengths, resets=resets)
        layers: list[Any] = self.all_layers()
        given: Any = named_again(hidden)
        # pytorch-qrnn only ever indexed its state, so its programs may pass a list of cells.
        is_listed = isinstance(given, list) and len(given) == len(layers)
        if is_listed and all(cell.dim() == 2 or len(cell) == 1 for cell in given):
            given = join_states([QRNNState(cell) for cell in given]).cell
        check_hidden_type(given)
        streams = isinstance(given, QRNNState)
        self._check_can_stream(streams)
        state: Any = given if streams else QRNNState(given)
        sequences = arguments.as_sequences(input, lengths, resets)
        if self.runs_in_engine(layers):
            output, state = self._run_in_engine(layers, sequences, state, streams)
            return arguments.like(input, output), state if streams else state.cell
        if not isinstance(input, PackedSequence):
            result, state = self._run_plain(input, state, streams, *sequences[1:3])
        elif lengths is None and resets is None:
            result, state = self._run_plain_packed(input, state, streams)
        else:
            raise ValueError(
                f"{'resets' if lengths is None else 'lengths'} must be None with a PackedSequence"
            )
        return result, state if streams else state.cell

    def stream(
        self,
        input: Batch,
        state: QRNNState | None = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Batch, QRNNState]:
        """Run one piece of a sequence, and return its output and the next piece's `state`.

        The state also holds the inputs that the next piece's window reaches back to. So the pieces
        give the results of one long call. The other arguments are those of `forward`.
        """
        if isinstance(input, Proxy):
            return record_in_fx("stream", self, input, state, lengths=lengths, resets=resets)
        state = named_again(state)
        if state is not None and not isinstance(state, QRNNState):
            raise TypeError(f"state must be a QRNNState, got {type(state).__name__}")
        # A subclass's forward need not know resets.
        given = {} if resets is None else {"resets": resets}
        output, state = self(
            input, QRNNState() if state is None else state, lengths=lengths, **given
        )
        return output, state

    def _check_can_stream(self, streams: bool) -> None:
        if streams and self.bidirectional:
            raise ValueError("A bidirectional stack takes no QRNNState: it needs whole sequences")

    def runs_in_engine(self, layers: list[Any]) -> bool:
        """Whether one call of the engine would do all that calling these layers does."""
        for layer in layers:
            if not hooks.is_plain(layer, QRNNLayer) or layer.training != self.training:
                return False
        # The operator takes the same tensors for each layer.
        names = {hooks.fused_names(layer.linear) for layer in layers}
        return len(names) == 1 and "" not in names

    def _run_in_engine(
        self,
        layers: list[QRNNLayer],
        sequences: arguments.Sequences,
        state: QRNNState,
        streams: bool,
    ) -> tuple[Tensor, QRNNState]:
        wide = [] if streams else [layer for layer in layers if layer.window > 1]
        saved = None
        if any(layer.save_prev_x or layer.prevX is not None for layer in wide):
            data, packing = sequences[0], sequences[3]
            ops._check_sequence(
                "input", data.unsqueeze(1) if packing else data, layers[0].input_size
            )
            batch = int(packing[0][0]) if packing else data.size(0 if self.batch_first else 1)
            saved = [layer._saved_history(data, batch) for layer in wide]
        parameters, kinds, windows, directions, zoneouts = [], [], [], [], []
        for layer in layers:
            parameters += hooks.fused_tensors(layer.linear)
            kinds.append(layer._pooling)
            windows.append(layer.window)
            directions.append(1 if layer.reverse else 0)
            zoneouts.append(layer.zoneout)
        call = StackCall(
            *sequences, parameters, hooks.fused_names(layers[0].linear),
            " ".join(kinds), windows, directions, zoneouts, self.training, self.batch_first,
            "with_history" if streams else "cells", state.cell, None, state.history, saved,
            self.bidirectional, self.dense, self.dropout, chunks=chunks_of(self),
        )  # fmt: skip
        output, cells, *histories = call_stack(call)
        for layer, latest in zip(wide, histories, strict=False):
            if layer.save_prev_x:
                layer.prevX = latest.detach()
        return output, QRNNState(cells, histories[0] if streams else None)

    def _check_eager_call(
        self, input: Tensor, streams: bool, lengths: Tensor | None
    ) -> Tensor | None:
        """Check what only a later layer would refuse. Return the lengths for the layers."""
        layers = self.all_layers()
        if streams and not all(hasattr(layer, "history_size") for layer in layers):
            raise TypeError("A QRNNState needs every one of layers to be a QRNNLayer")
        for layer in layers:
            if isinstance(layer, QRNNLayer) and not streams and input.dim() == 3:
                layer.check_saved_history(input.size(0 if self.batch_first else 1))
        # This waits for the GPU once, rather than in each layer. A graph or a compiler cannot.
        if lengths is not None and lengths.is_cuda and not torch.compiler.is_compiling():
            with torch.cuda.device(lengths.device):
                return lengths if torch.cuda.is_current_stream_capturing() else lengths.cpu()
        return lengths

    # TorchScript compiles the methods from here on, and eager calls share the plain route.

    @property
    def _state_sizes(self) -> tuple[int, int, int]:
        """The layers, the units of a cell, and the features of the widest history."""
        layers = self.all_layers()
        widest = max([getattr(layer, "history_size", 0) for layer in layers])
        return len(layers), getattr(layers[-1], "hidden_size", self.hidden_size), widest

    def _run_plain(
        self, input: Tensor, state: QRNNState, streams: bool, lengths: Tensor | None, resets: Resets
    ) -> tuple[Tensor, QRNNState]:
        if state.cell is not None or state.history is not None:
            ops._check_sequence("input", input, input.size(-1))
            rows, units, widest = self._state_sizes
            check_state(
                state,
                streams,
                [rows, input.size(0 if self.batch_first else 1), units],
                widest,
                input,
            )
        resets = None if resets is None else ops._checked_resets(resets, input)
        if not is_scripting():
            lengths = self._check_eager_call(input, streams, lengths)
        output = input
        lasts: list[QRNNState] = []
        for depth, layer in enumerate(self.layers):
            if depth > 0:
                output = dropped(output, float(self.dropout), self.training)
                input = torch.cat([input, output], 2) if self.dense else output
            if not is_scripting():  # noqa: SIM102
                if pipeline.module is self:
                    moving = (input, state, lasts)
                    input, state, lasts = arguments.moved(moving, pipeline.layer_devices[depth])
            swaps = bool(getattr(layer, "batch_first", False)) != bool(self.batch_first)
            flags = None if resets is None else _swapped(resets, swaps)
            call = (
                _swapped(input, swaps),
                _state_of_layer(state, len(lasts)),
                streams,
                lengths,
                flags,
            )
            output, last = (
                layer._call_in_stack(*call) if is_scripting() else _call_layer(layer, *call)
            )
            output = _swapped(output, swaps)
            lasts.append(last)
            if self.bidirectional:
                # TorchScript can index a ModuleList only by a literal.
                for index, back in enumerate(self.reverse_layers):
                    if index == depth:
                        call = (
                            call[0],
                            _state_of_layer(state, len(lasts)),
                            streams,
                            lengths,
                            flags,
                        )
                        other, last = (
                            back._call_in_stack(*call)
                            if is_scripting()
                            else _call_layer(back, *call)
                        )
                        output = torch.cat([output, _swapped(other, swaps)], 2)
                        lasts.append(last)
        return output, join_states(lasts)

    def _run_plain_packed(
        self, input: PackedSequence, state: QRNNState, streams: bool
    ) -> tuple[PackedSequence, QRNNState]:
        """The padded batch has the original order, so the state needs no permuting."""
        padded, lengths, rows = ops._unpack(
            input.data, input.batch_sizes, input.sorted_indices, bool(self.batch_first)
        )
        output, state = self._run_plain(padded, state, streams, lengths, None)
        return with_data(input, output.flatten(0, 1).index_select(0, rows.to(output.device))), state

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
        lengths: ScriptLengths = None,
        resets: Resets = None,
    ) -> tuple[Tensor, Tensor]:
        output, (cells, _) = self._run_plain(
            input, QRNNState(hidden), False, as_tensor(lengths), resets
        )
        assert cells is not None
        return output, cells

    def _forward_packed(
        self, input: PackedSequence, hidden: Tensor | None = None
    ) -> tuple[PackedSequence, Tensor]:
        output, (cells, _) = self._run_plain_packed(input, QRNNState(hidden), False)
        assert cells is not None
        return output, cells

    def _forward_with_state(
        self, input: Tensor, hidden: QRNNState, lengths: ScriptLengths = None, resets: Resets = None
    ) -> tuple[Tensor, QRNNState]:
        self._check_can_stream(True)
        return self._run_plain(input, hidden, True, as_tensor(lengths), resets)

    def _stream(
        self,
        input: Tensor,
        state: QRNNState | None = None,
        lengths: ScriptLengths = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, QRNNState]:
        given = QRNNState() if state is None else state
        return self._forward_with_state(input, given, lengths, resets)

    def _reset(self) -> None:
        for layer in self.layers:
            layer.reset()
