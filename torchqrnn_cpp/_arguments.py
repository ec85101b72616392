"""Checks and conversions of Python arguments. Tensors are checked by the operators."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import NamedTuple

import torch
from torch import Tensor

from ._native import ops


class CheckedLengths(NamedTuple):
    """Lengths that a stack has checked, so that its layers need not wait for the GPU again."""

    values: Tensor


Lengths = Tensor | Sequence[int] | CheckedLengths


def check_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, Integral):
            raise TypeError(f"{name} must be an integer, got {size!r}")
        if size < 1:
            raise ValueError(f"{name} must be at least 1, got {size}")


def check_probabilities(**probabilities: object) -> None:
    for name, value in probabilities.items():
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
            raise ValueError(f"{name} must be a probability in [0, 1], got {value!r}")


def check_is_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def check_is_cell(hidden: object) -> None:
    if isinstance(hidden, (tuple, list)):
        raise TypeError(
            f"hidden must be one tensor or a QRNNState, got a {type(hidden).__name__} of "
            f"{len(hidden)}. A QRNN has no (h, c) pair: pass c alone, or use DropInLSTM."
        )
    check_is_tensor("hidden", hidden)


def windows_per_layer(window: int | Sequence[int], num_layers: int) -> list[int]:
    windows = list(window) if isinstance(window, Sequence) else [window] * num_layers
    if len(windows) != num_layers:
        raise ValueError(f"window must be one size or {num_layers}, one per layer, got {window}")
    for width in windows:
        check_sizes(window=width)
    return windows


def lengths_tensor(lengths: Tensor | Sequence[int]) -> Tensor:
    if isinstance(lengths, Tensor):
        return lengths
    return torch.tensor(lengths, dtype=None if len(lengths) else torch.long, device="cpu")


def checked_lengths(
    lengths: Lengths | None, sequence: Tensor, batch_first: bool, name: str = "lengths"
) -> Tensor | None:
    """Return the lengths as kernels take them: int64, on the sequence's device."""
    if lengths is None:
        return None
    if isinstance(lengths, CheckedLengths):
        return lengths.values
    checked: Tensor = ops._checked_lengths.default(
        lengths_tensor(lengths), sequence, batch_first, name
    )
    return checked
