"""Cut a recurrent module's arguments by batch, and join its results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree

from .._native import ops
from .._packing import with_data


def even_ranges(size: int, parts: int) -> list[range]:
    """Cut `range(size)` into at most `parts` ranges. Only size 0 gives an empty one."""
    parts = max(min(parts, size), 1)
    bounds = [-(-size * part // parts) for part in range(parts + 1)]
    return [range(bounds[part], bounds[part + 1]) for part in range(parts)]


def _is_packed(value: Any) -> bool:
    return isinstance(value, PackedSequence)


class Shards:
    """One call's division of the batch.

    A tensor's batch is in the dimension where its role puts it (the batch dimension for a sequence,
    1 for a state, 0 for lengths), or else in the other of its first two dimensions.
    """

    def __init__(self, input: Tensor | PackedSequence, batch_first: bool, count: int) -> None:
        self.sequence_dim = 0 if batch_first else 1
        self.packed = input if isinstance(input, PackedSequence) else None
        if isinstance(input, PackedSequence):
            self.batch = int(input.batch_sizes[0])
        else:
            self.batch = input.size(self.sequence_dim)
        self.ranges = even_ranges(self.batch, count)
        self.packed_rows: list[Tensor] = []

    def _dims(self, rank: int, is_sequence: bool) -> Sequence[int]:
        if rank < 2:
            return range(rank)
        first = self.sequence_dim if is_sequence or rank == 2 else 1
        return first, 1 - first

    def split(self, name: str, value: Any, is_sequence: bool, devices: Sequence[Any]) -> list[Any]:
        leaves, structure = _pytree.tree_flatten(value, _is_packed)
        pieces = [self._split_leaf(name, leaf, is_sequence, devices) for leaf in leaves]
        return [
            _pytree.tree_unflatten([piece[shard] for piece in pieces], structure)
            for shard in range(len(self.ranges))
        ]

    def _split_leaf(
        self, name: str, value: Any, is_sequence: bool, devices: Sequence[Any]
    ) -> list[Any]:
        shards = list(zip(self.ranges, devices, strict=False))
        if isinstance(value, PackedSequence):
            return [self._split_packed(value, span, device) for span, device in shards]
        if not isinstance(value, Tensor):
            return [value] * len(shards)
        if value.dim() == 0:
            return [value.to(device) for _, device in shards]
        # Resets lie as the input does. A guess could let transposed ones through.
        is_resets = name == "resets" and value.dim() == 2
        for dim in [self.sequence_dim] if is_resets else self._dims(value.dim(), is_sequence):
            if value.size(dim) == self.batch:
                pieces = value.split([len(span) for span in self.ranges], dim)
                # pack_padded_sequence wants lengths on the CPU, and our modules take them anywhere.
                if name.endswith("lengths") and value.is_cpu:
                    return list(pieces)
                return [piece.to(device) for piece, (_, device) in zip(pieces, shards, strict=True)]
        raise RuntimeError(
            f"{name} must have a batch of {self.batch} like the input, got {list(value.shape)}"
        )

    def _split_packed(self, packed: PackedSequence, span: range, device: Any) -> PackedSequence:
        rows, batch_sizes, order = ops._packed_range.default(
            packed.batch_sizes, packed.sorted_indices, span.start, span.stop
        )
        if packed is self.packed:
            self.packed_rows.append(rows)
        data = packed.data.index_select(0, rows.to(packed.data.device))
        return PackedSequence(data.to(device), batch_sizes, order.to(device))

    def join(self, results: Sequence[Any], device: Any) -> Any:
        """The first tensor of a result is its sequence; the others are states."""
        flattened = [_pytree.tree_flatten(result, _is_packed) for result in results]
        groups = zip(*[leaves for leaves, _ in flattened], strict=True)
        joined = [self._join_leaf(group, index == 0, device) for index, group in enumerate(groups)]
        return _pytree.tree_unflatten(joined, flattened[0][1])

    def _join_leaf(self, pieces: Sequence[Any], is_sequence: bool, device: Any) -> Any:
        if isinstance(pieces[0], PackedSequence):
            if self.packed is None:
                raise TypeError("A module may return a PackedSequence only if its input is one")
            data = torch.cat([piece.data.to(device) for piece in pieces])
            order = torch.cat(self.packed_rows).argsort().to(device)
            return with_data(self.packed, data.index_select(0, order))
        if not isinstance(pieces[0], Tensor):
            return pieces[0]
        pieces = [piece.to(device) for piece in pieces]
        if pieces[0].dim() == 0:
            return torch.stack(pieces)
        sizes = [len(span) for span in self.ranges]
        for dim in self._dims(pieces[0].dim(), is_sequence):
            if [piece.size(dim) for piece in pieces] == sizes:
                return torch.cat(pieces, dim)
        # The batch was flattened into another dimension, whose order cannot be known.
        raise RuntimeError(
            f"A result must have its batch in dimension 0 or 1, got shapes "
            f"{[list(piece.shape) for piece in pieces]} from batches of {sizes}"
        )
