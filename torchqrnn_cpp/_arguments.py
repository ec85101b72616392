"""Checks and conversions of Python arguments. Tensors are checked by the operators."""

from collections.abc import Sequence, Sized
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ._native import ops
from ._warning import warn

Lengths = Tensor | Sequence[int]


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


def warn_unless_flags(**flags: object) -> None:
    """A number here is mostly an argument that was meant for another place."""
    for name, value in flags.items():
        if value not in (True, False, None):
            warn(
                f"{name} should be True or False, got {value!r}, which counts as {bool(value)}. "
                "Check the order of the arguments."
            )


def check_is_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.is_nested:
        raise TypeError(
            f"{name} is a nested tensor. Pass a padded one with lengths, or a PackedSequence."
        )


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
    return [int(width) for width in windows]


def lengths_tensor(lengths: Lengths) -> Tensor:
    if isinstance(lengths, Tensor):
        return lengths
    if not isinstance(lengths, Sized):
        raise TypeError(f"lengths must be a tensor or a list, got {type(lengths).__name__}")
    if not torch.compiler.is_compiling() and torch._C._is_tracing():
        # Under torch.jit.trace, Tensor.size() returns tensors, which stay dynamic. A Python int
        # would become a constant. torch.export needs no such check, since it guards its ints.
        sizes: list[Any] = [length for length in lengths if isinstance(length, Tensor)]
        if len(sizes) < len(lengths):
            raise TypeError(
                "lengths is a list of numbers, which a trace would keep for every call. Pass a "
                "tensor, or a list of sizes from Tensor.size()."
            )
        return torch.stack(sizes)
    return torch.tensor(lengths, dtype=None if len(lengths) else torch.long, device="cpu")


def checked_lengths(
    lengths: Lengths | None, sequence: Tensor, batch_first: bool, name: str = "lengths"
) -> Tensor | None:
    """Return the lengths as kernels take them: int64, on the sequence's device."""
    if lengths is None:
        return None
    checked: Tensor = ops._checked_lengths.default(
        lengths_tensor(lengths), sequence, batch_first, name
    )
    return checked


def checked_resets(resets: Tensor | None, sequence: Tensor) -> Tensor | None:
    """Return the resets on the sequence's device."""
    if resets is None:
        return None
    check_is_tensor("resets", resets)
    checked: Tensor = ops._checked_resets.default(resets, sequence)
    return checked


def batch_size(input: Tensor | PackedSequence, batch_first: bool, features: int) -> int:
    """Return the number of sequences, or raise unless the input is a batch."""
    if isinstance(input, PackedSequence):
        ops._check_sequence.default("input", input.data.unsqueeze(1), features)
        return int(input.batch_sizes[0])
    check_is_tensor("input", input)
    if input.dim() != 3:
        ops._check_sequence.default("input", input, features)
    return input.size(0 if batch_first else 1)
