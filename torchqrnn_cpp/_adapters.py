"""Classes for converted modules that must stay instances of `nn.LSTM`, `nn.GRU` or a subclass."""

from functools import cache
from typing import Any

from torch import nn

from .quasi import QuasiGRU, QuasiLSTM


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

    _update_flat_weights = _init_flat_weights


class QuasiLSTMAdapter(QuasiLSTM, _WithoutCuDNN, nn.LSTM):  # type: ignore[misc]
    """A `QuasiLSTM` that is also an `nn.LSTM`."""


class QuasiGRUAdapter(QuasiGRU, _WithoutCuDNN, nn.GRU):  # type: ignore[misc]
    """A `QuasiGRU` that is also an `nn.GRU`."""


@cache
def adapted(kind: type[nn.RNNBase]) -> type[nn.Module]:
    """Return a subclass of `kind`, in which our layer comes just before torch's."""
    adapter = QuasiLSTMAdapter if issubclass(kind, nn.LSTM) else QuasiGRUAdapter
    if kind in (nn.LSTM, nn.GRU):
        return adapter

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        """Pickle cannot find the new class by name, so it makes it again from the user's."""
        return new_module, (kind,), module.__getstate__()

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    made: type[nn.Module] = type(kind.__name__, (kind, adapter), {**names, "__reduce_ex__": reduce})
    return made


def new_module(kind: type) -> nn.Module:
    """Stored pickles name this function."""
    return object.__new__(adapted(kind))
