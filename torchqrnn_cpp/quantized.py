"""Layers with int8 weights, for inference on the CPU.

`quantize` makes them, and so does torch's `quantize_dynamic`. A `QRNN` keeps its class: only each
layer's `linear` is replaced.
"""

import copy
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]
from torch.nn.utils.parametrize import type_before_parametrizations

from ._adapters import QuasiGRUAdapter, QuasiLSTMAdapter
from ._core import hooks
from ._core.arguments import Sequences
from ._core.int8 import Int8Linear
from ._core.native import extension, ops
from ._rnn.base import RNNBase
from ._rnn.checkpoints import QUASI_VERSION
from ._rnn.interface import GRUInterface, LSTMInterface, RNNInterface, StackState
from .layer import QRNNLayer
from .lstm import DropInInterface, DropInLSTM
from .quasi import QuasiGRU, QuasiLSTM

_OPTIONS = (
    "input_size", "hidden_size", "num_layers", "bias", "batch_first", "dropout", "bidirectional",
    "proj_size", "window", "zoneout", "carry_history",
)  # fmt: skip


def _float16_linear(weight: Tensor, bias: Tensor | None) -> nn.Module:
    from torch.ao.nn.quantized import dynamic

    linear = dynamic.Linear(weight.size(1), weight.size(0), dtype=torch.float16)
    linear.set_weight_bias(
        weight.detach().float().cpu(), None if bias is None else bias.detach().cpu()
    )
    return linear


class _Quantized(RNNInterface):
    """Its `products` are quantized linear maps, and its cells are float32."""

    __jit_unused_properties__ = [*RNNInterface.__jit_unused_properties__, "_has_int8_linears"]  # noqa: RUF012
    __constants__ = [*RNNInterface.__constants__, "_has_int8_linears"]  # noqa: RUF012

    def __init__(self, lstm: RNNBase, qconfig: Any) -> None:
        """Only the weights' dtype is read from `qconfig`. If that is None, the weights are int8."""
        super().__init__()
        dtype = torch.qint8 if qconfig is None else qconfig.weight().dtype
        if dtype not in (torch.qint8, torch.float16):
            raise ValueError(f"Weights can be quantized to qint8 or float16, got {dtype}")
        product = Int8Linear if dtype == torch.qint8 else _float16_linear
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
                products[name] = product(weight, bias if name == names[0] else None)
        self.products: Any = nn.ModuleDict(products)
        self._shapes = [size for name in products for size in getattr(lstm, name).shape]
        self._tensor_names = " ".join(f"{name} coefficients" for name in weights)
        self.train(lstm.training)

    @classmethod
    def from_float(cls, lstm: RNNBase) -> "_Quantized":
        """`quantize_dynamic` calls this."""
        return cls(lstm, lstm.qconfig)

    @property
    def _has_int8_linears(self) -> bool:
        """False for torch's Linears, which hold float16 weights, or come from an older pickle."""
        return type(self.products["weight_ih_l0"]) is Int8Linear

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Torch's quantized Linear would take weights of any shape.
        for index, name in enumerate(self.products):
            key = f"{prefix}products.{name}."
            packed = state_dict.get(key + "_packed_params._packed_params", [None])
            stored = state_dict.get(key + "weight", packed[0])
            found = "none" if stored is None else list(stored.shape)
            if found != (expected := self._shapes[2 * index : 2 * index + 2]):
                raise RuntimeError(
                    f"The checkpoint must hold a quantized '{prefix}{name}' of shape {expected}, "
                    f"got {found}. Load float weights before quantizing."
                )
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _run(self, sequences: Sequences, state: StackState) -> list[Tensor]:
        if not self._has_int8_linears:
            return self._run_torchs_products(sequences, state)
        tensors: list[Tensor] = []
        for linear in self.products.values():
            tensors += (
                [linear.weight, linear.coefficients]
                if is_scripting()
                else hooks.fused_tensors(linear)
            )
        return self._run_in_engine(sequences, state, tensors, self._tensor_names)

    def _run_torchs_products(self, sequences: Sequences, state: StackState) -> list[Tensor]:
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

    __jit_unused_properties__ = [*_Quantized.__jit_unused_properties__, "_kind"]  # noqa: RUF012


class QuantizedQuasiLSTM(_Quantized, LSTMInterface):
    """A quantized `QuasiLSTM`."""

    _kind = "quasi_lstm"
    _version = QUASI_VERSION


class QuantizedQuasiGRU(_Quantized, GRUInterface):
    """A quantized `QuasiGRU`."""

    _kind = "quasi_gru"
    _version = QUASI_VERSION


_QUANTIZED: dict[Any, type[_Quantized]] = {
    DropInLSTM: QuantizedDropInLSTM,
    QuasiLSTM: QuantizedQuasiLSTM,
    QuasiLSTMAdapter: QuantizedQuasiLSTM,
    QuasiGRU: QuantizedQuasiGRU,
    QuasiGRUAdapter: QuantizedQuasiGRU,
}

# Torch is retiring its quantization.
with suppress(ImportError):
    from torch.ao.quantization import quantization_mappings

    quantization_mappings.DEFAULT_DYNAMIC_QUANT_MODULE_MAPPINGS.update(_QUANTIZED)


def quantize(model: nn.Module) -> nn.Module:
    """Return a copy of `model`, in eval mode, whose recurrent layers have int8 weights.

    It takes each `QuasiLSTM`, `QuasiGRU`, `DropInLSTM` and `QRNNLayer`, and leaves all other
    modules in float. The copy is for inference on the CPU, with float32 inputs.

    Args:
        model: One of those layers, or a model that holds some.

    Raises:
        ValueError: There is no such layer, or one has hooks or a subclass that would be lost.

    Example:
        >>> lstm, x = QuasiLSTM(10, 20), torch.randn(5, 3, 10)
        >>> torch.allclose(quantize(lstm)(x)[0], lstm(x)[0], atol=0.02)
        True
    """
    # This is deepcopy's memo. It puts each of these where the original stood, even a shared one.
    copies: dict[int, Any] = {}
    for name, module in model.named_modules():
        kind = type_before_parametrizations(module)
        if isinstance(module, QRNNLayer) and hooks.is_plain(linear := module.linear, nn.Linear):
            copies[id(linear)] = Int8Linear(linear.weight, linear.bias)
        elif isinstance(module, RNNBase) and kind in _QUANTIZED and hooks.is_plain(module, kind):
            copies[id(module)] = _QUANTIZED[kind](module, None)
        elif isinstance(module, (QRNNLayer, RNNBase)):
            raise ValueError(
                f"Quantizing the {kind.__name__} '{name}' would lose what a subclass, a hook or "
                "a replaced linear adds to it. Load its weights into a plain layer first."
            )
    if not copies:
        raise ValueError("The model holds no QuasiLSTM, QuasiGRU, DropInLSTM or QRNNLayer in float")
    return copy.deepcopy(model, copies).eval()
