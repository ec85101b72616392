"""Rebuild or move a PackedSequence, and pad one for layers that a user replaced or hooked."""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree

from ._native import ops

#: An output comes in the form of the input.
Batch = TypeVar("Batch", Tensor, PackedSequence)


class Unpacked(NamedTuple):
    source: PackedSequence
    padded: Tensor
    lengths: Tensor
    rows: Tensor

    def repack(self, output: Tensor) -> PackedSequence:
        data = output.flatten(0, 1).index_select(0, self.rows.to(output.device))
        return with_data(self.source, data)


NOT_EXPORTABLE = "A PackedSequence cannot be exported. Pass the padded batch, with lengths=."


def refuse_to_export() -> None:
    if torch.compiler.is_exporting():
        raise RuntimeError(NOT_EXPORTABLE)


def unpack(packed: PackedSequence, batch_first: bool) -> Unpacked:
    """The batch comes back in its original order, so states need no permuting."""
    parts = ops._unpack.default(packed.data, packed.batch_sizes, packed.sorted_indices, batch_first)
    return Unpacked(packed, *parts)


def data_of(batch: Tensor | PackedSequence) -> Tensor:
    return batch.data if isinstance(batch, PackedSequence) else batch


def like(input: Tensor | PackedSequence, output: Tensor) -> Any:
    return with_data(input, output) if isinstance(input, PackedSequence) else output


def packing_of(packed: PackedSequence) -> list[Tensor]:
    """As the stack operators take it. This and `with_data` are TorchScript."""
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
