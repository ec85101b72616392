"""Lets `torch.onnx.export` look through our operators, and find the recurrence as a Scan.

It functionalizes the exported program, and that is where they are met.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.scan import scan_op
from torch._subclasses.functional_tensor import FunctionalTensorMode

from .._native import ops
from .aten import FUSED, decayed


def _step(turns: bool, cell: Tensor, f: Tensor, x: Tensor, *cut: Tensor) -> list[Tensor]:
    cell = cell.masked_fill(cut[0], 0) if cut else cell
    cell = decayed(f, cell, turns) + x
    return [cell, cell.clone()]


def _recurrence_by_scan(
    f: Tensor, x: Tensor, first: Tensor, resets: Tensor | None, reverse: bool, turns: bool = False
) -> Tensor:
    def in_order(tensor: Tensor, delay: int = 0) -> Tensor:
        # With one more step, since ONNX Runtime cannot scan over none.
        tensor = tensor.flip(0) if reverse else tensor
        return torch.constant_pad_nd(tensor, (0, 0, 0, 0, delay, 1 - delay))

    steps = [in_order(f), in_order(x)]
    if resets is not None:
        # A reset lies before its step in time, so a reversed scan meets it a step later.
        steps.append(in_order(resets.unsqueeze(2), delay=int(reverse)))
    cells: Tensor = scan_op(partial(_step, turns), [first[0]], steps, ())[1][:-1]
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
