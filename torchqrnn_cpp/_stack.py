"""Calls of the stack operator, which holds the loop over layers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ._arguments import Lengths, batch_size, check_is_cell, check_is_tensor, lengths_tensor
from ._native import ops
from ._packing import with_data
from ._plain import Parameters
from .state import QRNNState, check_state_types

if TYPE_CHECKING:
    from .layer import QRNNLayer


class Layout(NamedTuple):
    """The arguments with which each `_sequence_*` operator ends: a checked SequenceLayout."""

    lengths: Tensor | None = None
    resets: Tensor | None = None
    tokens: None = None
    bounds: None = None
    batch_first: bool = False
    reverse: bool = False


def call_stack(
    input: Tensor | PackedSequence,
    arguments: tuple[Any, ...],
    lengths: Lengths | None,
    resets: Tensor | None,
    options: dict[str, Any],
) -> list[Any]:
    """Return the output and the parts of the state.

    `arguments` are the operator's from the weights to the history; csrc/ops/schemas.cpp lists them.
    """
    if lengths is not None:
        lengths = lengths_tensor(lengths)
    if resets is not None:
        check_is_tensor("resets", resets)
    results: list[Any]
    if isinstance(input, PackedSequence):
        packing = [part for part in input[1:] if part is not None]
        results = ops._stack.default(
            input.data, *arguments, lengths, resets, packing=packing, **options
        )
        return [with_data(input, results[0]), *results[1:]]
    check_is_tensor("input", input)
    results = ops._stack.default(input, *arguments, lengths, resets, **options)
    return results


def run_together(
    layers: Sequence["QRNNLayer"],
    parameters: Parameters,
    input: Tensor | PackedSequence,
    hidden: Tensor | QRNNState | None,
    lengths: Lengths | None,
    resets: Tensor | None,
    form: str,
    **options: Any,
) -> tuple[Any, Tensor | QRNNState]:
    """Run plain layers in one call. `form` is the operator's name for a `hidden` of cells."""
    sizes = [layer.window for layer in layers], [layer.zoneout for layer in layers]
    options["poolings"] = " ".join([layer._pooling for layer in layers])
    options["reversed"] = [int(layer.reverse) for layer in layers]

    if isinstance(hidden, QRNNState):
        check_state_types(hidden)
        arguments = (*parameters, "stream", *sizes, hidden.cell, None, hidden.history)
        output, cell, history = call_stack(input, arguments, lengths, resets, options)
        return output, QRNNState(cell, history)

    if hidden is not None:
        check_is_cell(hidden)
    wide = [layer for layer in layers if layer.window > 1]
    if any(layer.save_prev_x or layer.prevX is not None for layer in wide):
        batch = batch_size(input, options["batch_first"], layers[0].input_size)
        for layer in wide:
            layer.check_saved_history(batch)
        options["saved_inputs"] = [
            parameters[0][0].new_zeros(layer.window - 1, batch, layer.input_size)
            if layer.prevX is None
            else layer.prevX
            for layer in wide
        ]
    arguments = (*parameters, form, *sizes, hidden, None, None)
    output, cell, *latest = call_stack(input, arguments, lengths, resets, options)
    for layer, inputs in zip(wide, latest, strict=False):
        if layer.save_prev_x:
            layer.prevX = inputs.detach()
    return output, cell
