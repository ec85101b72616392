"""TorchScript needs a method for each type of argument, and picks among `__overloads__`."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._module import Module

Lengths = Tensor | list[int] | None


def as_tensor(lengths: Lengths) -> Tensor | None:
    # Apart, since the ONNX exporter folds this test and not the next.
    if lengths is None:
        return None
    if isinstance(lengths, list):
        return torch.tensor(lengths, dtype=torch.long)
    return lengths


def check_rows(name: str, state: Tensor | None, rows: int, columns: int | None = None) -> None:
    """TorchScript drops the operators that only check, since they return nothing."""
    if state is not None and (state.dim() != 3 or state.size(0) != rows):
        raise RuntimeError(f"{name} must have 3 dimensions and {rows} rows, got {state.shape}")
    if state is not None and columns is not None and state.size(2) != columns:
        raise RuntimeError(f"{name} must have {columns} columns, got {state.shape}")


def _is_ours(method: object) -> bool:
    return method.__module__.startswith("torchqrnn_cpp.")


class Scriptable(Module):
    """A subclass mentions its overloads in a property, since TorchScript compiles every property.

    `torch.jit.export` would make `torch.jit.trace` compile them too, and fail on layers that it can
    trace.
    """

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def _overloads(self) -> dict[str, list[str]]:
        raise NotImplementedError

    def __prepare_scriptable__(self) -> nn.Module:
        if self._forward_hooks or self._forward_pre_hooks or "forward" in self.__dict__:
            raise RuntimeError(
                f"torch.jit.script cannot keep the hooks of a {type(self).__name__}. Remove them, "
                "or use torch.jit.trace."
            )
        # A user's own method is compiled as it is, and ours must not go around their `forward`.
        self.__overloads__ = {
            name: methods
            for name, methods in self._overloads().items()
            if _is_ours(getattr(self, name)) and _is_ours(self.forward)
        }
        return self
