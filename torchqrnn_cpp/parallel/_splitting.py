"""Cut a model's arguments by batch. The rule is csrc/parallel/rule.h."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence
from torch.utils import _pytree

from .._native import extension, ops
from .._packing import moved
from ..state import QRNNState
from ._nesting import entries_of


class AmbiguousArgument(Exception):
    """It could be split in two ways."""


def _is_list(value: Any) -> bool:
    is_array = hasattr(value, "__array__") and not isinstance(value, Tensor) and value.ndim > 0
    return type(value) in (list, tuple, range) or is_array


def _spans(sizes: list[int]) -> list[tuple[int, int]]:
    return list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))


def packed_ranges(packed: PackedSequence, sizes: list[int]) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Each shard's rows of the data, its batch sizes and its sorted indices."""
    return [
        ops._packed_range.default(packed.batch_sizes, packed.sorted_indices, *span)
        for span in _spans(sizes)
    ]


class Shards:
    """Consecutive parts of a batch, one for each device."""

    def __init__(self, batch: int, sizes: list[int], devices: Sequence[torch.device]) -> None:
        self.batch, self.sizes, self.devices = batch, sizes, devices[: len(sizes)]

    def split(
        self, name: str, value: Any, known_dim: Callable[[Tensor], int] | None = None
    ) -> list[Any]:
        """Without `known_dim`, nothing is known of the argument."""
        if len(self.sizes) > 1 and isinstance(value, PackedSequence):
            extension.argument_dim(name, [int(value.batch_sizes[0])], self.batch, 0)
            pieces = self._cut_packed(value)
        elif len(self.sizes) > 1 and isinstance(value, Tensor) and value.dim() > 0:
            dim = extension.argument_dim(
                name, value.shape, self.batch, known_dim(value) if known_dim else None
            )
            if dim is None:
                raise AmbiguousArgument(name)
            pieces = self._cut_tensor(value, dim)
        elif known_dim is None and self._is_per_sequence(name, value):
            pieces = self._cut_list(value)
        elif container := entries_of(value):
            entries, rebuild = container
            inner_dim = (lambda _: 1) if isinstance(value, QRNNState) else known_dim
            parts = [self.split(name + key, entry, inner_dim) for key, entry in entries.items()]
            return [rebuild([part[shard] for part in parts]) for shard in range(len(self.sizes))]
        else:
            pieces = [value] * len(self.sizes)
        # pack_padded_sequence wants lengths on the CPU, and our modules take them anywhere.
        if "lengths" in name and isinstance(value, Tensor) and value.is_cpu:
            return pieces
        return [moved(*placed) for placed in zip(pieces, self.devices, strict=True)]

    def _is_per_sequence(self, name: str, value: Any) -> bool:
        if len(self.sizes) == 1 or not _is_list(value) or len(value) != self.batch:
            return False
        tensors = [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, Tensor)]
        if tensors and all(self.batch in tensor.shape[:2] for tensor in tensors):
            raise AmbiguousArgument(name)
        return True

    def _cut_tensor(self, tensor: Tensor, dim: int) -> list[Any]:
        # A model may view() its input.
        pieces = tensor.split_with_sizes(self.sizes, dim)
        return [piece.contiguous() if tensor.is_contiguous() else piece for piece in pieces]

    def _cut_list(self, entries: Any) -> list[Any]:
        return [entries[slice(*span)] for span in _spans(self.sizes)]

    def _cut_packed(self, packed: PackedSequence) -> list[Any]:
        return [
            PackedSequence(packed.data[rows.to(packed.data.device)], sizes, order)
            for rows, sizes, order in packed_ranges(packed, self.sizes)
        ]


class Samples(Shards):
    """Chosen sequences of a batch, for each run of a probe."""

    def __init__(self, batch: int, rows: list[list[int]], device: torch.device) -> None:
        super().__init__(batch, [len(own) for own in rows], [device] * len(rows))
        self.rows = rows

    def _cut_tensor(self, tensor: Tensor, dim: int) -> list[Any]:
        return [
            tensor.index_select(dim, torch.tensor(own, device=tensor.device)) for own in self.rows
        ]

    def _cut_list(self, entries: Any) -> list[Any]:
        if hasattr(entries, "__array__"):
            return [entries[own] for own in self.rows]
        kind = tuple if isinstance(entries, tuple) else list
        return [kind(entries[row] for row in own) for own in self.rows]

    def _cut_packed(self, packed: PackedSequence) -> list[Any]:
        sequences = unpack_sequence(packed)
        return [pack_sequence(own, enforce_sorted=False) for own in self._cut_list(sequences)]
