"""A QRNN with the interface of `nn.LSTM`."""

import math
import warnings
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]

from ._arguments import check_probabilities, check_sizes, warn_unless_flags
from ._lstm_interface import LSTMInterface
from ._native import extension
from ._placement import chunks_of
from ._plain import parameter_of
from ._replacing import carry_over, nothing_to_replace
from ._scripting.lstm import StackState
from ._stack import Sequences, StackCall, call_stack

_RECURRENT_PREFIXES = ("weight_hh_l", "bias_hh_l")

Model = TypeVar("Model", bound=nn.Module)


def _no_recurrent_weights(name: str) -> str:
    return (
        f"DropInLSTM has no '{name}' with stages=1, which has no hidden-to-hidden product. Set "
        f"stages=2, or apply this to '{name.replace('_hh_', '_ih_')}', whose rows are Z, F and O."
    )


def _add_to_rows(bias: Any, first: int, values: Tensor) -> None:
    """A slice of a bias that FSDP2 has sharded is a copy, so this adds to the whole."""
    addend = nn.functional.pad(values, (first, len(bias) - first - len(values)))
    if hasattr(bias, "device_mesh"):
        addend = type(bias).from_local(addend, bias.device_mesh)
    bias += addend


class DropInLSTM(LSTMInterface):
    """Takes and returns what `nn.LSTM` does, and computes a QRNN.

    With one stage, the rows of `weight_ih_l0` are the gates Z, F and O of fo-pooling. With two,
    they are Z1, F1, Z2 and F2 of two f-poolings, whose cells are c and h, and `weight_hh_l0` adds c
    at this step and the last to Z2 and F2. F has the LSTM's sign: its sigmoid is the share kept.

    Args:
        stages: 1 is the fastest; 2 learns nearly as well as an LSTM.
        window: How many steps each layer's linear map sees.
        zoneout: The chance that a unit keeps its state for a step in training.
        forget_bias: Added to the bias of F or F1 by `reset_parameters`.
        carry_history: Make the state ``(h, c, history)``, so that a window reaches across calls.
    """

    __jit_unused_properties__ = ["all_weights", "_flat_weights"]  # noqa: RUF012

    # Modules pickled by version 0.1 lack this.
    stages = 1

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
        carry_history: bool = False,
    ) -> None:
        super().__init__()
        check_sizes(input_size=input_size, hidden_size=hidden_size)
        check_sizes(num_layers=num_layers, window=window, stages=stages)
        if stages > 2:
            raise ValueError(f"stages must be 1 or 2, got {stages}")
        warn_unless_flags(bias=bias, batch_first=batch_first, bidirectional=bidirectional)
        check_probabilities(dropout=dropout, zoneout=zoneout)
        if not 0 <= proj_size < hidden_size:
            raise ValueError(f"proj_size must be in [0, {hidden_size}), got {proj_size}")
        if forget_bias and not bias:
            raise ValueError(f"forget_bias={forget_bias} needs bias=True, got False")
        if carry_history and bidirectional:
            raise ValueError("carry_history=True needs bidirectional=False, got True")
        if dropout > 0 and num_layers == 1:
            warnings.warn(
                f"dropout acts between layers, so dropout={dropout} does nothing with num_layers=1",
                stacklevel=2,
            )
        self.input_size = int(input_size)
        self.hidden_size = int(hidden_size)
        self.num_layers = int(num_layers)
        self.bias = bias
        self.batch_first = batch_first
        self.dropout = float(dropout)
        self.bidirectional = bidirectional
        self.proj_size = int(proj_size)
        self.stages = int(stages)
        self.window = int(window)
        self.zoneout = float(zoneout)
        self.forget_bias = forget_bias
        self.carry_history = carry_history
        # A set, so that DataParallel's shallow replicas share it.
        self._warned: set[str] = set()

        directions = ["", "_reverse"] if bidirectional else [""]
        self._all_weights: list[list[str]] = []
        for layer in range(num_layers):
            features = (proj_size or hidden_size) * len(directions) if layer else input_size
            shapes = extension.parameter_shapes(
                self._kind, window * features, hidden_size, proj_size, bool(bias)
            )
            for direction in directions:
                names = [f"{name}_l{layer}{direction}" for name, _ in shapes]
                for name, (_, shape) in zip(names, shapes, strict=True):
                    setattr(
                        self, name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
                    )
                self._all_weights.append(names)
        self._flat_weights_names = [name for names in self._all_weights for name in names]
        self.reset_parameters()

    @property
    def all_weights(self) -> list[list[Tensor]]:
        return [[getattr(self, name) for name in names] for names in self._all_weights]

    @property
    def _flat_weights(self) -> list[Tensor]:
        return [parameter_of(self, name) for name in self._flat_weights_names]

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)
        if not self.bias or (self.stages == 1 and not self.forget_bias):
            return
        units = self.hidden_size
        for names in self._all_weights:
            bias = getattr(self, names[self.stages])
            with torch.no_grad():
                if self.stages == 2:
                    # So that some cells copy the input and others remember.
                    _add_to_rows(bias, units, torch.linspace(-3, 3, units, device=bias.device))
                _add_to_rows(
                    bias,
                    units,
                    torch.full((units,), self.forget_bias, device=bias.device, dtype=bias.dtype),
                )

    def _run(self, sequences: Sequences, state: StackState) -> list[Tensor]:
        # The weights are looked up at each call: weight drop and parametrizations replace them.
        call = StackCall(
            *sequences, self._flat_weights, " ".join(self._all_weights[0]), self._kind,
            [self.window], [0, 1] * self.num_layers if bool(self.bidirectional) else [0],
            [float(self.zoneout)], self.training, bool(self.batch_first),
            "with_history" if self.carry_history else "cells", *state,
            bidirectional=bool(self.bidirectional), dropout=self.dropout,
            chunks=0 if is_scripting() else chunks_of(self),
        )  # fmt: skip
        return call_stack(call)

    def __prepare_scriptable__(self) -> nn.Module:
        # TorchScript takes an attribute's type from here, and its value from the property.
        self.__dict__["_flat_weights"] = [torch.empty(0)]
        return super().__prepare_scriptable__()

    def __getattr__(self, name: str) -> Any:
        if name.startswith(_RECURRENT_PREFIXES) and self.stages == 1:
            raise AttributeError(_no_recurrent_weights(name))
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith(_RECURRENT_PREFIXES) and self.stages == 1:
            raise AttributeError(_no_recurrent_weights(name))
        if name == "qconfig" and value is None:
            warnings.warn(
                "Quantization leaves this DropInLSTM as it is. To include it, name its class: "
                "quantize_dynamic(model, {DropInLSTM, nn.Linear}).",
                stacklevel=2,
            )
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Weight drop and parametrizations store a weight under a longer name.
        shapes = {
            key.removeprefix(prefix).removeprefix("parametrizations."): value.shape
            for key, value in state_dict.items()
            if key.startswith(prefix) and isinstance(value, Tensor) and value.dim() == 2
        }
        self._check_kind_of_checkpoint(shapes, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _check_kind_of_checkpoint(self, shapes: dict[str, torch.Size], prefix: str) -> None:
        stages = self.stages
        if "weight_hr_l0" in shapes or (
            shapes.get("weight_ih_l0", [0])[0] == 3 * self.hidden_size and not self.proj_size
        ):
            stages = 1
        for name, (rows, columns) in shapes.items():
            if not name.startswith("weight_hh_l0"):
                continue
            # Ours never has more rows than columns.
            if rows > columns and (name == "weight_hh_l0" or rows == 4 * self.hidden_size):
                raise RuntimeError(
                    f"The checkpoint holds an LSTM's weights ('{prefix}{name}'). They cannot be "
                    "converted: a QRNN must be retrained. Leave those keys out to load the rest."
                )
            stages = 2
        if stages != self.stages:
            raise RuntimeError(
                f"The checkpoint holds a DropInLSTM with stages={stages}, and this one has "
                f"stages={self.stages}."
            )


def _drop_in_for(lstm: nn.LSTM, options: dict[str, Any]) -> DropInLSTM:
    like = next(lstm.parameters())
    return DropInLSTM(
        lstm.input_size, lstm.hidden_size, lstm.num_layers, lstm.bias, lstm.batch_first,
        lstm.dropout, lstm.bidirectional, lstm.proj_size, like.device, like.dtype, **options,
    ).train(lstm.training)  # fmt: skip


def replace_lstm(model: Model, **options: Any) -> Model:
    """Swap every `nn.LSTM` in `model` for a fresh `DropInLSTM`, in place, and return the model.

    `options` go to each `DropInLSTM`. If `model` is itself an LSTM, its replacement is returned.
    Hooks, parametrizations and frozen parameters are carried over; a warning names whatever is not.
    Create the optimizer afterwards.
    """
    # Build them all first, so that a refused option leaves the model as it was.
    replacements: dict[nn.Module | None, Any] = {}
    for path, module in model.named_modules():
        if isinstance(module, nn.LSTM):
            replacements[module] = _drop_in_for(module, options)
            if lost := carry_over(module, replacements[module], model):
                warnings.warn(
                    f"The DropInLSTM that replaces '{path or 'model'}' lacks {'; '.join(lost)}.",
                    stacklevel=2,
                )
    if not replacements:
        warnings.warn(nothing_to_replace(model), stacklevel=2)
    for parent in list(model.modules()):
        # named_children() would skip the second name of a shared module.
        for name, child in list(parent._modules.items()):
            if child in replacements:
                setattr(parent, name, replacements[child])
    replaced: Model = replacements.get(model, model)
    return replaced
