"""Cuts a call's arguments by batch, and joins its results, in the dimensions that were stated."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree

from .._native import ops
from .._packing import moved, with_data
from ..state import QRNNState

#: Stands for an argument of which nothing was said. None would mean "give it whole to each".
UNSTATED = object()


def _entries_of(value: Any) -> tuple[dict[str, Any], Callable[[Sequence[Any]], Any]] | None:
    """Return a container's entries by their paths, and a function that makes one like it."""
    if not _pytree.tree_is_leaf(value) and not isinstance(value, PackedSequence):
        paths, structure = _pytree.tree_flatten_with_path(value, lambda inner: inner is not value)
        return {str(path[0]): entry for path, entry in paths}, structure.unflatten
    if isinstance(value, Mapping):
        kind: Any = type(value)
        entries = {f"[{key!r}]": entry for key, entry in value.items()}
        return entries, lambda new: kind(dict(zip(value, new, strict=True)))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        entries = {f".{name}": getattr(value, name) for name in names}
        return entries, lambda new: dataclasses.replace(value, **dict(zip(names, new, strict=True)))
    return None


def dims_of_entries(option: str, name: str, stated: Any, paths: Sequence[str]) -> list[Any]:
    """Return what `stated` says of each entry of a container. One dimension holds for them all."""
    if stated is None or stated is UNSTATED or isinstance(stated, int):
        return [stated] * len(paths)
    entries, _ = _entries_of(stated) or ({}, None)
    if entries.keys() == set(paths) or (
        isinstance(stated, Mapping) and entries.keys() > set(paths)
    ):
        return [entries[path] for path in paths]
    if isinstance(stated, (list, tuple)) and len(stated) == len(paths):
        return list(stated)
    raise ValueError(f"{option} must have the structure of {name}, with {paths}, got {stated}")


def _holds_tensors(value: Any) -> bool:
    if container := _entries_of(value):
        return any(map(_holds_tensors, container[0].values()))
    return isinstance(value, (Tensor, PackedSequence))


def _is_list_of_values(value: Any) -> bool:
    """Whether it is something like `lengths`, whose entries may belong to the sequences."""
    if type(value) in (list, tuple, range):
        return any(entry is not None for entry in value) and not _holds_tensors(value)
    return hasattr(value, "__array__") and not isinstance(value, Tensor) and value.ndim > 0


class Shards:
    """Consecutive parts of a batch, one for each device. A single shard needs no statements.

    Args:
        bounds: Where each shard begins, and where the last one ends.
        input: The call's first argument, whose packing a packed result must share.
    """

    def __init__(self, bounds: list[int], devices: Sequence[torch.device], input: Any) -> None:
        self.spans = list(itertools.pairwise(bounds))
        self.batch, self.devices, self.input = bounds[-1], devices[: len(self.spans)], input

    def split(self, argument: str, value: Any, dim: Any, path: str = "") -> list[Any]:
        """Return each shard's part of an argument, or of its entry at `path`, on its device."""
        name = argument + path
        dim = None if len(self.spans) == 1 else dim
        if isinstance(value, QRNNState) and dim is not None:
            dim = 1
        if isinstance(value, PackedSequence):
            pieces = self._whole(value) if dim is None else self._cut_packed(name, value)
        elif isinstance(value, Tensor):
            is_whole = dim is None or value.dim() == 0
            pieces = self._whole(value) if is_whole else self._cut(argument, name, value, dim)
            # pack_padded_sequence wants lengths on the CPU, and our layers take them anywhere.
            if "lengths" in name and value.is_cpu:
                return pieces
        elif (type(value) is list and value and dim == 0) or (
            (dim is UNSTATED or isinstance(dim, int)) and _is_list_of_values(value)
        ):
            pieces = self._cut(argument, name, value, dim)
        elif container := _entries_of(value):
            entries, rebuild = container
            dims = dims_of_entries("input_dims", name, dim, list(entries))
            parts = [
                self.split(argument, entry, own, path + key)
                for (key, entry), own in zip(entries.items(), dims, strict=True)
            ]
            return [rebuild([part[shard] for part in parts]) for shard in range(len(self.spans))]
        else:
            return self._whole(value)
        return [moved(piece, device) for piece, device in zip(pieces, self.devices, strict=True)]

    def _whole(self, value: Any) -> list[Any]:
        return [value] * len(self.spans)

    def _cut(self, argument: str, name: str, value: Any, dim: Any) -> list[Any]:
        """Cut a tensor, an array or a list."""
        if not isinstance(dim, int):
            raise ValueError(
                f"DataParallel was not told where {name} has its batch. Add "
                f"input_dims={{{argument!r}: DIM}}, with that dimension, or with None to give it "
                "whole to each replica."
            )
        shape = list(getattr(value, "shape", [len(value)]))
        if not -len(shape) <= dim < len(shape) or shape[dim] != self.batch:
            advice = "Check batch_first and input_dims."
            if isinstance(value, list) and _holds_tensors(value):
                advice += (
                    " To cut the tensors inside a list, state a list with a dimension for each."
                )
            raise ValueError(
                f"{name} must have a batch of {self.batch} in dimension {dim}, got "
                f"{type(value).__name__} of shape {shape}. {advice}"
            )
        if not hasattr(value, "shape"):
            return [value[begin:end] for begin, end in self.spans]
        leading = (slice(None),) * (dim % len(shape))
        pieces = [value[(*leading, slice(*span))] for span in self.spans]
        # A model may view() its input.
        is_dense = isinstance(value, Tensor) and value.is_contiguous()
        return [piece.contiguous() for piece in pieces] if is_dense else pieces

    def _packed_ranges(self, packed: PackedSequence) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Each shard's rows of the data, its batch sizes and its sorted indices."""
        return [
            ops._packed_range.default(packed.batch_sizes, packed.sorted_indices, *span)
            for span in self.spans
        ]

    def _cut_packed(self, name: str, packed: PackedSequence) -> list[Any]:
        if (batch := int(packed.batch_sizes[0])) != self.batch:
            raise ValueError(
                f"{name} must have a batch of {self.batch}, got a PackedSequence of {batch}"
            )
        return [
            PackedSequence(packed.data[rows.to(packed.data.device)], sizes, order)
            for rows, sizes, order in self._packed_ranges(packed)
        ]

    def join(self, parts: Sequence[Any], dim: Any, device: torch.device, name: str) -> Any:
        """Join the shards' results, or one entry of each, on `device`."""
        first, containers = parts[0], [_entries_of(part) for part in parts]
        paths = [list(container[0]) if container else [] for container in containers]
        if len({type(part) for part in parts}) > 1 or paths.count(paths[0]) < len(parts):
            raise ValueError(
                f"{name} differs in structure between the shards, as a list with an entry for each "
                "sequence does. Return a tensor, and name its batch in output_dims."
            )
        if isinstance(first, Tensor):
            return self._join_tensors([part.to(device) for part in parts], dim, name)
        if isinstance(first, PackedSequence):
            return self._join_packed(moved(list(parts), device), name)
        if containers[0]:
            dim = 1 if isinstance(first, QRNNState) else dim
            dims = dims_of_entries("output_dims", name, dim, paths[0])
            joined = [
                self.join([own[0][path] for own in containers if own], own_dim, device, name + path)
                for path, own_dim in zip(paths[0], dims, strict=True)
            ]
            return containers[0][1](joined)
        if first is not None and len(parts) > 1:
            raise ValueError(
                f"DataParallel cannot join {name}, of type {type(first).__name__}. Return a "
                "tensor, and name its batch in output_dims."
            )
        return first

    def _join_tensors(self, parts: list[Tensor], dim: Any, name: str) -> Tensor:
        if all(part.dim() == 0 for part in parts):
            return torch.stack(parts)
        if len(parts) == 1:
            return parts[0]
        shapes, sizes = [list(part.shape) for part in parts], [b - a for a, b in self.spans]
        if not isinstance(dim, int):
            raise ValueError(
                f"DataParallel was not told where {name}, of shape {shapes[0]} in a shard, has its "
                "batch. Add output_dims=DIM, or the result's structure with a dimension for each "
                "tensor."
            )
        expected = [shapes[0].copy() for _ in sizes]
        if is_in_range := -len(shapes[0]) <= dim < len(shapes[0]):
            for shape, size in zip(expected, sizes, strict=True):
                shape[dim] = size
        if not is_in_range or shapes != expected:
            raise ValueError(
                f"output_dims puts the batch of {name} in dimension {dim}, and the other sizes "
                f"must agree between devices, but batches of {sizes} gave shapes {shapes}"
            )
        return torch.cat(parts, dim)

    def _join_packed(self, parts: list[PackedSequence], name: str) -> PackedSequence:
        if len(parts) == 1:
            return parts[0]
        ranges = self._packed_ranges(self.input) if isinstance(self.input, PackedSequence) else []
        if not ranges or not all(map(_is_packed_as, parts, ranges)):
            raise ValueError(
                f"DataParallel joins a PackedSequence only if it is packed as its input is. Return "
                f"{name} padded, and name its batch in output_dims."
            )
        data = torch.cat([part.data for part in parts])
        order = torch.cat([rows for rows, _, _ in ranges]).argsort().to(data.device)
        return with_data(self.input, data.index_select(0, order))


def _is_packed_as(packed: PackedSequence, packed_range: tuple[Tensor, Tensor, Tensor]) -> bool:
    _, sizes, order = packed_range
    own = torch.arange(len(order)) if packed.sorted_indices is None else packed.sorted_indices
    return packed.batch_sizes.equal(sizes) and own.cpu().equal(order)
