"""The vmap rule of `_recurrence`, which every other operator reduces to under vmap.

It is here because the wheel's C++ headers for such rules include a file that the wheel lacks.
"""

from typing import Any

import torch
from torch import Tensor

from ._native import ops


def _fold_into_batch(
    info: Any, dims: tuple[int | None, ...], f: Tensor, x: Tensor, first: Tensor, reverse: bool
) -> tuple[Tensor, int]:
    f, x, first = (
        tensor.unsqueeze(1).expand(-1, info.batch_size, -1, -1)
        if dim is None
        else tensor.movedim(dim, 1)
        for tensor, dim in zip((f, x, first), dims, strict=False)
    )
    cells = ops._recurrence.default(f.flatten(1, 2), x.flatten(1, 2), first.flatten(1, 2), reverse)
    return cells.view(x.shape), 1


torch.library.register_vmap(ops._recurrence.default, _fold_into_batch)
