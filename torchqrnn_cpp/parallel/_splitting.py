"""Cut a model's arguments by batch, and join its results. The rule is csrc/parallel/rule.h."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree

from .._native import extension, ops
from .._packing import moved, with_data
from ..state import QRNNState

#: Among a result's dimensions, stands for a list with an entry per sequence.
_BY_SEQUENCE = -(2**31)

Rebuild = Callable[[Sequence[Any]], Any]


class AmbiguousArgument(Exception):
    """It could be split in two ways."""


class UnknownLayout(RuntimeError):
    """A result does not have its batch where it was expected."""


def _entries(value: Any) -> tuple[dict[Any, Any], Rebuild] | None:
    """A container's entries by key, and how to make one like it from others."""
    if not _pytree.tree_is_leaf(value):
        paths, structure = _pytree.tree_flatten_with_path(value, lambda inner: inner is not value)
        return {str(path[0]): entry for path, entry in paths}, structure.unflatten
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
        return {
            f".{name}": entry for name, entry in fields.items()
        }, lambda new: dataclasses.replace(value, **dict(zip(fields, new, strict=True)))
    return None


def _is_list(value: Any) -> bool:
    is_array = hasattr(value, "__array__") and not isinstance(value, Tensor) and value.ndim > 0
    return type(value) in (list, tuple, range) or is_array


class Shards:
    """One division of a call's batch. With one shard, it only moves things."""

    def __init__(self, sizes: list[int], devices: Sequence[torch.device], input: Any) -> None:
        self.sizes, self.batch = sizes, sum(sizes)
        self.devices = devices[: len(sizes)]
        self.spans = list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))
        self.input = input
        self.found_dims: dict[str, int] = {}
        self.has_scalars = False

    def split(
        self, name: str, value: Any, known_dim: Callable[[Tensor], int] | None = None
    ) -> list[Any]:
        """Without `known_dim`, nothing is known of the argument."""
        if isinstance(value, Tensor):
            return self._split_tensor(name, value, known_dim(value) if known_dim else None)
        if isinstance(value, PackedSequence):
            return self._split_packed(name, value)
        if known_dim is None and self._is_per_sequence(name, value):
            pieces = [value[slice(*span)] for span in self.spans]
            return [moved(*placed) for placed in zip(pieces, self.devices, strict=True)]
        if (container := _entries(value)) is None:
            return [value] * len(self.sizes)
        entries, rebuild = container
        inner_dim = (lambda _: 1) if isinstance(value, QRNNState) else known_dim
        parts = [self.split(name + key, entry, inner_dim) for key, entry in entries.items()]
        return [rebuild([part[shard] for part in parts]) for shard in range(len(self.sizes))]

    def _is_per_sequence(self, name: str, value: Any) -> bool:
        if len(self.sizes) == 1 or not _is_list(value) or len(value) != self.batch:
            return False
        tensors = [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, Tensor)]
        if tensors and all(self.batch in tensor.shape[:2] for tensor in tensors):
            raise AmbiguousArgument(name)
        return True

    def _split_tensor(self, name: str, tensor: Tensor, known_dim: int | None) -> list[Tensor]:
        pieces = [tensor] * len(self.sizes)
        if len(self.sizes) > 1 and tensor.dim() > 0:
            dim = extension.argument_dim(name, tensor.shape, self.batch, known_dim)
            if dim is None:
                raise AmbiguousArgument(name)
            pieces = list(tensor.split_with_sizes(self.sizes, dim))
        # pack_padded_sequence wants lengths on the CPU, and our modules take them anywhere.
        if "lengths" in name and tensor.is_cpu:
            return pieces
        return [piece.to(device) for piece, device in zip(pieces, self.devices, strict=True)]

    def _packed_ranges(self, packed: PackedSequence) -> list[tuple[Tensor, Tensor, Tensor]]:
        sizes, order = packed.batch_sizes, packed.sorted_indices
        return [ops._packed_range.default(sizes, order, *span) for span in self.spans]

    def _split_packed(self, name: str, packed: PackedSequence) -> list[PackedSequence]:
        if len(self.sizes) == 1:
            return [moved(packed, self.devices[0])]
        extension.argument_dim(name, [int(packed.batch_sizes[0])], self.batch, 0)
        data = packed.data
        return [
            PackedSequence(data[rows.to(data.device)].to(device), sizes, order.to(device))
            for (rows, sizes, order), device in zip(
                self._packed_ranges(packed), self.devices, strict=True
            )
        ]

    def join(
        self,
        pieces: Sequence[Any],
        device: torch.device,
        stated: Any,
        remembered: dict[str, int] | None,
        name: str = "result",
    ) -> Any:
        """`stated` is this part of `output_dims`, and `remembered` an earlier `found_dims`."""
        first, earlier = pieces[0], (remembered or {}).get(name)
        if len({type(piece) for piece in pieces}) > 1:
            raise UnknownLayout(f"{name} differs in type between devices, so no output_dims fits")
        if isinstance(first, Tensor):
            if remembered is not None and name not in remembered and first.dim() > 0:
                raise UnknownLayout(f"{name} comes and goes between calls: give output_dims")
            return self._join_tensors(name, pieces, device, stated if earlier is None else earlier)
        if isinstance(first, PackedSequence):
            return self._join_packed(pieces, device)
        if type(first) in (list, tuple) and self._follows_shards(pieces, earlier):
            self.found_dims[name] = _BY_SEQUENCE
            return moved(type(first)(itertools.chain(*pieces)), device)
        containers = [container for piece in pieces if (container := _entries(piece))]
        keys = [list(entries) for entries, _ in containers]
        if containers and keys.count(keys[0]) == len(pieces):
            dims = _dims_of_entries(stated, keys[0], name)
            joined = [
                self.join([own[key] for own, _ in containers], device, dim, remembered, name + key)
                for key, dim in zip(keys[0], dims, strict=True)
            ]
            return containers[0][1](joined)
        if containers or not all(piece is first or (piece == first) is True for piece in pieces):
            raise UnknownLayout(
                f"{name} differs between devices and is no tensor. Return a tensor with a batch "
                "dimension, which output_dims can name."
            )
        return first

    def _follows_shards(self, lists: Sequence[Any], remembered: int | None) -> bool:
        is_telling = len(set(self.sizes)) > 1 or remembered == _BY_SEQUENCE
        return is_telling and [len(entries) for entries in lists] == self.sizes

    def _join_tensors(
        self, name: str, pieces: Sequence[Tensor], device: torch.device, known_dim: Any
    ) -> Tensor:
        pieces = [piece.to(device) for piece in pieces]
        if all(piece.dim() == 0 for piece in pieces):
            self.has_scalars = True
            return torch.stack(pieces)
        if known_dim is not None and not isinstance(known_dim, int):
            raise ValueError(f"output_dims must have an int for the tensor {name}, got {known_dim}")
        if len(pieces) == 1:
            return pieces[0]
        try:
            dim = extension.result_dim(name, [p.shape for p in pieces], self.sizes, known_dim)
        except RuntimeError as error:
            raise UnknownLayout(error) from None
        self.found_dims[name] = dim
        return torch.cat(pieces, dim)

    def _join_packed(self, pieces: Sequence[PackedSequence], device: torch.device) -> Any:
        if len(pieces) == 1:
            return moved(pieces[0], device)
        ranges = self._packed_ranges(self.input) if isinstance(self.input, PackedSequence) else []
        if not ranges or not all(map(_is_packed_as, pieces, ranges)):
            raise TypeError(
                "A module may return a PackedSequence only if it is packed as its input is"
            )
        data = torch.cat([piece.data.to(device) for piece in pieces])
        order = torch.cat([rows for rows, _, _ in ranges]).argsort().to(device)
        return with_data(self.input, data.index_select(0, order))


def _is_packed_as(packed: PackedSequence, packed_range: tuple[Tensor, Tensor, Tensor]) -> bool:
    _, sizes, order = packed_range
    own = torch.arange(len(order)) if packed.sorted_indices is None else packed.sorted_indices
    return packed.batch_sizes.equal(sizes) and own.cpu().equal(order)


def _dims_of_entries(stated: Any, keys: list[str], name: str) -> list[Any]:
    if stated is None or isinstance(stated, int):
        return [stated] * len(keys)
    entries, _ = _entries(stated) or ({}, None)
    if entries.keys() == set(keys):
        return [entries[key] for key in keys]
    if isinstance(stated, (list, tuple)) and len(stated) == len(keys):
        return list(stated)
    raise ValueError(f"output_dims must have the structure of {name}, with {keys}, got {stated}")
