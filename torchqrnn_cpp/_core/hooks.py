"""Whether the engine may do a module's work, or the module has to be called.

There is one rule. An `nn.Linear` or an `Int8Linear` without hooks is fused into the engine, and any
other `linear` is called. The rest of this file is about calling one.
"""

from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.overrides import TorchFunctionMode

from .int8 import Int8Linear
from .native import ops


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling `module` would do no more than run the `forward` of `kind`."""
    # A parametrization derives a class of its own, which only adds properties for the weights.
    has_kind = (
        type(module) is kind or nn.utils.parametrize.type_before_parametrizations(module) is kind
    )
    return has_kind and not (
        "forward" in module.__dict__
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


def _is_ordinary(tensor: Tensor | None) -> bool:
    """A tensor subclass, such as a quantized weight, knows F.linear but not our operators."""
    return type(tensor) in (nn.Parameter, Tensor, type(None)) or torch.compiler.is_exporting()


def fused_names(linear: nn.Module) -> str:
    """Return the engine's names for the tensors of `linear`, or nothing if it has to be called."""
    if is_plain(linear, nn.Linear) and all(map(_is_ordinary, linear._parameters.values())):
        has_bias = linear._parameters.get("bias", True) is not None
        return "weight_ih bias_ih" if has_bias else "weight_ih"
    return "weight_ih coefficients" if is_plain(linear, Int8Linear) else ""


def fused_tensors(linear: Any) -> list[Tensor]:
    """Return the tensors that `fused_names` names."""
    if type(linear) is Int8Linear:
        buffers: dict[str, Any] = linear._buffers
        return [buffers["weight"], buffers["coefficients"]]
    weight, bias = parameter_of(linear, "weight"), parameter_of(linear, "bias")
    return [weight] if bias is None else [weight, bias]


def parameter_of(module: nn.Module, name: str) -> Any:
    """It is getattr, but avoids nn.Module's fallback, whose time shows in a small call."""
    registered = module._parameters
    is_registered = name in registered and name not in module.__dict__
    return registered[name] if is_registered else getattr(module, name)


class _GuardedLinear(TorchFunctionMode):
    """Sends `F.linear` to our operator, which guards against a fault of cuBLAS.

    In half precision, some of its split-K kernels drop the last terms of a sum, and so the last
    tokens of a weight's gradient. csrc/ops/backend/cublas.cpp has the guard.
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
    with _GuardedLinear():
        return linear(input)


def is_expanded(weight: object) -> bool:
    """It goes by the name, since torch keeps that class private."""
    return type(weight).__name__ == "ExpandedWeight"


def per_example_batch_dim(module: Any) -> int | None:
    """Where Opacus or torch's expanded weights look for the batch, if either works on `module`."""
    for part in module.modules():
        for hook in part._backward_hooks.values():
            function = hook.func if isinstance(hook, partial) else None
            if str(getattr(function, "__module__", None)).startswith("opacus."):
                return 0 if hook.keywords["batch_first"] else 1
        for weight in part._parameters.values():
            if is_expanded(weight):
                return 0 if weight.batch_first else 1
    return None


def refuse_per_example_hooks(module: nn.Module, name: str) -> None:
    if per_example_batch_dim(module) is not None:
        raise RuntimeError(
            f"Opacus and expanded weights cannot take per-example gradients of {name}. Take them "
            "with torch.func: vmap(grad(loss), in_dims=(None, 0)) over a functional_call, as in "
            "docs/deployment.md."
        )


def refuse_static_int8(name: str) -> NoReturn:
    raise RuntimeError(
        f"{name} has dynamic int8 only. Use quantize_dynamic, or set its qconfig to None before "
        "prepare, and dequantize its input."
    )


def is_static_int8(linear: nn.Module) -> bool:
    return type(linear).__module__ == "torch.ao.nn.quantized.modules.linear"
