"""What a user has done to an `nn.LSTM`, carried over to its replacement or named as lost."""

import copy
import gc
import re
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from ._derived import holds_tensors, settle_spectral_norms

#: How many references lie between a scheduler and its optimizer's parameters.
_SEARCH_DEPTH = 8

# Each kind of hook that sees a call, and the attributes in which nn.Module keeps it.
_CALL_HOOKS = (
    ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"),
    ("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
    ("_backward_pre_hooks",),
    ("_backward_hooks", "_is_full_backward_hook"),
)
_CHECKPOINT_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def carry_over(lstm: nn.LSTM, new: nn.Module, model: nn.Module) -> list[str]:
    """Give `new` what it can take of `lstm`, a part of `model`. Return the rest, in words."""
    return [
        *_subclass(lstm),
        *_additions(lstm, new),
        *_carry_frozen(lstm, new),
        *_carry_parametrizations(lstm, new),
        *_carry_hooks(lstm, new),
        *_uses_of_the_tensors(lstm, model),
        *_other_holders(lstm, model),
    ]


def what_is_left(model: nn.Module, has_lstm: bool) -> str:
    others = {
        path or "model": type(part).__name__
        for path, part in model.named_modules()
        if isinstance(part, (nn.RNNBase, nn.RNNCellBase)) and not isinstance(part, nn.LSTM)
    }
    notes = [] if has_lstm else [f"found no nn.LSTM in this {type(model).__name__}"]
    if others:
        kinds = " or ".join(sorted(set(others.values())))
        notes.append(f"does not replace {kinds}, and left {', '.join(map(repr, others))}")
    return f"replace_lstm {'. It '.join(notes)}." if notes else ""


def _subclass(lstm: nn.LSTM) -> Iterator[str]:
    """Its methods are written against nn.LSTM, which they reach through super()."""
    own = parametrize.type_before_parametrizations(lstm)
    for kind in own.__mro__:
        if kind not in nn.LSTM.__mro__:
            members = ", ".join(
                name for name in vars(kind) if name == "__init__" or name[:2] != "__"
            )
            advice = " (derive it from DropInLSTM instead)" if kind is own else ""
            yield f"the class {kind.__name__}{members and f' with its {members}'}{advice}"


def _additions(lstm: nn.LSTM, new: nn.Module) -> Iterator[str]:
    attributes = [name for name in vars(lstm) if name[0] != "_" and name not in vars(new)]
    names = [
        name
        for name in (*lstm._parameters, *lstm._buffers, *lstm._modules, *attributes)
        if name not in (*lstm._flat_weights_names, "mode", "parametrizations")
    ]
    if names:
        yield f"the attributes {', '.join(names)}"
    if lstm._compiled_call_impl is not None:
        yield "the effect of compile()"


def _parameters_behind(lstm: nn.LSTM, weight: str) -> list[Tensor]:
    # Weight drop, pruning and the older normalisations add a suffix.
    pattern = rf"{weight}(_raw|_orig|_g|_v)?|parametrizations\.{weight}\.original\d*"
    named = lstm.named_parameters(remove_duplicate=False)
    return [parameter for name, parameter in named if re.fullmatch(pattern, name)]


def _carry_frozen(lstm: nn.LSTM, new: nn.Module) -> Iterator[str]:
    weights = {name: _parameters_behind(lstm, name) for name in lstm._flat_weights_names}
    frozen = [
        name for name, own in weights.items() if own and not any(p.requires_grad for p in own)
    ]
    for name, parameter in new.named_parameters():
        parameter.requires_grad_(name not in frozen)
    absent = [name for name in frozen if not hasattr(new, name)]
    if absent and len(frozen) < len(weights):
        yield f"the frozen {', '.join(absent)}"


def _carry_parametrizations(lstm: nn.LSTM, new: nn.Module) -> Iterator[str]:
    # Reading the weights themselves would advance a spectral norm's iteration.
    weights = zip(lstm._flat_weights_names, lstm._flat_weights, strict=True)
    shapes = {name: weight.shape for name, weight in weights if weight is not None}
    for name, steps in getattr(lstm, "parametrizations", {}).items():
        for step in steps:
            if not _try_to_parametrize(new, name, step, steps.unsafe, shapes.get(name)):
                yield f"the parametrization {type(step).__name__} of {name}"
    settle_spectral_norms(new)
    _freeze_same_sources(lstm, new)


def _freeze_same_sources(lstm: nn.LSTM, new: nn.Module) -> None:
    """One of a parametrized weight's sources may be frozen and another not."""
    earlier = dict(lstm.named_parameters(remove_duplicate=False))
    for name, parameter in new.named_parameters():
        parameter.requires_grad_(earlier.get(name, parameter).requires_grad)


def _try_to_parametrize(
    new: nn.Module, name: str, step: nn.Module, unsafe: bool, shape: tuple[int, ...] | None
) -> bool:
    if not hasattr(new, name) or (holds_tensors(step) and getattr(new, name).shape != shape):
        return False
    try:
        parametrize.register_parametrization(new, name, copy.deepcopy(step), unsafe=unsafe)
    except (RuntimeError, ValueError):
        return False
    return True


def _name_of(hook: Any) -> str:
    return getattr(hook, "__name__", type(hook).__name__)


def _is_torchs(hook: Any) -> bool:
    """Such a hook computes a weight from tensors that only the LSTM has."""
    return str(getattr(hook, "__module__", "")).startswith("torch.nn.utils.")


def _carry_hooks(lstm: nn.LSTM, new: nn.Module) -> Iterator[str]:
    for table, *flags in _CALL_HOOKS:
        hooks = getattr(lstm, table)
        kept = type(hooks)()
        for key, hook in hooks.items():
            if _is_torchs(hook) or getattr(hook, "__self__", None) is lstm:
                yield f"the hook {_name_of(hook)}"
            else:
                kept[key] = hook
        # The very table where it is whole, so that the hooks' handles can still remove them.
        setattr(new, table, hooks if len(kept) == len(hooks) else kept)
        for flag in flags:
            setattr(new, flag, getattr(lstm, flag))
    for table in _CHECKPOINT_HOOKS:
        for hook in getattr(lstm, table).values():
            if not _is_torchs(hook):
                yield f"the checkpoint hook {_name_of(hook)}"


def _uses_of_the_tensors(lstm: nn.LSTM, model: nn.Module) -> Iterator[str]:
    inside = set(lstm.modules())
    elsewhere = {
        parameter
        for module in model.modules()
        if module not in inside
        for parameter in module.parameters(recurse=False)
    }
    seen = set()
    for name, parameter in lstm.named_parameters(remove_duplicate=False):
        if parameter in elsewhere or parameter in seen:
            yield f"the tie of {name} to another parameter"
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            yield f"the gradient hooks of {name}"
        seen.add(parameter)


def _other_holders(lstm: nn.LSTM, model: nn.Module) -> Iterator[str]:
    """Attributes that would go on using the old LSTM: an optimizer, a compiled call, a list."""
    targets, inside = {id(lstm), *map(id, lstm.parameters())}, set(lstm.modules())
    for path, module in model.named_modules():
        for name, value in {} if module in inside else vars(module).items():
            if name not in ("_modules", "_parameters") and _reaches(value, targets):
                place = f"{path}.{name}".lstrip(".")
                yield (
                    f"a place in '{place}', which holds the old one (make an optimizer or a "
                    "compiled wrapper afterwards)"
                )


def _reaches(start: object, targets: set[int]) -> bool:
    frontier, seen = [start], set[int]()
    for _ in range(_SEARCH_DEPTH):
        if not targets.isdisjoint(map(id, frontier)):
            return True
        seen.update(map(id, frontier))
        inner = {id(held): held for value in frontier for held in _held_by(value)}
        frontier = [held for key, held in inner.items() if key not in seen]
    return False


def _held_by(value: object) -> list[object]:
    """But for what leads to the whole program."""
    if isinstance(value, FunctionType):
        return [value.__closure__, value.__defaults__]
    is_end = isinstance(value, (nn.Module, Tensor, type, ModuleType, FrameType))
    return [] if is_end else gc.get_referents(value)
