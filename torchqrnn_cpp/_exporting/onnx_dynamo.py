"""Lets `torch.onnx.export` look through our operators, down to the scan of onnx_scan.py.

It functionalizes the exported program, and that is where they are met.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

from .._core.native import ops
from .aten import FUSED, RECURRENCE
from .onnx_scan import sequence_scan


def _functionalize(
    decompose: Callable[..., Any], mode: Any, operator: Any, types: Any, args: Any, kwargs: Any
) -> Any:
    if not torch.onnx.is_in_onnx_export():
        return mode.__torch_dispatch__(operator, types, args, kwargs)
    with mode:
        return decompose(*args, **kwargs)


for _operator, _decompose in {
    **FUSED,
    **RECURRENCE,
    ops._sequence_scan.default: sequence_scan,
}.items():
    torch.library.register_torch_dispatch(
        _operator.name(), FunctionalTensorMode, partial(_functionalize, _decompose)
    )
