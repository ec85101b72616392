"""Export to standard ONNX operators. Needs the extra: ``pip install torchqrnn_cpp[onnx]``."""

import os
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn

from ._native import ops


def export(
    model: nn.Module,
    args: tuple[Any, ...] | torch.Tensor,
    f: str | os.PathLike[str] | None = None,
    *,
    kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
    **options: Any,
) -> "torch.onnx.ONNXProgram":
    """Export `model`, as `torch.onnx.export` does, and return the `ONNXProgram`.

    Without `dynamic_shapes`, every dimension of the inputs that the model leaves free is dynamic.
    Give examples with T and B above 1, since `torch.export` fixes sizes of 1. `options` go to
    `torch.onnx.export`.
    """
    try:
        from ._onnx_scan import recurrence
    except ModuleNotFoundError as error:
        raise ImportError(
            f"ONNX export needs '{error.name}'. Run `pip install torchqrnn_cpp[onnx]`."
        ) from error

    args = args if isinstance(args, tuple) else (args,)
    if dynamic_shapes is None:
        dynamic_shapes = _all_free_dimensions(model, args, kwargs)
    program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
    # Look through the composite operators, and write the fused ones with torch's own.
    decompositions: dict[Any, Callable[..., Any]] = {
        operator: decompose
        for operator, decompose in torch.export.default_decompositions().items()
        if operator.namespace == "torchqrnn"
    }
    decompositions[ops.forget_mult.default] = ops._decomposed_forget_mult.default
    decompositions[ops._sequence_scan.default] = ops._decomposed_sequence_scan.default
    decompositions[ops._sequence_window.default] = ops._decomposed_sequence_window.default
    decompositions[ops._linear.default] = nn.functional.linear
    translations: dict[Any, Any] = {ops._reset_recurrence.default: recurrence}
    translations.update(options.pop("custom_translation_table", None) or {})
    options.setdefault("verbose", False)
    exported = torch.onnx.export(
        program.run_decompositions(decompositions),
        f=f,
        custom_translation_table=translations,
        **options,
    )
    return cast("torch.onnx.ONNXProgram", exported)


def _all_free_dimensions(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None
) -> Any:
    shapes = torch.export.ShapesCollection()
    for leaf in torch.utils._pytree.tree_leaves((args, kwargs)):
        if isinstance(leaf, torch.Tensor):
            shapes[leaf] = dict.fromkeys(range(leaf.dim()), torch.export.Dim.AUTO)
    return shapes.dynamic_shapes(model, args, kwargs)
