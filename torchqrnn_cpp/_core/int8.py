"""A linear map with int8 weights, in the form that csrc/ops/quantized.h describes."""

from typing import Any

import torch
from torch import Tensor, nn

from .._legacy import take_packed_linear
from .native import ops

_LARGEST_WEIGHT = 127


class Int8Linear(nn.Module):
    """Each row of the weight has its own scale, and so does each token of the input."""

    weight: Tensor
    #: Each row's scale, sum of weights, and bias.
    coefficients: Tensor

    @torch.no_grad()
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        """`weight` may be one that torch has quantized already."""
        super().__init__()
        values = weight.dequantize() if weight.is_quantized else weight.float().cpu()
        if not values.isfinite().all():
            raise ValueError("A weight that holds NaN or infinity cannot be quantized")
        scales = _symmetric_scales(weight)
        if scales is None:
            scales = values.abs().amax(1) / _LARGEST_WEIGHT
        scales = scales.float().clamp_min(torch.finfo(torch.float32).tiny)
        codes = (values / scales[:, None]).round()
        bias = torch.zeros_like(scales) if bias is None else bias.float().cpu()
        self.register_buffer("weight", codes.to(torch.int8).contiguous())
        self.register_buffer("coefficients", torch.stack([scales, codes.sum(1), bias]))

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = ops._int8_linear(input, self.weight, self.coefficients)
        return output

    def extra_repr(self) -> str:
        return f"{self.weight.size(1)}, {self.weight.size(0)}"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (packed := take_packed_linear(state_dict, prefix)) is not None:
            state_dict.update(Int8Linear(*packed).state_dict(prefix=prefix))
        # Torch would truncate float weights to int8 without a word.
        stored = state_dict.get(prefix + "weight", self.weight)
        if stored.dtype != torch.int8:
            raise RuntimeError(
                f"The checkpoint must hold '{prefix}weight' in int8, got {stored.dtype}. Load "
                "float weights before quantizing."
            )
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _symmetric_scales(weight: Tensor) -> Tensor | None:
    """Return each row's scale, if torch has quantized the weight with zero points of 0.

    With its own scales, such a weight keeps its int8 values, and is not rounded a second time.
    """
    if weight.dtype != torch.qint8:
        return None
    if weight.qscheme() == torch.per_tensor_affine:
        scales = torch.full((len(weight),), weight.q_scale(), device="cpu")
        return None if weight.q_zero_point() else scales
    return None if weight.q_per_channel_zero_points().any() else weight.q_per_channel_scales()


def replace_torchs_int8_linear(linear: nn.Module) -> nn.Module:
    """Return an `Int8Linear` for torch's dynamic int8 Linear, and any other module as it is."""
    is_torchs = type(linear).__module__ == "torch.ao.nn.quantized.dynamic.modules.linear"
    given: Any = linear
    if is_torchs and given._packed_params.dtype == torch.qint8:
        return Int8Linear(given.weight(), given.bias()).train(linear.training)
    return linear
