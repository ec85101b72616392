"""Join a model's results by batch. The rule is csrc/parallel/rule.h."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._native import extension
from .._packing import moved, with_data
from ._nesting import entries_of, has_an_entry_per_sequence, zip_results
from ._splitting import packed_ranges

#: Where each part of a result has its batch, by its name and its rank or other kind.
Dims = dict[tuple[str, int | str], int | None]


class UnknownLayout(RuntimeError):
    """A result does not have its batch where it was expected."""


class Joiner:
    """Joins the results of one run, and notes in `found` where they have their batch.

    `input` is the first argument, or None for a probe, which has no use for packed results.
    """

    def __init__(self, sizes: list[int], device: torch.device, input: Any, probed: Dims) -> None:
        self.sizes, self.device, self.input, self.probed = sizes, device, input, probed
        self.found: Dims = {}
        #: Whether a tensor has a shard's size in more than one dimension.
        self.sizes_coincide = False

    def join(self, results: Sequence[Any], output_dims: Any) -> Any:
        return zip_results(self._join_parts, self._is_list_by_sequence, results, output_dims)

    def _is_list_by_sequence(self, name: str, parts: Sequence[Any]) -> bool:
        is_telling = len(set(self.sizes)) > 1 or (name, "list") in self.probed
        return is_telling and has_an_entry_per_sequence(parts, self.sizes)

    def _join_parts(self, name: str, parts: Sequence[Any], stated: Any) -> Any:
        first = parts[0]
        if len({type(part) for part in parts}) > 1:
            raise UnknownLayout(f"{name} differs in type between devices, so no output_dims fits")
        if isinstance(first, Tensor):
            return self._join_tensors(name, [part.to(self.device) for part in parts], stated)
        if isinstance(first, PackedSequence):
            return self._join_packed(parts)
        if self._is_list_by_sequence(name, parts):
            self.found[name, "list"] = 0
            return moved(type(first)(itertools.chain(*parts)), self.device)
        if entries_of(first) or not all(part is first or (part == first) is True for part in parts):
            raise UnknownLayout(
                f"{name} differs between shards and is no tensor. Return a tensor with a batch "
                "dimension, which output_dims can name."
            )
        self.found[name, type(first).__name__] = None
        return first

    def _join_tensors(self, name: str, parts: list[Tensor], stated: Any) -> Tensor:
        if all(part.dim() == 0 for part in parts):
            return torch.stack(parts)
        if stated is not None and not isinstance(stated, int):
            raise ValueError(f"output_dims must have an int for the tensor {name}, got {stated}")
        if len(parts) == 1:
            return parts[0]
        key, shapes = (name, parts[0].dim()), [part.shape for part in parts]
        try:
            dim = extension.result_dim(name, shapes, self.sizes, stated, self.probed.get(key))
        except RuntimeError as error:
            raise UnknownLayout(error) from None
        self.found[key] = dim
        self.sizes_coincide |= shapes[0].count(self.sizes[0]) > 1
        return torch.cat(parts, dim)

    def _join_packed(self, parts: Sequence[PackedSequence]) -> Any:
        if len(parts) == 1 or self.input is None:
            return moved(parts[0], self.device)
        is_packed = isinstance(self.input, PackedSequence)
        ranges = packed_ranges(self.input, self.sizes) if is_packed else []
        if not ranges or not all(map(_is_packed_as, parts, ranges)):
            raise TypeError(
                "A module may return a PackedSequence only if it is packed as its input is"
            )
        data = torch.cat([part.data.to(self.device) for part in parts])
        order = torch.cat([rows for rows, _, _ in ranges]).argsort().to(self.device)
        return with_data(self.input, data.index_select(0, order))


def _is_packed_as(packed: PackedSequence, packed_range: tuple[Tensor, Tensor, Tensor]) -> bool:
    _, sizes, order = packed_range
    own = torch.arange(len(order)) if packed.sorted_indices is None else packed.sorted_indices
    return packed.batch_sizes.equal(sizes) and own.cpu().equal(order)
