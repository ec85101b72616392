"""Lets `torch.onnx.export` look through our operators, and find the recurrence as a Scan.

It functionalizes the exported program, and that is where they are met.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from .._core.native import ops
from .aten import FUSED


def _step(cell: Tensor, f: Tensor, x: Tensor, *cut: Tensor) -> list[Tensor]:
    cell = cell.masked_fill(cut[0], 0) if cut else cell
    cell = cell - f * cell + x
    return [cell, cell.clone()]


def _turning_step(
    cell: Tensor, real: Tensor, imag: Tensor, x: Tensor, *cut: Tensor
) -> list[Tensor]:
    cell = cell.masked_fill(cut[0], 0) if cut else cell
    cell = real * cell + imag * cell.flip(2) + x
    return [cell, cell.clone()]


def _recurrence_by_scan(
    f: Tensor, x: Tensor, first: Tensor, resets: Tensor | None, reverse: bool, turns: bool = False
) -> Tensor:
    from torch._higher_order_ops.scan import scan_op

    # A Scan's backward cannot keep a free size, and an exported model needs none.
    f, x, first = f.detach(), x.detach(), first.detach()

    def in_order(tensor: Tensor, delay: int = 0) -> Tensor:
        # With one more step, since ONNX Runtime cannot scan over none.
        tensor = tensor.flip(0) if reverse else tensor
        return torch.constant_pad_nd(tensor, (0, 0, 0, 0, delay, 1 - delay))

    steps, cell = [in_order(f), in_order(x)], first[0]
    if turns:
        pair = (int(x.size(2)) // 2, 2)
        f, x, cell = (own.unflatten(-1, pair) for own in (*steps, cell))
        real, imag = f[..., :1], f[..., 1:]
        steps = [torch.cat([real, real], 3), torch.cat([-imag, imag], 3), x]
    if resets is not None:
        # A reset lies before its step in time, so a reversed scan meets it a step later.
        cuts = in_order(resets.unsqueeze(2), delay=int(reverse))
        steps.append(cuts.unsqueeze(3) if turns else cuts)
    cells: Tensor = scan_op(_turning_step if turns else _step, [cell], steps, ())[1][:-1].flatten(2)
    return cells.flip(0) if reverse else cells


def _functionalize(
    decompose: Callable[..., Any], mode: Any, operator: Any, types: Any, args: Any, kwargs: Any
) -> Any:
    if not torch.onnx.is_in_onnx_export():
        return mode.__torch_dispatch__(operator, types, args, kwargs)
    with mode:
        return decompose(*args, **kwargs)


for _operator, _decompose in {**FUSED, ops._reset_recurrence.default: _recurrence_by_scan}.items():
    torch.library.register_torch_dispatch(
        _operator.name(), FunctionalTensorMode, partial(_functionalize, _decompose)
    )
