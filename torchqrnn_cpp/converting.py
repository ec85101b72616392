"""Turn a model's LSTMs and GRUs into `QuasiLSTM`s and `QuasiGRU`s, in place."""

from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ._adapters import adapted
from ._derived import holds_tensors, settle_spectral_norms, sources_for, weight_hooks
from ._rnn_base import RNNBase
from ._warning import warn
from .quasi import QuasiGRU, QuasiLSTM

Model = TypeVar("Model", bound=nn.Module)

_OPTIONS = ("window", "zoneout", "carry_history")


def convert(model: Model, *, keep_class: bool = False, **options: Any) -> Model:
    """Turn every `nn.LSTM` in `model` into a `QuasiLSTM`, and every `nn.GRU` into a `QuasiGRU`.

    They get fresh values, and `options`. Each module and each parameter stays the same object, so
    hooks and an optimizer that has not stepped yet follow. A subclass keeps its class and its
    methods. One warning names whatever is left or removed. Returns `model`.

    Args:
        keep_class: Keep plain modules instances of torch's classes too. The compiler then breaks
            its graph there.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise TypeError(
            f"convert takes the options {', '.join(_OPTIONS)}, got {', '.join(unknown)}"
        )
    plans, notes = [], []
    for path, module in model.named_modules():
        name = f"'{path or 'model'}'"
        if isinstance(module, (nn.LSTM, nn.GRU)) and not isinstance(module, RNNBase):
            fresh = _fresh_layer(module, options)
            _check_weights(name, module, fresh, model)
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


def _check_weights(label: str, module: nn.RNNBase, fresh: RNNBase, model: nn.Module) -> None:
    derived = [name for name, _ in weight_hooks(module).values()]
    others = {
        parameter
        for other in model.modules()
        if not isinstance(other, (nn.LSTM, nn.GRU))
        for parameter in other.parameters(recurse=False)
    }
    for name, values in fresh.named_parameters():
        if name in derived or parametrize.is_parametrized(module, name):
            continue
        parameter = module._parameters.get(_stored_name(module, name))
        if parameter is None:
            raise ValueError(f"{name} of {label} is no parameter. Convert before you replace it.")
        if parameter in others and parameter.shape != values.shape:
            raise ValueError(
                f"{name} of {label} is tied to another layer's parameter, and would change its "
                f"shape from {list(parameter.shape)} to {list(values.shape)}. Untie it first."
            )


def _remove_misfits(module: Any, fresh: RNNBase) -> Iterator[str]:
    """Remove, and name, what computes a weight from tensors that the new shapes do not fit."""
    for key, (name, hook) in weight_hooks(module).items():
        hook.remove(module)
        del module._forward_pre_hooks[key]
        yield f"the hook {type(hook).__name__} on {name}"
    for name, steps in list(getattr(module, "parametrizations", {}).items()):
        if not hasattr(fresh, name) or (
            any(map(holds_tensors, steps))
            and getattr(module, name).shape != getattr(fresh, name).shape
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
    # Only a change of dtype makes autograd forget the shape that an earlier graph saw.
    parameter.data = values.new_empty(0, dtype=torch.half if values.itemsize > 2 else torch.float)
    parameter.data, parameter.grad = values, None
