"""Whether an operator may do a module's work, or the module has to be called."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from ._native import ops

#: These hooks only compute a weight, so they need no input.
WEIGHT_HOOKS = (WeightNorm, SpectralNorm, BasePruningMethod)

#: The hooks of these only note which module is running, as for a count of flops.
_TRACKERS = ("torch.utils.module_tracker", "torch.distributed._tools.mod_tracker")


def _only_runs_forward(module: nn.Module) -> bool:
    """But for forward pre-hooks and global forward hooks."""
    return not (
        "forward" in module.__dict__
        or module._compiled_call_impl is not None
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or torch_module._global_backward_pre_hooks
        or torch_module._global_backward_hooks
    )


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling `module` would do no more than run the `forward` of `kind`."""
    return (
        type(module) is kind
        and _only_runs_forward(module)
        and not module._forward_pre_hooks
        and not torch_module._global_forward_pre_hooks
        and not torch_module._global_forward_hooks
    )


def parameter_of(module: nn.Module, name: str) -> Any:
    """As getattr, which on a module is slow enough for a small stack to feel it."""
    own = module._parameters
    return own[name] if name in own and name not in module.__dict__ else getattr(module, name)


def _is_product(linear: Any) -> bool:
    if is_plain(linear, nn.Linear):
        return _is_ordinary(parameter_of(linear, "weight"))
    global_hooks = (
        *torch_module._global_forward_pre_hooks.values(),
        *torch_module._global_forward_hooks.values(),
    )
    return (
        parametrize.type_before_parametrizations(linear) is nn.Linear
        and _only_runs_forward(linear)
        and all(isinstance(hook, WEIGHT_HOOKS) for hook in linear._forward_pre_hooks.values())
        and all(getattr(hook, "__module__", None) in _TRACKERS for hook in global_hooks)
        and all(_is_ordinary(parameter) for parameter in linear.parameters())
    )


def _is_ordinary(weight: Tensor) -> bool:
    """A tensor subclass, such as a quantized weight, knows F.linear but not our operator."""
    return type(weight) in (nn.Parameter, Tensor) or torch.compiler.is_exporting()


def are_products(linears: Sequence[nn.Module]) -> bool:
    """Whether each call would only multiply by a weight, and either all or none add a bias."""
    lack_bias = [linear._parameters.get("bias", True) is None for linear in linears]
    return all(map(_is_product, linears)) and all(lack_bias) == any(lack_bias)


def parameters_of(linear: Any) -> list[Tensor]:
    """Return a product's weight and any bias. Like a call, this computes a derived one once."""
    for hook in linear._forward_pre_hooks.values():
        hook(linear, ())
    weight, bias = parameter_of(linear, "weight"), parameter_of(linear, "bias")
    return [weight] if bias is None else [weight, bias]


def names_of(parameters: list[Tensor], layers: int) -> str:
    """What the stack operator calls those. It is TorchScript."""
    return "weight_ih bias_ih" if len(parameters) > layers else "weight_ih"


class _OwnProducts(TorchFunctionMode):
    """Sends `F.linear` to our operator, which guards against a fault of cuBLAS.

    In half precision, some of its split-K kernels drop the last terms of a sum, and so the last
    tokens of a weight's gradient. csrc/ops/linear/cuda.cpp has the guard.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear and len(args) > 1:
            input, weight = args[:2]
            bias = args[2] if len(args) > 2 else (kwargs or {}).get("bias")
            is_ours = _is_half_on_gpu(input) and input.dim() > 1 and weight.dim() == 2
            if is_ours and _is_ordinary(input) and _is_ordinary(weight):
                return ops._linear.default(input, weight, bias)
        return func(*args, **(kwargs or {}))


def _is_half_on_gpu(input: Tensor) -> bool:
    is_cast = input.dtype == torch.float32 and torch.is_autocast_enabled("cuda")
    return input.is_cuda and (is_cast or input.dtype in (torch.float16, torch.bfloat16))


def call_linear(linear: nn.Module, input: Tensor) -> Any:
    """Call a module that may be replaced or hooked, with the split-K guard on its `F.linear`s."""
    if not _is_half_on_gpu(input):
        return linear(input)
    with _OwnProducts():
        return linear(input)
