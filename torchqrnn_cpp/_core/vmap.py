"""The vmap rule of `_reset_recurrence`, which every other operator reduces to under vmap.

It is here because the wheel's C++ headers for such rules include a file that the wheel lacks.
"""

from typing import Any

import torch
from torch import Tensor

from .native import ops


def _fold_into_batch(
    info: Any,
    dims: tuple[int | None, ...],
    f: Tensor,
    x: Tensor,
    first: Tensor,
    resets: Tensor | None,
    reverse: bool,
    turns: bool = False,
) -> tuple[Tensor, int]:
    def spread(tensor: Tensor, dim: int | None) -> Tensor:
        if dim is not None:
            return tensor.movedim(dim, 1)
        return tensor.unsqueeze(1).expand(-1, info.batch_size, *tensor.shape[1:])

    f, x, first = (spread(tensor, dim) for tensor, dim in zip((f, x, first), dims, strict=False))
    flags = None if resets is None else spread(resets, dims[3]).flatten(1, 2)
    cells = ops._reset_recurrence.default(
        f.flatten(1, 2), x.flatten(1, 2), first.flatten(1, 2), flags, reverse, turns
    )
    return cells.view(x.shape), 1


torch.library.register_vmap(ops._reset_recurrence.default, _fold_into_batch)
