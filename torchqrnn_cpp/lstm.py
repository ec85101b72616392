"""A QRNN with the interface of `nn.LSTM`."""

from typing import Any

import torch
from torch import Tensor, nn

from ._core.arguments import check_sizes
from ._rnn.base import RNNBase
from ._rnn.interface import LSTMInterface

_RECURRENT_PREFIXES = ("weight_hh_l", "bias_hh_l")


def _no_recurrent_weights(name: str) -> str:
    return (
        f"DropInLSTM has no '{name}' with stages=1, which has no hidden-to-hidden product. Use "
        f"QuasiLSTM, or apply this to '{name.replace('_hh_', '_ih_')}', whose rows are Z, F and O."
    )


def _add_to_rows(bias: Any, first: int, values: Tensor) -> None:
    """A slice of a bias that FSDP2 has sharded is a copy, so this adds to the whole."""
    addend = nn.functional.pad(values, (first, len(bias) - first - len(values)))
    if hasattr(bias, "device_mesh"):
        addend = type(bias).from_local(addend, bias.device_mesh)
    bias += addend


class DropInInterface(LSTMInterface):
    """What DropInLSTM shares with its quantized form."""

    # Modules pickled by version 0.1 lack this.
    stages = 1

    @property
    def _kind(self) -> str:  # type: ignore[override]
        return "two_stages" if self.stages == 2 else "lstm"


class DropInLSTM(RNNBase, DropInInterface):
    """The paper's layer behind the interface of `nn.LSTM`. It is fast, but learns far less.

    The rows of `weight_ih_l0` are the gates Z, F and O of fo-pooling. F has the LSTM's sign: its
    sigmoid is the share of the cell that is kept. The layer ignores `h_0`.

    It has the arguments and the shapes of `QuasiLSTM`, which suits new models better. These differ:

    Args:
        stages: 2 is only for opening stored weights. The manual describes that layer.
        window: How many steps each layer's linear map sees.
        zoneout: The chance that a unit keeps its state for a step in training.
        forget_bias: Added to the bias of F or F1 by `reset_parameters`.
        carry_history: With a window above 1, a call that passes a state needs this. True makes the
            state ``(h, c, history)``, so that the window reaches across calls. False starts each
            call from a history of zeros.

    Example:
        >>> output, (h_n, c_n) = DropInLSTM(10, 20, window=2)(torch.randn(5, 3, 10))
        >>> output.shape, c_n.shape
        (torch.Size([5, 3, 20]), torch.Size([1, 3, 20]))
    """

    __jit_unused_properties__ = [*RNNBase.__jit_unused_properties__, "_kind"]  # noqa: RUF012

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        stages: int = 1,
        window: int = 1,
        zoneout: float = 0.0,
        forget_bias: float = 0.0,
        carry_history: bool | None = None,
    ) -> None:
        check_sizes(stages=stages)
        if stages > 2:
            raise ValueError(f"stages must be 1 or 2, got {stages}")
        if forget_bias and not bias:
            raise ValueError(f"forget_bias={forget_bias} needs bias=True, got False")
        self.stages = int(stages)
        self.forget_bias = forget_bias
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional,
            proj_size, device, dtype, window=window, zoneout=zoneout, carry_history=carry_history,
        )  # fmt: skip

    def _shift_initial_values(self, name: str, values: Tensor) -> None:
        if not name.startswith("bias_ih"):
            return
        units, device = self.hidden_size, values.device
        if self.stages == 2:
            # This spread lets some cells copy the input and others remember.
            _add_to_rows(values, units, torch.linspace(-3, 3, units, device=device))
        if self.forget_bias:
            shift = torch.full((units,), self.forget_bias, device=device, dtype=values.dtype)
            _add_to_rows(values, units, shift)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(_RECURRENT_PREFIXES) and self.stages == 1:
            raise AttributeError(_no_recurrent_weights(name))
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith(_RECURRENT_PREFIXES) and self.stages == 1:
            raise AttributeError(_no_recurrent_weights(name))
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        ih_shape, hh_shape = (
            getattr(state_dict.get(f"{prefix}weight_{kind}_l0"), "shape", [])
            for kind in ("ih", "hh")
        )
        if len(hh_shape) == 2:
            # An nn.LSTM's weight_hh has more rows than columns. `check_kind` refuses that one.
            stages = 2 if hh_shape[0] <= hh_shape[1] else self.stages
        elif self.proj_size:
            # With a projection, one stage and two can have the same weight_ih.
            stages = 1 if f"{prefix}weight_hr_l0" in state_dict else self.stages
        else:
            stages = 1 if ih_shape and ih_shape[0] == 3 * self.hidden_size else self.stages
        if stages != self.stages:
            raise RuntimeError(
                f"The checkpoint holds a layer with stages={stages}, and this one has "
                f"stages={self.stages}."
            )
        super()._load_from_state_dict(state_dict, prefix, *rest)
