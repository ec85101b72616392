"""Cuts a call's arguments by batch, and joins its results, in the dimensions that were stated."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree

from .._core.arguments import moved
from .._core.native import extension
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


def _as_leaf(value: Tensor | PackedSequence) -> Any:
    is_packed = isinstance(value, PackedSequence)
    return extension.Leaf(*(value[:3] if is_packed else (value, None, None)))


def _from_leaf(leaf: Any, device: torch.device) -> Any:
    data, batch_sizes, order = leaf.parts()
    return moved(data if batch_sizes is None else PackedSequence(data, batch_sizes, order), device)


class Shards:
    """Consecutive parts of a batch, one for each device. A single shard needs no statements.

    This walks the containers. The C++ `Split` cuts and joins the tensors that it finds.

    Args:
        bounds: Where each shard begins, and where the last one ends.
        input: The call's first argument, whose packing a packed result must share.
    """

    def __init__(self, bounds: list[int], devices: Sequence[torch.device], input: Any) -> None:
        self.bounds, self.devices = bounds, devices[: len(bounds) - 1]
        packing = input if isinstance(input, PackedSequence) else torch.empty(0)
        self.tensors = extension.Split(bounds, _as_leaf(packing))

    def split(self, argument: str, value: Any, dim: Any, path: str = "") -> list[Any]:
        """Return each shard's part of an argument, or of its entry at `path`, on its device."""
        name, shards = argument + path, range(len(self.devices))
        if len(shards) == 1 or (isinstance(value, Tensor) and value.dim() == 0):
            dim = None
        elif isinstance(value, (QRNNState, PackedSequence)) and dim is not None:
            dim = 1
        is_tensor = isinstance(value, (Tensor, PackedSequence))
        is_by_entry = (type(value) is list and value and dim == 0) or _is_list_of_values(value)
        if not is_tensor and not (is_by_entry and (dim is UNSTATED or isinstance(dim, int))):
            entries, rebuild = _entries_of(value) or ({}, lambda _: value)
            dims = dims_of_entries("input_dims", name, dim, list(entries))
            parts = [self.split(argument, entries[key], dims.pop(0), path + key) for key in entries]
            return [rebuild([part[shard] for part in parts]) for shard in shards]
        # pack_padded_sequence wants lengths on the CPU, and our layers take them anywhere.
        stays = "lengths" in name and isinstance(value, Tensor) and value.is_cpu
        devices = [value.device for _ in shards] if stays else self.devices
        if dim is None:
            return [moved(value, device) for device in devices]
        if not isinstance(dim, int):
            raise ValueError(
                f"DataParallel was not told where {name} has its batch. Add "
                f"input_dims={{{argument!r}: DIM}}, with that dimension, or with None to give it "
                "whole to each replica."
            )
        if is_tensor:
            pieces = [self.tensors.cut(_as_leaf(value), dim, shard, name) for shard in shards]
            return list(map(_from_leaf, pieces, devices))
        return [
            moved(self._cut_entries(name, value, dim, shard), devices[shard]) for shard in shards
        ]

    def _cut_entries(self, name: str, value: Any, dim: int, shard: int) -> Any:
        """Cut a list or an array."""
        shape, span = getattr(value, "shape", (len(value),)), slice(*self.bounds[shard : shard + 2])
        if not -len(shape) <= dim < len(shape) or shape[dim] != self.bounds[-1]:
            raise ValueError(
                f"{name} must have a batch of {self.bounds[-1]} in dimension {dim}, got "
                f"{type(value).__name__} of shape {list(shape)}. Check input_dims. To cut the "
                "tensors inside a list, state a list with a dimension for each."
            )
        return (
            value[span] if len(shape) == 1 else value[(*[slice(None)] * (dim % len(shape)), span)]
        )

    def join(self, parts: Sequence[Any], dim: Any, device: torch.device, name: str) -> Any:
        """Join the shards' results, or one entry of each, on `device`."""
        first, containers = parts[0], [_entries_of(part) for part in parts]
        paths = [list(container[0]) if container else [] for container in containers]
        if len({type(part) for part in parts}) > 1 or paths.count(paths[0]) < len(parts):
            raise ValueError(
                f"{name} differs in structure between the shards, as a list with an entry for each "
                "sequence does. Return a tensor, and name its batch in output_dims."
            )
        if isinstance(first, (Tensor, PackedSequence)):
            pieces = [_as_leaf(part) for part in moved(list(parts), device)]
            joined = self.tensors.join(pieces, dim if isinstance(dim, int) else None, name)
            return _from_leaf(joined, device)
        if containers[0]:
            dim = 1 if isinstance(first, QRNNState) else dim
            dims = dims_of_entries("output_dims", name, dim, paths[0])
            entries = [
                self.join(
                    [each[0][path] for each in containers if each], stated, device, name + path
                )
                for path, stated in zip(paths[0], dims, strict=True)
            ]
            return containers[0][1](entries)
        if first is not None and len(parts) > 1:
            raise ValueError(
                f"DataParallel cannot join {name}, of type {type(first).__name__}. Return a "
                "tensor, and name its batch in output_dims."
            )
        return first
