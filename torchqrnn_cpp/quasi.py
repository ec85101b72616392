"""Replacements for `nn.LSTM` and `nn.GRU` that need no product per step."""

import torch

from ._rnn.base import RNNBase
from ._rnn.checkpoints import QUASI_VERSION
from ._rnn.interface import GRUInterface, LSTMInterface


class QuasiLSTM(RNNBase, LSTMInterface):
    """A faster replacement for `nn.LSTM`. It takes the same arguments, and has the same shapes.

    An LSTM multiplies its last output by a matrix at every step, so each step waits for the one
    before. This layer finds the gates of all steps in two large matrix products, and leaves only
    elementwise work to be done in order. It computes another function than an LSTM does, so it has
    to be trained: an LSTM's weights do not fit it. `torchqrnn_cpp.reference` states its cell.

    Args:
        input_size: I, the features of each step of the input.
        hidden_size: H, the features of the state.
        num_layers: L, the layers in the stack.
        bias: Whether the gates have biases.
        batch_first: Inputs and outputs have the batch first, and time second. States never do.
        dropout: The chance of dropping each output of each layer but the last, in training.
        bidirectional: Give each layer a reversed one, and join their outputs. D is then 2, else 1.
        proj_size: P, the features of h and of one direction's output. 0 stands for H.
        device: Where the parameters are made.
        dtype: The parameters' dtype.
        window: How many steps of the input the gates see. 2 helps on text.
        zoneout: The chance that a pair of units keeps its state for a step in training.
        carry_history: With a window above 1, a call that passes a state needs this. True makes the
            state ``(h, c, history)``, so that the window reaches across calls. False starts each
            call from a history of zeros.

    Shape:
        - input: (T, B, I) for T steps of B sequences, (T, I) for one, or a `PackedSequence`.
        - hx: Optional ``(h_0, c_0)``, of (L·D, B, P) and (L·D, B, H). Zeros by default.
        - lengths: Optional (B,). Later steps output zeros, and leave the state alone.
        - resets: Optional (T, B) bools, true where a new sequence starts from a state of zeros.
        - Returns ``output, (h_n, c_n)``: (T, B, D·P), and a state like `hx`.

    Example:
        >>> lstm = QuasiLSTM(10, 20, num_layers=2)
        >>> output, (h_n, c_n) = lstm(torch.randn(5, 3, 10), lengths=[5, 2, 4])
        >>> output.shape, h_n.shape
        (torch.Size([5, 3, 20]), torch.Size([2, 3, 20]))
        >>> next_output, state = lstm(torch.randn(1, 3, 10), (h_n, c_n))
    """

    _kind = "quasi_lstm"
    _version = QUASI_VERSION


class QuasiGRU(RNNBase, GRUInterface):
    """A faster replacement for `nn.GRU`. It takes the same arguments, and has the same shapes.

    It is `QuasiLSTM`'s cell at half the width, with both parts of that state side by side as its
    output. So it has about half the parameters of a GRU of the same `hidden_size`. It has to be
    trained: a GRU's weights do not fit it.

    Args:
        input_size: I, the features of each step of the input.
        hidden_size: H, the features of the state. It must be 2 at least.
        num_layers: L, the layers in the stack.
        bias: Whether the gates have biases.
        batch_first: Inputs and outputs have the batch first, and time second. States never do.
        dropout: The chance of dropping each output of each layer but the last, in training.
        bidirectional: Give each layer a reversed one, and join their outputs. D is then 2, else 1.
        device: Where the parameters are made.
        dtype: The parameters' dtype.
        window: How many steps of the input the gates see. 2 helps on text.
        zoneout: The chance that a pair of units keeps its state for a step in training.
        carry_history: With a window above 1, a call that passes a state needs this. True makes the
            state ``(h, history)``, so that the window reaches across calls. False starts each
            call from a history of zeros.

    Shape:
        - input: (T, B, I) for T steps of B sequences, (T, I) for one, or a `PackedSequence`.
        - hx: Optional (L·D, B, H). Zeros by default.
        - lengths: Optional (B,). Later steps output zeros, and leave the state alone.
        - resets: Optional (T, B) bools, true where a new sequence starts from a state of zeros.
        - Returns ``output, h_n``: (T, B, D·H), and a state like `hx`.

    Example:
        >>> gru = QuasiGRU(10, 20, bidirectional=True)
        >>> output, h_n = gru(torch.randn(5, 3, 10))
        >>> output.shape, h_n.shape
        (torch.Size([5, 3, 40]), torch.Size([2, 3, 20]))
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
