"""Whether an operator may do a module's work, or the module has to be called."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

Parameters = tuple[list[Tensor], list[Tensor]]


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling `module` would do no more than run the `forward` of `kind`."""
    return not (
        type(module) is not kind
        or "forward" in module.__dict__
        or module._compiled_call_impl is not None
        or module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_backward_pre_hooks
        or torch_module._global_backward_hooks
    )


def plain_parameters(linears: Iterable[nn.Module]) -> Parameters | None:
    """Return the weights and any biases, if calling the modules would do no more than use them."""
    weights: list[Any] = []
    biases: list[Any] = []
    for linear in linears:
        if not is_plain(linear, nn.Linear):
            return None
        weight, bias = linear.weight, linear.bias
        # A tensor subclass, such as a quantized weight, knows F.linear but not our operator.
        if type(weight) not in (nn.Parameter, Tensor) and not torch.compiler.is_exporting():
            return None
        weights.append(weight)
        if bias is not None:
            biases.append(bias)
    return (weights, biases) if len(biases) in (0, len(weights)) else None
