"""Turn a model's LSTMs and GRUs into `QuasiLSTM`s and `QuasiGRU`s, in place."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ._adapters import adapted
from ._core.arguments import warn
from ._rnn.base import RNNBase, settle_spectral_norms, sources_for, weight_hooks
from .quasi import QuasiGRU, QuasiLSTM

Model = TypeVar("Model", bound=nn.Module)

_OPTIONS = ("window", "zoneout", "carry_history")


def convert(
    model: Model, *, keep_class: bool = False, discard: bool = False, **options: Any
) -> Model:
    """Turn every `nn.LSTM` in `model` into a `QuasiLSTM`, and every `nn.GRU` into a `QuasiGRU`.

    They get fresh values, so a layer that would lose something is refused, and then nothing has
    changed. Each module and each parameter stays the same object, so hooks and an optimizer that
    has not stepped yet follow. A subclass keeps its class and its methods. One warning names
    whatever is left or removed. For a model whose code is not your own, prefer `patched`.

    Args:
        model: An untrained model, or one layer. It is changed in place.
        keep_class: Keep plain modules instances of torch's classes too. The compiler then breaks
            its graph there.
        discard: Also replace weights that were trained, loaded, given their own start or frozen.
        options: `window`, `zoneout` and `carry_history`, for every layer.

    Returns:
        `model` itself.

    Example:
        >>> convert(nn.ModuleDict({"encoder": nn.GRU(10, 20)}), window=2)["encoder"]
        QuasiGRU(10, 20, window=2)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    check_option_names("convert", options)
    uses = Counter(
        _memory_of(parameter)
        for module in model.modules()
        for parameter in module._parameters.values()
        if parameter is not None
    )
    plans, notes = [], []
    for path, module in model.named_modules():
        name = f"'{path or 'model'}'"
        if isinstance(module, (nn.LSTM, nn.GRU)) and not isinstance(module, RNNBase):
            fresh = _fresh_layer(module, options)
            _check_can_convert(name, module, fresh, uses)
            if not discard:
                _check_nothing_is_lost(name, module)
            plans.append((name, module, fresh, _new_class(module, fresh, keep_class)))
        elif isinstance(module, (nn.RNN, nn.RNNCellBase)):
            notes.append(f"left the {type(module).__name__} {name} as it is")
    # Nothing has changed so far, and nothing is refused from here on.
    for name, module, fresh, new_class in plans:
        notes += [f"removed {what} of {name}" for what in _remove_misfits(module, fresh)]
        _become(module, fresh, new_class)
    if not plans:
        notes.insert(0, f"found no nn.LSTM or nn.GRU in this {type(model).__name__}")
    if notes:
        warn(f"convert {'; '.join(notes)}.")
    return model


def check_option_names(caller: str, options: dict[str, Any]) -> None:
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise TypeError(
            f"{caller} takes the options {', '.join(_OPTIONS)}, got {', '.join(unknown)}"
        )


def _fresh_layer(module: nn.RNNBase, options: dict[str, Any]) -> RNNBase:
    like = next(module.parameters())
    kind = QuasiLSTM if isinstance(module, nn.LSTM) else QuasiGRU
    projection: dict[str, Any] = {"proj_size": module.proj_size} if module.proj_size else {}
    # Torch's module has already warned of dropout in a single layer.
    return kind(
        module.input_size, module.hidden_size, module.num_layers, module.bias, module.batch_first,
        0, module.bidirectional, device=like.device, dtype=like.dtype, **projection, **options,
    )  # fmt: skip


def _new_class(module: nn.RNNBase, fresh: RNNBase, keep_class: bool) -> type[nn.Module]:
    own = parametrize.type_before_parametrizations(module)
    return type(fresh) if own in (nn.LSTM, nn.GRU) and not keep_class else adapted(own)


def _stored_name(module: nn.Module, name: str) -> str:
    """Weight drop keeps a weight under a longer name, and derives it at each call."""
    return f"{name}_raw" if f"{name}_raw" in module._parameters else name


def _memory_of(parameter: Tensor) -> Hashable:
    """Equal for parameters that are tied, as one object or through their `data`."""
    has_address = type(parameter) is nn.Parameter and not parameter.is_meta and parameter.numel()
    is_dense = has_address and parameter.layout == torch.strided
    return (parameter.device, parameter.data_ptr()) if is_dense else id(parameter)


def _replaced_parameters(module: nn.RNNBase) -> dict[str, Tensor]:
    """Return the parameters that store torch's weights and biases, but none that others added."""
    pattern = re.compile(r"(parametrizations\.)?(weight|bias)_(ih|hh|hr)_l\d+\w*(\.original\d*)?")
    named = module.named_parameters(remove_duplicate=False)
    return {name: parameter for name, parameter in named if pattern.fullmatch(name)}


def _check_can_convert(
    label: str, module: nn.RNNBase, fresh: RNNBase, uses: Counter[Hashable]
) -> None:
    if "forward" in vars(module):
        raise ValueError(
            f"The forward of {label} is wrapped, and would go on running torch's recurrence. Build "
            "the model inside torchqrnn_cpp.patched(), or convert it before it is wrapped."
        )
    derived = [name for name, _ in weight_hooks(module).values()]
    for name, _ in fresh.named_parameters():
        is_derived = name in derived or parametrize.is_parametrized(module, name)
        if not is_derived and module._parameters.get(_stored_name(module, name)) is None:
            raise ValueError(
                f"{name} of {label} is no parameter, so something else computes it for torch's "
                "shapes. Build the model inside torchqrnn_cpp.patched()."
            )
    for name, parameter in _replaced_parameters(module).items():
        if uses[_memory_of(parameter)] > 1:
            raise ValueError(
                f"{name} of {label} is tied to another parameter, which new values would change "
                "too. Build the model inside torchqrnn_cpp.patched(), or tie them afterwards."
            )


def _check_nothing_is_lost(label: str, module: nn.RNNBase) -> None:
    way_out = (
        "Build the model inside torchqrnn_cpp.patched(), so that its own code meets the new layer, "
        "or pass discard=True to get fresh values."
    )
    bound = 1 / math.sqrt(module.hidden_size)
    for name, parameter in _replaced_parameters(module).items():
        if not parameter.requires_grad:
            raise ValueError(
                f"{name} of {label} is frozen, so it would stay at random values. {way_out}"
            )
        # Weight norm's magnitudes (`_g`, `original0`) exceed the range even when untrained.
        if parameter.is_meta or name.endswith(("_g", ".original0")):
            continue
        # A value at the edge of the range may have been rounded past it.
        rounding = max(torch.finfo(parameter.dtype).eps, torch.finfo(torch.float32).eps)
        if not parameter.detach().abs().max().item() <= bound * (1 + rounding):
            raise ValueError(
                f"{name} of {label} lies outside torch's initial range of ±{bound:.3g}, so it was "
                f"trained, loaded or given its own start. convert would lose that. {way_out}"
            )


def _remove_misfits(module: Any, fresh: RNNBase) -> Iterator[str]:
    """Remove, and name, what computes a weight from tensors that the new shapes do not fit."""
    for key, (name, hook) in weight_hooks(module).items():
        hook.remove(module)
        del module._forward_pre_hooks[key]
        yield f"the hook {type(hook).__name__} on {name}"
    for name, steps in list(getattr(module, "parametrizations", {}).items()):
        # A parametrization that has tensors of its own fits one shape only.
        has_tensors = any([*step.parameters(), *step.buffers()] for step in steps)
        if not hasattr(fresh, name) or (
            has_tensors and getattr(module, name).shape != getattr(fresh, name).shape
        ):
            parametrize.remove_parametrizations(
                module, name, leave_parametrized=not steps.is_tensor
            )
            classes = " and ".join(type(step).__name__ for step in steps)
            yield f"the parametrization {classes} on {name}"


def _become(module: Any, fresh: RNNBase, new_class: type[nn.Module]) -> None:
    if parametrize.is_parametrized(module):
        # That class holds a property for each parametrized weight.
        new_class = type(
            f"Parametrized{new_class.__name__}", (new_class,), dict(vars(type(module)))
        )
    for name in ("_flat_weights", "_flat_weight_refs"):
        module.__dict__.pop(name, None)
    module.__class__ = new_class
    for name in module._flat_weights_names:
        if not hasattr(fresh, name):
            module._parameters.pop(_stored_name(module, name), None)
            module.__dict__.pop(name, None)
    for name in (*_OPTIONS, "_warned", "_all_weights", "_flat_weights_names"):
        setattr(module, name, getattr(fresh, name))
    for name, values in fresh.named_parameters():
        for parameter, own in sources_for(module, name, values.detach()):
            _refill(parameter, own)
        if name in module.__dict__:
            module.__dict__[name] = values.detach()
    settle_spectral_norms(module)


def _refill(parameter: Tensor, values: Tensor) -> None:
    values = values.share_memory_() if parameter.is_cpu and parameter.is_shared() else values
    # Only a change of dtype makes autograd forget the shape that an earlier graph saw.
    parameter.data = values.new_empty(0, dtype=torch.half if values.itemsize > 2 else torch.float)
    parameter.data, parameter.grad = values, None
