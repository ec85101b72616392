"""Forms of ATen's operators that Core ML's converter lacks or bends, in terms of others.

Each returns NotImplemented for a call that can stay as it is.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _pick_flags(pick: Callable[..., Tensor], table: Tensor, *args: Any, **kwargs: Any) -> Any:
    is_flags = table.dtype == torch.bool
    return pick(table.to(torch.int32), *args, **kwargs) != 0 if is_flags else NotImplemented


def _clamp_indices(indices: Tensor, min: Any = None, max: Any = None) -> Any:
    """The converter's own clamp gives floats, which index nothing."""
    if indices.dtype != torch.long or isinstance(min, float) or isinstance(max, float):
        return NotImplemented
    indices = indices if min is None else indices.maximum(indices.new_full((), min))
    return indices if max is None else indices.minimum(indices.new_full((), max))


REWRITES: dict[Any, Callable[..., object]] = {
    aten.gather.default: partial(_pick_flags, torch.gather),
    aten.index_select.default: partial(_pick_flags, torch.index_select),
    aten.clamp.default: _clamp_indices,
    # The converter's own adds 1e-4 to the divisor.
    aten.reciprocal.default: lambda x: x.new_ones(()) / x,
}
