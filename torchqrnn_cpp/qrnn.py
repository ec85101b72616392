"""A stack of QRNN layers."""

from collections.abc import Iterable, Sequence
from typing import Any, overload

from torch import Tensor, nn
from torch.fx import Proxy

from ._arguments import (
    Lengths,
    check_is_cell,
    check_probabilities,
    check_sizes,
    warn_unless_flags,
    windows_per_layer,
)
from ._fx import record_forward, record_method
from ._loop import State, run_layers
from ._packing import Batch
from ._scripting.qrnn import ScriptableQRNN
from ._warning import warn
from .layer import QRNNLayer
from .state import QRNNState, join_cells, named_again

Cells = Tensor | list[Tensor] | None
Hidden = Cells | QRNNState


def _is_one_cell_per_layer(cells: list[Tensor], layers: int) -> bool:
    """pytorch-qrnn only ever indexed its state, so its programs may pass such a list."""
    return len(cells) == layers and all(cell.dim() == 2 or len(cell) == 1 for cell in cells)


def _warn_of_idle_options(layer_options: dict[str, Any], bias: bool, miscounted: bool) -> None:
    idle = [*layer_options, *(["bias"] * (not bias)), *(["num_layers"] * miscounted)]
    if idle:
        warn(
            f"QRNN ignores {', '.join(idle)} when it is given layers, which keep their own options"
        )


class QRNN(ScriptableQRNN):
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
        warn_unless_flags(bias=bias, batch_first=batch_first, bidirectional=bidirectional)
        custom = [] if layers is None else list(layers)
        if bidirectional and (custom or layer_options.get("reverse")):
            raise ValueError(
                "bidirectional=True makes its own layers: leave out layers and reverse"
            )
        sizes = sorted({layer.hidden_size for layer in custom if isinstance(layer, QRNNLayer)})
        if len(sizes) > 1:
            raise ValueError(f"layers must share one hidden_size, as c_n stacks them, got {sizes}")
        if custom:
            _warn_of_idle_options(layer_options, bias, num_layers not in (1, len(custom)))
        self.input_size = int(input_size)
        self.hidden_size = int(hidden_size)
        self.num_layers = len(custom) or int(num_layers)
        self.bias = bias
        self.batch_first = batch_first
        self.dropout = float(dropout)
        self.bidirectional = bidirectional
        self.dense = dense
        self.layers = nn.ModuleList(custom or self._new_layers(**layer_options))
        if bidirectional:
            # The previous call's inputs do not come before a reversed layer's first step.
            layer_options.update(reverse=True, save_prev_x=False)
            self.reverse_layers = nn.ModuleList(self._new_layers(**layer_options))

    def _new_layers(self, window: int | Sequence[int] = 1, **options: Any) -> list[nn.Module]:
        options.update(bias=bool(self.bias), batch_first=bool(self.batch_first))
        layers: list[nn.Module] = []
        features = self.input_size
        for width in windows_per_layer(window, self.num_layers):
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

    @overload
    def forward(
        self,
        input: Batch,
        hidden: Cells = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Batch, Tensor]: ...

    @overload
    def forward(
        self,
        input: Batch,
        hidden: QRNNState,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Batch, QRNNState]: ...

    def forward(
        self,
        input: Batch,
        hidden: Hidden = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Batch, Tensor | QRNNState]:
        """Return the last layer's output and every layer's last cell, (L * D, B, H).

        Given a `QRNNState` as `hidden`, the stack returns one and leaves `prevX` alone. `resets` is
        a bool per step, true where a new sequence starts.
        """
        if isinstance(input, Proxy):
            return record_forward(self, input, hidden, lengths=lengths, resets=resets)
        return run_layers(self, input, self._as_state(hidden), lengths, resets)

    def stream(
        self,
        input: Batch,
        state: QRNNState | None = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Batch, QRNNState]:
        """Run one piece of a sequence, and return the state that the next piece needs."""
        if isinstance(input, Proxy):
            return record_method(self, "stream", input, state, lengths=lengths, resets=resets)
        state = named_again(state)
        if state is not None and not isinstance(state, QRNNState):
            raise TypeError(f"state must be a QRNNState, got {type(state).__name__}")
        # A subclass's forward need not know resets.
        given = {} if resets is None else {"resets": resets}
        output, state = self(
            input, QRNNState() if state is None else state, lengths=lengths, **given
        )
        return output, state

    def _as_state(self, hidden: Hidden) -> State:
        hidden = named_again(hidden)
        if isinstance(hidden, QRNNState) and self.bidirectional:
            raise ValueError("A bidirectional stack takes no QRNNState: it needs whole sequences")
        if not isinstance(hidden, list):
            return hidden
        if not _is_one_cell_per_layer(hidden, len(self.all_layers())):
            check_is_cell(hidden)
        return join_cells(hidden)
