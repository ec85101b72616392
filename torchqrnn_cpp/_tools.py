"""Tools that work through a module's hooks or weights: what they expect, and what is refused."""

from functools import partial
from typing import Any, NoReturn

from torch import nn

_RECIPE = (
    "Take them with torch.func: vmap(grad(loss), in_dims=(None, 0)) over a functional_call, as in "
    "docs/deployment.md."
)


def is_expanded(weight: object) -> bool:
    """By name, since torch keeps that class private."""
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
            f"Opacus and expanded weights cannot take per-example gradients of {name}. {_RECIPE}"
        )


def refuse_static_int8(name: str) -> NoReturn:
    raise RuntimeError(
        f"{name} has dynamic int8 only. Use quantize_dynamic, or set its qconfig to None before "
        "prepare, and dequantize its input."
    )


def is_static_int8(linear: nn.Module) -> bool:
    return type(linear).__module__ == "torch.ao.nn.quantized.modules.linear"
