"""The explicit state of a stream."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree

from ._core.arguments import check_is_tensor
from ._core.native import ops

_Given = TypeVar("_Given")


class QRNNState(NamedTuple):
    """All that a QRNN carries from one piece of a sequence to the next. None stands for zeros.

    Attributes:
        cell: (L, B, H); float32 when the model runs in half precision.
        history: (L, B, n). Each layer's last k - 1 inputs, oldest first, flattened and padded with
            zeros on the right to the largest (k - 1) * I of any layer. k is the window.

    Example:
        >>> qrnn, state = QRNN(10, 20, window=2), QRNNState()
        >>> for piece in torch.randn(12, 3, 10).split(4):
        ...     output, state = qrnn.stream(piece, state.map(torch.Tensor.detach))
        >>> state.cell.shape, state.history.shape
        (torch.Size([1, 3, 20]), torch.Size([1, 3, 10]))
    """

    cell: Tensor | None = None
    history: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "QRNNState":
        """Apply `function` to each tensor, as in ``state.map(Tensor.detach)``."""
        return QRNNState(*[None if part is None else function(part) for part in self])


# So that stored states open with weights_only=True, and exported programs can be saved.
torch.serialization.add_safe_globals([QRNNState])
if hasattr(_pytree, "_register_namedtuple"):
    _pytree._register_namedtuple(QRNNState, serialized_type_name="torchqrnn_cpp.QRNNState")


def named_again(state: _Given) -> "_Given | QRNNState":
    """torch.jit.trace hands a QRNNState to the model as a plain tuple."""
    if isinstance(state, QRNNState):
        return state
    if isinstance(state, tuple) and len(state) == 2 and torch._C._is_tracing():
        return QRNNState(*state)
    return state


def check_hidden_type(hidden: object) -> None:
    if isinstance(hidden, QRNNState):
        for name, part in (("state.cell", hidden.cell), ("state.history", hidden.history)):
            if part is not None:
                check_is_tensor(name, part)
    elif isinstance(hidden, (tuple, list)):
        raise TypeError(
            f"hidden must be one tensor or a QRNNState, got a {type(hidden).__name__} of "
            f"{len(hidden)}. A QRNN has no (h, c) pair: pass c alone, or use QuasiLSTM."
        )
    elif hidden is not None:
        check_is_tensor("hidden", hidden)


def check_state(
    state: QRNNState, streams: bool, cell_shape: list[int], history_size: int, input: Tensor
) -> None:
    """Check a state for the plain route. Unless the call `streams`, its cell was `hidden`."""
    cell, history = state
    if cell is not None:
        ops._check_state("state.cell" if streams else "hidden", cell, cell_shape, input)
    if history is not None:
        ops._check_state(
            "state.history", history, [cell_shape[0], cell_shape[1], history_size], input
        )


def layer_history(history: Tensor | None, layer: int, window: int, features: int) -> Tensor | None:
    """Return one layer's (k - 1, B, I) history out of a state's (L, B, n)."""
    if history is None or window == 1:
        return None
    steps: Tensor = history[layer, :, : (window - 1) * features].unflatten(
        1, (window - 1, features)
    )
    return steps.transpose(0, 1)


def join_states(states: list[QRNNState]) -> QRNNState:
    """Join the states of single layers. A cell may lack its leading dimension."""
    cells: list[Tensor] = []
    histories: list[Tensor] = []
    for cell, history in states:
        if cell is not None:
            cells.append(cell if cell.dim() == 3 else cell.unsqueeze(0))
        if history is not None:
            histories.append(history)
    return QRNNState(torch.cat(cells), ops._join_histories(histories) if histories else None)
