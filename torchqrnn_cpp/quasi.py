"""Replacements for `nn.LSTM` and `nn.GRU` that need no product per step."""

import torch

from ._rnn.base import RNNBase
from ._rnn.checkpoints import QUASI_VERSION
from ._rnn.interface import GRUInterface, LSTMInterface


class QuasiLSTM(RNNBase, LSTMInterface):
    """Takes and returns what `nn.LSTM` does. `torchqrnn_cpp.reference` states its cell.

    Args:
        window: How many steps each layer's linear map sees.
        zoneout: The chance that a pair of units keeps its state for a step in training.
        carry_history: With a window above 1, a call that passes a state needs this. True makes the
            state ``(h, c, history)``, so that the window reaches across calls. False starts each
            call from a history of zeros.
    """

    _kind = "quasi_lstm"
    _version = QUASI_VERSION


class QuasiGRU(RNNBase, GRUInterface):
    """Takes and returns what `nn.GRU` does. It is `QuasiLSTM`'s cell, with ``[h, c]`` as output.

    Args:
        window: How many steps each layer's linear map sees.
        zoneout: The chance that a pair of units keeps its state for a step in training.
        carry_history: With a window above 1, a call that passes a state needs this. True makes the
            state ``(h, history)``, so that the window reaches across calls. False starts each
            call from a history of zeros.
    """

    _kind = "quasi_gru"
    _version = QUASI_VERSION

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        window: int = 1,
        zoneout: float = 0.0,
        carry_history: bool | None = None,
    ) -> None:
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, 0,
            device, dtype, window=window, zoneout=zoneout, carry_history=carry_history,
        )  # fmt: skip
