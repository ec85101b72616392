"""Adds a graph of ATen operators to the TorchScript exporter's ONNX graph."""

import operator
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.onnx._internal.torchscript_exporter import jit_utils
from torch.onnx._internal.torchscript_exporter._type_utils import JitScalarType
from torch.onnx._internal.torchscript_exporter.registration import registry

__all__ = ["JitScalarType", "translate"]

aten = torch.ops.aten

_ON_SIZES = {operator.add: "Add", operator.sub: "Sub", operator.mul: "Mul"}

#: The exporter knows these by older names.
_NAMES = {"aten::sym_size": "aten::size"}


def translate(g: Any, module: fx.GraphModule, inputs: Sequence[Any]) -> list[torch.Value]:
    """`inputs` are the exporter's values, or constant tensors."""
    graph = module.graph
    values: dict[fx.Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in graph.nodes:
        # The others are assertions.
        if node.op == "call_function" and node.users:
            values[node] = _call(g, node, *fx.map_arg((node.args, node.kwargs), values.get))
        elif node.op == "get_attr":
            values[node] = getattr(module, node.target)
    return [values[result] for result in graph.output_node().args[0]]  # type: ignore[union-attr,index]


def _call(g: Any, node: fx.Node, args: Any, kwargs: Any) -> Any:
    target: Any = node.target
    if target is operator.getitem:
        return args[0][args[1]]
    if target is torch.ops.higher_order.scan:
        return _scan(g, *args[:3])
    if target in (aten.alias.default, aten.detach.default):
        return args[0]
    if target is aten.cat.default:
        return g.op("Concat", *args[0], axis_i=args[1] if len(args) > 1 else 0)
    if target in _ON_SIZES:
        return g.op(_ON_SIZES[target], *[_value(g, size) for size in args])
    if target in (aten._to_copy.default, aten.scalar_tensor.default, aten.full.default):
        kind = JitScalarType.from_dtype(node.meta["val"].dtype).onnx_type()
        cast = g.op("Cast", _value(g, args[-1]), to_i=kind)
        if target is not aten.full.default or not args[0]:
            return cast
        target, args, kwargs = aten.expand.default, (cast, args[0]), {}
    parameters = target._schema.arguments[len(args) :]
    args = [*args, *[kwargs.get(own.name, own.default_value) for own in parameters]]
    if target is aten.slice.Tensor:
        args[2:4] = args[2] or 0, sys.maxsize if args[3] is None else args[3]
    count = {"_outputs": len(node.meta["val"])} if isinstance(node.meta["val"], list) else {}
    functions: Any = registry.get_function_group(
        _NAMES.get(target._schema.name, target._schema.name)
    )
    return functions.get(g.opset)(g, *[_value(g, argument) for argument in args], **count)


def _value(g: Any, argument: Any) -> Any:
    if isinstance(argument, (torch.Value, str)):
        return argument
    if argument is None or isinstance(argument, (torch.device, torch.layout, torch.memory_format)):
        return g.op("prim::Constant").setType(torch._C.OptionalType.ofTensor())
    if isinstance(argument, list) and not all(isinstance(entry, int) for entry in argument):
        sizes = [g.op("Reshape", _value(g, size), _value(g, [1])) for size in argument]
        return g.op("Concat", *sizes, axis_i=0)
    if isinstance(argument, torch.dtype):
        argument = int(JitScalarType.from_dtype(argument))
    dtype = torch.double if isinstance(argument, float) else None
    return g.op("Constant", value_t=torch.as_tensor(argument, dtype=dtype))


def _scan(g: Any, body: fx.GraphModule, carried: list[Any], steps: list[Any]) -> Any:
    """As a Loop, since this exporter cannot write a Scan's body."""
    counter, goes_on = g.op("Gather", g.op("Shape", steps[0]), _value(g, 0)), _value(g, True)
    outputs, (inner,), _ = jit_utils.add_op_with_blocks(
        g, "Loop", counter, goes_on, *carried, outputs=2
    )
    block: Any = inner.block
    index, goes_on, *carried = (
        block.addInputToBlock().setType(value.type()) for value in (counter, goes_on, *carried)
    )
    rows = [inner.op("Gather", tensor, index) for tensor in steps]
    for result in (inner.op("Identity", goes_on), *translate(inner, body, [*carried, *rows])):
        block.registerOutput(result)
    # The last cell, and each step's.
    return outputs[0].setType(carried[0].type()), outputs[1].setType(steps[0].type())
