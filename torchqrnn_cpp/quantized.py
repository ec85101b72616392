"""What `torch.ao.quantization.quantize_dynamic` makes of the layers with an LSTM's interface.

A `QRNN` needs nothing here, since torch replaces each layer's `linear`.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.nn.quantized import dynamic
from torch.ao.quantization.quantization_mappings import DEFAULT_DYNAMIC_QUANT_MODULE_MAPPINGS

from ._adapters import QuasiGRUAdapter, QuasiLSTMAdapter
from ._core.arguments import Sequences
from ._core.native import extension, ops
from ._rnn.base import RNNBase
from ._rnn.checkpoints import QUASI_VERSION
from ._rnn.interface import GRUInterface, LSTMInterface, RNNInterface, StackState
from .lstm import DropInInterface, DropInLSTM
from .quasi import QuasiGRU, QuasiLSTM

_OPTIONS = (
    "input_size", "hidden_size", "num_layers", "bias", "batch_first", "dropout", "bidirectional",
    "proj_size", "window", "zoneout", "carry_history",
)  # fmt: skip


def _quantized_product(weight: Tensor, bias: Tensor | None, qconfig: Any) -> nn.Module:
    linear: Any = nn.Linear(weight.size(1), weight.size(0), bias=False, device="meta")
    linear.weight = nn.Parameter(weight.detach().float().cpu())
    if bias is not None:
        linear.bias = nn.Parameter(bias.detach().cpu())
    linear.qconfig = qconfig
    quantized: nn.Module = dynamic.Linear.from_float(linear)
    return quantized


class _Quantized(RNNInterface):
    """For inference on the CPU, with quantized products and float32 cells."""

    def __init__(self, lstm: RNNBase, qconfig: Any) -> None:
        super().__init__()
        for name in (
            *_OPTIONS,
            *(["stages", "forget_bias"] if isinstance(lstm, DropInLSTM) else []),
        ):
            setattr(self, name, getattr(lstm, name))
        self._warned: set[str] = set()
        products = {}
        for names in lstm._all_weights:
            weights = {name: getattr(lstm, name) for name in names if name.startswith("weight")}
            biases = [getattr(lstm, name).float() for name in names if name.startswith("bias")]
            bias = torch.stack(biases).sum(0) if biases else None
            if bias is not None and not isinstance(lstm, DropInLSTM):
                bias = bias * extension.bias_factors(self._kind, *weights.values())
            for name, weight in weights.items():
                products[name] = _quantized_product(
                    weight, bias if name == names[0] else None, qconfig
                )
        self.products: Any = nn.ModuleDict(products)
        self._shapes = [size for name in products for size in getattr(lstm, name).shape]
        self.train(lstm.training)

    @classmethod
    def from_float(cls, lstm: RNNBase) -> "_Quantized":
        return cls(lstm, lstm.qconfig)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Torch's quantized Linear would take weights of any shape.
        for index, name in enumerate(self.products):
            stored = state_dict.get(f"{prefix}products.{name}._packed_params._packed_params")
            expected = self._shapes[2 * index : 2 * index + 2]
            if stored is None or list(stored[0].shape) != expected:
                found = "none" if stored is None else list(stored[0].shape)
                raise RuntimeError(
                    f"The checkpoint must hold a quantized '{prefix}{name}' of shape {expected}, "
                    f"got {found}. Load float weights before quantizing."
                )
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _run(self, sequences: Sequences, state: StackState) -> list[Tensor]:
        data, lengths, resets, packing = sequences
        packed = [product._packed_params._packed_params for product in self.products.values()]
        results: list[Tensor] = ops._quantized_stack(
            data, packed, self._shapes, False, self.proj_size > 0, self.window,
            float(self.zoneout), float(self.dropout), self.training, bool(self.batch_first),
            bool(self.bidirectional), self._carries_history, *state, lengths, resets, packing,
            self._kind,
        )  # fmt: skip
        return results


class QuantizedDropInLSTM(_Quantized, DropInInterface):
    """A quantized `DropInLSTM`."""

    __jit_unused_properties__ = [*RNNInterface.__jit_unused_properties__, "_kind"]  # noqa: RUF012


class QuantizedQuasiLSTM(_Quantized, LSTMInterface):
    """A quantized `QuasiLSTM`."""

    _kind = "quasi_lstm"
    _version = QUASI_VERSION


class QuantizedQuasiGRU(_Quantized, GRUInterface):
    """A quantized `QuasiGRU`."""

    _kind = "quasi_gru"
    _version = QUASI_VERSION


DEFAULT_DYNAMIC_QUANT_MODULE_MAPPINGS.update(
    {
        DropInLSTM: QuantizedDropInLSTM,
        QuasiLSTM: QuantizedQuasiLSTM,
        QuasiLSTMAdapter: QuantizedQuasiLSTM,
        QuasiGRU: QuantizedQuasiGRU,
        QuasiGRUAdapter: QuantizedQuasiGRU,
    }
)
