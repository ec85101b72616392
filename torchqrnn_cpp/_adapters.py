"""Classes for converted modules that must stay instances of `nn.LSTM`, `nn.GRU` or a subclass."""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NoReturn

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .quasi import QuasiGRU, QuasiLSTM


def _refuse_torchs_recurrence(layer: nn.Module, called: str) -> NoReturn:
    raise RuntimeError(
        f"This {type(layer).__name__} holds the weights of a Quasi{layer.mode}, but calls "
        f"{called}, which would run torch's recurrence on them. Let it call super().forward, or "
        f"leave it an nn.{layer.mode}."
    )


class _WatchForTorchsRecurrence(TorchFunctionMode):
    """Torch's kernels would take our (2H, 2H) weight for their (4H, H) one, without a word."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.lstm, torch.gru, torch.lstm_cell, torch.gru_cell):
            own = [*self.layer.parameters(recurse=False), *self.layer._flat_weights]
            if any(given is weight for given in tree_leaves((args, kwargs)) for weight in own):
                _refuse_torchs_recurrence(self.layer, f"torch.{func.__name__}")
        return func(*args, **(kwargs or {}))


def _watched(forward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(forward)
    def watched_forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _WatchForTorchsRecurrence(self):
            return forward(self, *args, **kwargs)

    return watched_forward


class _WithoutCuDNN(nn.RNNBase):
    """Comes between our classes and torch's, whose methods here list the weights for cuDNN."""

    __init__ = nn.Module.__init__
    __setattr__ = nn.Module.__setattr__  # type: ignore[assignment]
    __getstate__ = nn.Module.__getstate__
    __setstate__ = nn.Module.__setstate__
    _apply = nn.Module._apply
    _replicate_for_data_parallel = nn.Module._replicate_for_data_parallel

    def _init_flat_weights(self) -> None:
        """Our layers look their weights up at each call."""

    def _update_flat_weights(self) -> None:
        """Torch's `forward` starts with this, and ours never calls it."""
        _refuse_torchs_recurrence(self, f"nn.{self.mode}.forward")


class _QuantizedByEitherName(nn.Module):
    """Lets `quantize_dynamic` select an adapter by `nn.LSTM` or `QuasiLSTM`, and likewise for GRUs.

    Torch looks a module's qconfig up by its exact class, and users never name the adapter classes.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "qconfig" and value is None and type(self) in _NAMES_OF_ADAPTERS:
            # Torch's `_propagate_qconfig_helper` has no hook, so this reads the user's choices from
            # its local variables. If torch renames them, the layer stays in float and warns.
            caller_locals = sys._getframe(1).f_locals
            qconfigs = caller_locals.get("qconfig_dict", {})
            if "qconfig" not in vars(self) and caller_locals.get("prefix") not in qconfigs:
                aliases = _NAMES_OF_ADAPTERS[type(self)]
                value = next((qconfigs[alias] for alias in aliases if alias in qconfigs), None)
        super().__setattr__(name, value)


class QuasiLSTMAdapter(_QuantizedByEitherName, QuasiLSTM, _WithoutCuDNN, nn.LSTM):  # type: ignore[misc]
    """A `QuasiLSTM` that is also an `nn.LSTM`."""


class QuasiGRUAdapter(_QuantizedByEitherName, QuasiGRU, _WithoutCuDNN, nn.GRU):  # type: ignore[misc]
    """A `QuasiGRU` that is also an `nn.GRU`."""


_NAMES_OF_ADAPTERS: dict[type, tuple[type, type]] = {
    QuasiLSTMAdapter: (QuasiLSTM, nn.LSTM),
    QuasiGRUAdapter: (QuasiGRU, nn.GRU),
}


@cache
def adapted(kind: type[nn.RNNBase]) -> type[nn.Module]:
    """Return a subclass of `kind`, in which our layer comes just before torch's."""
    adapter = QuasiLSTMAdapter if issubclass(kind, nn.LSTM) else QuasiGRUAdapter
    if kind in (nn.LSTM, nn.GRU):
        return adapter

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        """Pickle cannot find the new class by name, so it makes it again from the user's."""
        return new_module, (kind,), module.__getstate__()

    members = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__reduce_ex__": reduce,
    }
    if kind.forward not in (nn.LSTM.forward, nn.GRU.forward):
        members["forward"] = _watched(kind.forward)
    made: type[nn.Module] = type(kind.__name__, (kind, adapter), members)
    return made


def new_module(kind: type) -> nn.Module:
    """Stored pickles name this function."""
    return object.__new__(adapted(kind))
