"""Checks and conversions of Python arguments. The operators check what is inside the tensors."""

import os
import sys
import warnings
from collections.abc import Sequence, Sized
from numbers import Integral, Real
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree

Lengths = Tensor | Sequence[int]

#: An output comes in the form of the input.
Batch = TypeVar("Batch", Tensor, PackedSequence)

#: A batch as the operators take it: its data, lengths, resets and packing.
Sequences = tuple[Tensor, Tensor | None, Tensor | None, list[Tensor] | None]

NOT_EXPORTABLE = "A PackedSequence cannot be exported. Pass the padded batch, with lengths=."

_LIBRARIES = tuple(
    os.path.dirname(file) + os.sep for file in (os.path.dirname(__file__), torch.__file__)
)


def warn(message: str) -> None:
    """Warn at the user's line. Hooks and wrappers add frames, so no fixed `stacklevel` would do."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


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


def as_sequences(
    input: Tensor | PackedSequence, lengths: Lengths | None, resets: Tensor | None
) -> Sequences:
    if lengths is not None:
        lengths = lengths_tensor(lengths)
    if resets is not None:
        check_is_tensor("resets", resets)
    if isinstance(input, PackedSequence):
        if torch.compiler.is_exporting():
            raise RuntimeError(NOT_EXPORTABLE)
        return input.data, lengths, resets, packing_of(input)
    check_is_tensor("input", input)
    return input, lengths, resets, None


def like(input: Tensor | PackedSequence, output: Tensor) -> Any:
    """Return the output packed as the input is, if that is packed."""
    return with_data(input, output) if isinstance(input, PackedSequence) else output


def packing_of(packed: PackedSequence) -> list[Tensor]:
    """Return the packing as the operators take it. TorchScript compiles this and `with_data`."""
    parts = [packed.batch_sizes]
    for order in (packed.sorted_indices, packed.unsorted_indices):
        if order is not None:
            parts.append(order)
    return parts


def with_data(packed: PackedSequence, data: Tensor) -> PackedSequence:
    order, inverse = packed.sorted_indices, packed.unsorted_indices
    return PackedSequence(
        data,
        packed.batch_sizes,
        None if order is None else order.to(data.device),
        None if inverse is None else inverse.to(data.device),
    )


def moved(value: Any, device: torch.device, keeps_integers: bool = False) -> Any:
    """Move the tensors in `value`. A PackedSequence's batch sizes stay on the CPU."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):
            return with_data(leaf, leaf.data.to(device))
        moves = isinstance(leaf, Tensor) and (leaf.is_floating_point() or not keeps_integers)
        return leaf.to(device) if moves else leaf

    return _pytree.tree_map(move, value, is_leaf=lambda leaf: isinstance(leaf, PackedSequence))
