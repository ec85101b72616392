"""Export to standard ONNX operators. Needs the extra: ``pip install torchqrnn_cpp[onnx]``."""

import importlib.util
import os
from typing import Any, cast

import torch
from torch import nn


def export(
    model: nn.Module,
    args: tuple[Any, ...] | torch.Tensor,
    f: str | os.PathLike[str] | None = None,
    *,
    kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
    **options: Any,
) -> "torch.onnx.ONNXProgram":
    """Call `torch.onnx.export`, and return the `ONNXProgram`.

    The file runs at any size that is left free, and fastest at sizes like the example's.

    Args:
        model: Any model, in eval mode.
        args: An example of its positional arguments.
        f: The path to write to, if any.
        kwargs: An example of its keyword arguments.
        dynamic_shapes: As for `torch.export.export`. Without this or `dynamic_axes`, every
            dimension of the inputs that the model leaves free is dynamic.
        options: Passed on to `torch.onnx.export`.

    Example:
        >>> program = onnx.export(QuasiGRU(10, 20).eval(), torch.randn(5, 3, 10))
        >>> output, h_n = program(torch.randn(9, 2, 10))
        >>> output.shape
        torch.Size([9, 2, 20])
    """
    if not options.get("dynamo", True):
        raise ValueError(
            "This function exports with dynamo=True. For dynamo=False, call torch.onnx.export."
        )
    if importlib.util.find_spec("onnxscript") is None:
        raise ImportError("ONNX export needs 'onnxscript'. Run `pip install torchqrnn_cpp[onnx]`.")
    args = args if isinstance(args, tuple) else (args,)
    if dynamic_shapes is None and options.get("dynamic_axes") is None:
        dynamic_shapes = _all_free_dimensions(model, args, kwargs)
    options = {"verbose": False, **options, "dynamo": True}
    exported = torch.onnx.export(
        model, args, kwargs=kwargs, dynamic_shapes=dynamic_shapes, **options
    )
    program = cast("torch.onnx.ONNXProgram", exported)
    # Torch does not rename the free sizes of a body's inputs, so tract would see two batch sizes.
    for body in program.model.graph.subgraphs():
        for value in body.inputs:
            value.shape = None
    if f is not None:
        program.save(
            f,
            include_initializers=options.get("export_params", True),
            keep_initializers_as_inputs=options.get("keep_initializers_as_inputs", False),
            external_data=options.get("external_data", True),
        )
    return program


def _all_free_dimensions(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None
) -> Any:
    shapes = torch.export.ShapesCollection()
    for leaf in torch.utils._pytree.tree_leaves((args, kwargs)):
        if isinstance(leaf, torch.Tensor):
            shapes[leaf] = dict.fromkeys(range(leaf.dim()), torch.export.Dim.AUTO)
    return shapes.dynamic_shapes(model, args, kwargs)
