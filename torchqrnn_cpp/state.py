"""The explicit state of a stream."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree

from ._arguments import check_is_tensor
from ._native import ops

_Given = TypeVar("_Given")


class QRNNState(NamedTuple):
    """All that a QRNN carries from one piece of a sequence to the next. None stands for zeros.

    Attributes:
        cell: (L, B, H); float32 when the model runs in half precision.
        history: (L, B, n). Each layer's last k - 1 inputs, oldest first, flattened and padded with
            zeros on the right to the largest (k - 1) * I of any layer.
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


def state_of_rows(state: QRNNState, begin: int, end: int, history_size: int) -> QRNNState:
    """Return the state of some layers, the widest of which has this `history_size`."""
    cell, history = state
    return QRNNState(
        None if cell is None else cell[begin:end],
        None if history is None or history_size == 0 else history[begin:end, :, :history_size],
    )


def check_state_types(state: QRNNState) -> None:
    if state.cell is not None:
        check_is_tensor("state.cell", state.cell)
    if state.history is not None:
        check_is_tensor("state.history", state.history)


def check_stack_state(
    state: QRNNState, layers: int, units: int, history_size: int, input: Tensor, batch: int
) -> None:
    check_state_types(state)
    if state.cell is not None:
        ops._check_state.default("state.cell", state.cell, (layers, batch, units), input)
    if state.history is not None:
        shape = (layers, batch, history_size)
        ops._check_state.default("state.history", state.history, shape, input)


def layer_history(history: Tensor | None, layer: int, window: int, features: int) -> Tensor | None:
    """Return one layer's (k - 1, B, I) history out of a state's (L, B, n)."""
    if history is None or window == 1:
        return None
    steps: Tensor = history[layer, :, : (window - 1) * features].unflatten(
        1, (window - 1, features)
    )
    return steps.transpose(0, 1)


def join_cells(cells: Sequence[Tensor]) -> Tensor:
    rows = [cell if cell.dim() == 3 else cell.unsqueeze(0) for cell in cells]
    return rows[0] if len(rows) == 1 else torch.cat(rows)


def join_states(states: Sequence[QRNNState]) -> QRNNState:
    """Join the states that a stack's layers returned."""
    if len(states) == 1:
        return states[0]
    cells = [state.cell for state in states if state.cell is not None]
    histories = [state.history for state in states if state.history is not None]
    return QRNNState(join_cells(cells), ops._join_histories.default(histories))
