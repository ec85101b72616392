"""The base of our modules: how they load weights, and how TorchScript and torch.fx see them."""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .arguments import warn
from .hooks import is_plain

if TYPE_CHECKING:
    from torch.nn.modules.module import _IncompatibleKeys

#: The types of `lengths` and `resets` in TorchScript, which knows no Sequence.
ScriptLengths = Tensor | list[int] | None
Resets = Tensor | None


def as_tensor(lengths: ScriptLengths) -> Tensor | None:
    # This test stands apart, since the ONNX exporter can fold it but not the next one.
    if lengths is None:
        return None
    if isinstance(lengths, list):
        return torch.tensor(lengths, dtype=torch.long)
    return lengths


def _is_ours(method: object) -> bool:
    return method.__module__.startswith("torchqrnn_cpp.")


class Module(nn.Module):
    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> "_IncompatibleKeys":
        """As `nn.Module`'s, but a refused checkpoint leaves the module as it was."""
        # Torch copies whatever fits before it reports what does not. A check beforehand would not
        # do, since load hooks, such as weight norm's, rename the entries only on the way.
        current = self.state_dict(keep_vars=assign)
        backup = current if assign else copy.deepcopy(current)
        try:
            keys: _IncompatibleKeys = super().load_state_dict(state_dict, strict, assign)
        except Exception:
            super().load_state_dict(backup, strict=False, assign=assign)
            raise
        return keys

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Inside another model too, one wrong shape keeps all of this module as it was."""
        parameters = {prefix + name: parameter for name, parameter in self.named_parameters()}
        fits = {
            name: getattr(state_dict[name], "shape", None) == parameter.shape
            for name, parameter in parameters.items()
            if name in state_dict and not nn.parameter.is_lazy(parameter)
        }
        may_adapt = any(module._load_state_dict_pre_hooks for module in self.modules())
        if not all(fits.values()) and not may_adapt:
            # This is torch's own copy of the dict, and it goes on to name the wrong shapes.
            state_dict.update({name: parameters[name] for name in fits if fits[name]})
            errors = rest[-1]
            errors.append(f"{prefix[:-1] or type(self).__name__} is left as it was:")
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _chosen_options(self, defaults: Mapping[str, object]) -> str:
        chosen = [name for name, default in defaults.items() if getattr(self, name) != default]
        return "".join(f", {name}={getattr(self, name)}" for name in chosen)


class Scriptable(Module):
    """A module that `torch.jit.script` can compile, although its `forward` takes several types.

    TorchScript needs a typed method for each, and picks among those that `_overloads` lists. It
    compiles only the methods that something mentions, and every property. So a subclass mentions
    them in a property. `torch.jit.export` would do too, but would make `torch.jit.trace` compile
    the methods as well, and fail on layers that it can trace.
    """

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def _overloads(self) -> dict[str, list[str]]:
        raise NotImplementedError

    def _add_script_attributes(self) -> None:
        """Put into `__dict__` whatever only the scripted form needs."""

    def _is_hooked(self) -> bool:
        return bool(self._forward_hooks or self._forward_pre_hooks or "forward" in self.__dict__)

    def __prepare_scriptable__(self) -> nn.Module:
        if self._is_hooked():
            raise RuntimeError(
                f"torch.jit.script cannot keep the hooks of a {type(self).__name__}. Remove them, "
                "or use torch.jit.trace."
            )
        return self

    @property
    @torch.jit.unused
    def __overloads__(self) -> dict[str, list[str]]:
        # For a layer inside a ScriptModule subclass, torch never calls `__prepare_scriptable__`. It
        # always reads this property before the attributes, so they are added here.
        self._add_script_attributes()
        # A user's own method is compiled as it is, and ours must not go around their `forward`.
        return {
            name: methods
            for name, methods in self._overloads().items()
            if not self._is_hooked() and _is_ours(getattr(self, name)) and _is_ours(self.forward)
        }

    @__overloads__.setter
    def __overloads__(self, overloads: object) -> None:
        """Ignore the value: TorchScript only assigns what it has just read from the getter."""


def own_method(name: str, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call our method of this name, without what a subclass does in its own."""
    return getattr(_our_class(module), name)(module, *args, **kwargs)


def _our_class(module: nn.Module) -> type[nn.Module]:
    return next(filter(_is_ours, type(module).__mro__))


def record_in_fx(
    name: str, module: nn.Module, input: Proxy, *args: Any, **kwargs: Any
) -> tuple[Any, Any]:
    """Record a call of a method as one node of a `torch.fx` graph, as for torch's own modules."""
    tracer: Any = input.tracer
    path, kind = tracer.path_of_module(module), type(module).__name__
    if not path:
        raise RuntimeError(f"torch.fx traces a model that holds a {kind}, not one alone")
    if type(tracer).__name__ == "QuantizationTracer":
        warn(
            f"Quantization in FX mode leaves the {kind} '{path}' in float. "
            "torch.ao.quantization.quantize_dynamic takes it."
        )
    given = {key: value for key, value in kwargs.items() if value is not None}
    if name == "forward" and is_plain(module, _our_class(module)):
        node = tracer.create_proxy("call_module", path, (input, *args), given)
    else:
        # What hooks or a subclass do is already in the graph, and must not be done twice.
        node = tracer.create_proxy("call_function", own_method, (name, module, input, *args), given)
    return cast(tuple[Any, Any], node)
