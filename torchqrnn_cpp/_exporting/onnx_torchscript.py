"""Our operators for `torch.onnx.export(dynamo=False)`.

Its tracer cannot follow sizes through C++. So each call is exported by itself, with T and B free,
and the ATen graph that results is translated. That graph is the one which `dynamo=True` gets.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.onnx import symbolic_helper
from torch.onnx.utils import register_custom_op_symbolic
from torch.utils import _pytree

from .._core.arguments import NOT_EXPORTABLE
from .._core.native import ops
from .translation import JitScalarType, translate

OLDEST_OPSET = 13

#: By argument, its sizes. None is a size that is not known, and a string one that is free.
Shapes = dict[str, list[int | str | None]]


class _Call(nn.Module):
    def __init__(self, operator: Any, constants: dict[str, Any]) -> None:
        super().__init__()
        self.call = partial(operator, **constants)

    def forward(self, tensors: dict[str, Any]) -> Any:
        return self.call(**tensors)


def _free_stack_sizes(shapes: Shapes, constants: dict[str, Any]) -> None:
    if "packing.0" in shapes:
        raise RuntimeError(NOT_EXPORTABLE)
    is_batched = len(shapes["input"]) == 3
    leading = (["B", "T"] if constants["batch_first"] else ["T", "B"]) if is_batched else ["T"]
    for name, shape in shapes.items():
        kind = name.partition(".")[0]
        if kind in ("input", "resets"):
            shape[: len(leading)] = leading
        elif kind == "lengths" and is_batched:
            shape[0] = "B"
        elif kind in ("cell", "last_output", "history", "saved_inputs") and is_batched:
            shape[-2] = "B"


def _free_scan_sizes(shapes: Shapes, constants: dict[str, Any], time: int) -> None:
    f, x = shapes["f"], shapes["x"]
    free: list[Any] = [str(dim) for dim in range(len(x))]
    f[:] = [1 if own == 1 != size else name for own, size, name in zip(f, x, free, strict=True)]
    x[:] = free
    if (first := shapes.get("hidden_init")) is not None:
        first[:] = [1] * (len(first) == len(x)) + free[:time] + free[time + 1 :]


def _sizes(name: str, value: torch.Value, traced: torch.Value) -> list[Any]:
    """The exporter has inferred some sizes, and the tracer has seen others."""
    kinds: list[Any] = [own.type() for own in (value, traced)]
    known = [sizes for kind in kinds if (sizes := kind.varyingSizes()) is not None]
    if not known:
        raise RuntimeError(f"ONNX export cannot tell the shape of {name}. Use dynamo=True.")
    return [next((n for n in sizes if n is not None), None) for sizes in zip(*known, strict=True)]


def _has_known_sizes(g: Any, value: torch.Value) -> bool:
    """Whether the sizes that the exporter reports for `value` hold for every input.

    Where its shape inference fails, it reports the example's sizes, even for a dynamic axis. So we
    trust it only for an input of the graph, or in a graph without dynamic axes.
    """
    inputs = list(g.graph.inputs())
    return value in inputs or all(given.isCompleteTensor() for given in inputs)


def _sizes_in_example(call: torch.Node, shape: list[Any]) -> dict[str, int]:
    """Return the example's value of each free size in `shape`. They choose the form of the scan."""
    # The exporter has erased those of the arguments. The output of a traced call still has them.
    output: Any = call.output()
    users = [use.user for use in output.uses() if use.user.kind() == "prim::ListUnpack"]
    kind = (users[0].outputsAt(0) if users else output).type()
    traced = (isinstance(kind, torch.TensorType) and kind.varyingSizes()) or [None] * len(shape)
    # torch.export would fix a size of 0 or 1.
    pairs = zip(shape, traced, strict=True)
    return {name: max(size or 0, 2) for name, size in pairs if isinstance(name, str)}


def _constant(value: torch.Value, kind: str) -> Any:
    if symbolic_helper._is_none(value):
        return None
    if symbolic_helper._is_packed_list(value):
        return [_constant(entry, kind) for entry in symbolic_helper._unpack_list(value)]
    stored = symbolic_helper._node_get(value.node(), "value")
    stored = stored.tolist() if isinstance(stored, torch.Tensor) else stored
    return bool(stored) if kind == "bool" else stored


def _symbolic(operator: Any, free_sizes: Callable[..., None], g: Any, *given: torch.Value) -> Any:
    if g.opset < OLDEST_OPSET:
        raise RuntimeError(f"A QRNN needs opset_version {OLDEST_OPSET} or more, got {g.opset}")
    constants: dict[str, Any] = {}
    values: dict[str, Any] = {}
    seen: dict[str, tuple[torch.Value, torch.Value]] = {}
    arguments = zip(operator._schema.arguments, given, g.original_node.inputs(), strict=True)
    for argument, value, traced in arguments:
        name, kind = argument.name, str(argument.type)
        if "Tensor" not in kind or symbolic_helper._is_none(value):
            constants[name] = _constant(value, kind)
        elif "List" in kind:
            values[name] = list(value.node().inputs())
            pairs = zip(values[name], traced.node().inputs(), strict=True)
            seen |= {f"{name}.{index}": pair for index, pair in enumerate(pairs)}
        else:
            values[name], seen[name] = value, (value, traced)

    shapes = {name: _sizes(name, *pair) for name, pair in seen.items()}
    is_stack = free_sizes is _free_stack_sizes
    time = int(is_stack and constants["batch_first"] and len(shapes["input"]) == 3)
    is_one_step = is_stack and shapes["input"][time] == 1 and _has_known_sizes(g, values["input"])
    free_sizes(shapes, constants)
    if is_one_step:
        shapes = {
            name: [1 if size == "T" else size for size in own] for name, own in shapes.items()
        }
        # T may still depend on the data. The runtime then refuses this Split.
        one = g.op("Constant", value_t=torch.tensor([1]))
        values["input"] = g.op("Split", values["input"], one, axis_i=time)
    examples = []
    dynamic: Any = torch.export.ShapesCollection()
    hints = _sizes_in_example(g.original_node, shapes["input" if is_stack else "x"])
    for name, shape in shapes.items():
        if None in shape:
            raise RuntimeError(f"Only the steps and the batch of {name} may be dynamic axes")
        sizes: list[Any] = [hints[size] if isinstance(size, str) else size for size in shape]
        dtype = JitScalarType.from_value(seen[name][0], JitScalarType.FLOAT).dtype()
        examples.append(example := torch.zeros(sizes, dtype=dtype))
        dynamic[example] = {
            dim: torch.export.Dim.DYNAMIC for dim, n in enumerate(shape) if n in hints
        }

    flat, structure = _pytree.tree_flatten(values)
    call, args = _Call(operator, constants), (structure.unflatten(examples),)
    table = torch.export.default_decompositions()
    # Its reshapes would misread T = 0.
    del table[torch.ops.aten.linear.default]
    program = torch.export.export(call, args, dynamic_shapes=dynamic).run_decompositions(table)
    results = translate(g, program.graph_module, [*program.constants.values(), *flat])
    return g.op("prim::ListConstruct", *results) if is_stack else results[0]


for _operator, _free_sizes in (
    (ops._run_stack.default, _free_stack_sizes),
    (ops._stack.default, _free_stack_sizes),
    (ops.forget_mult.default, partial(_free_scan_sizes, time=0)),
    (ops.forget_mult_batch_first.default, partial(_free_scan_sizes, time=1)),
):
    register_custom_op_symbolic(_operator.name(), partial(_symbolic, _operator, _free_sizes), 9)
