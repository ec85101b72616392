"""What `FlopCounterMode` counts for the operator pair: its products, as for torch's own layers."""

from collections.abc import Sequence
from typing import Any

from torch import Size
from torch.utils.flop_counter import register_flop_formula

from .native import ops

Shapes = Sequence[Size]


def _forward(
    input: Size, cells: Shapes, histories: Shapes, weights: Shapes, *_: Any, **__: Any
) -> int:
    return sum(2 * input[0] * input[1] * rows * columns for rows, columns in weights)


def _backward(*arguments: Any, **_: Any) -> int:
    """The fused kernel's second pass over the gates is left out: it is no work of the model's."""
    names = [argument.name for argument in ops._levels_backward.default._schema.arguments]
    call = dict(zip(names, arguments, strict=True))
    weights, wanted = call["weights"], call["wanted"]
    first = 1 + len(call["cells"]) + len(call["histories"])
    per_level, stages = len(weights) // len(call["windows"]), len(weights) // len(call["reversed"])
    products = [weight for index, weight in enumerate(weights) if first + index in wanted]
    for index, weight in enumerate(weights):
        # The gradient of what a weight multiplies is needed for any source below it.
        below = index if index % stages else index - index % per_level
        if min(wanted) < (first + below if below else 1):
            products.append(weight)
    return _forward(call["input"], (), (), products)


register_flop_formula(ops._levels)(_forward)
register_flop_formula(ops._levels_backward)(_backward)
