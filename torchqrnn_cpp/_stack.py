"""Calls of the stack operator, which holds the loop over layers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import has_torch_function

from ._arguments import Lengths, batch_size, check_is_cell, check_is_tensor, lengths_tensor
from ._native import ops, stack
from ._packing import data_of, packing_of, refuse_to_export, with_data
from ._plain import Parameters
from .state import QRNNState, check_state_types

if TYPE_CHECKING:
    from .layer import QRNNLayer


class Layout(NamedTuple):
    """The arguments with which each `_sequence_*` operator ends: a checked SequenceLayout."""

    lengths: Tensor | None = None
    resets: Tensor | None = None
    tokens: Tensor | None = None
    bounds: Tensor | None = None
    batch_first: bool = False
    reverse: bool = False


def call_stack(
    input: Tensor | PackedSequence,
    parameters: Parameters,
    form: str,
    state: tuple[Tensor | None, Tensor | None, Tensor | None],
    lengths: Lengths | None,
    resets: Tensor | None,
    *,
    windows: list[int],
    zoneouts: list[float],
    training: bool,
    batch_first: bool,
    bidirectional: bool = False,
    dropout: float = 0,
    projections: list[Tensor] | None = None,
    conditions: list[Tensor] | None = None,
    saved_inputs: list[Tensor] | None = None,
    poolings: str = "fo",
    reversed: Sequence[int] = (),
    dense: bool = False,
    feeds_more: bool = False,
    cell_weights: list[Tensor] | None = None,
    cell_biases: list[Tensor] | None = None,
    chunks: int = 0,
) -> list[Any]:
    """Return the output and the parts of the state. csrc/ops/layers/stack.h explains the arguments.

    `state` is the cells, an LSTM's last outputs, and the history.
    """
    if isinstance(input, PackedSequence):
        refuse_to_export()
        data, packing = input.data, packing_of(input)
    else:
        check_is_tensor("input", input)
        data, packing = input, None
    if lengths is not None:
        lengths = lengths_tensor(lengths)
    if resets is not None:
        check_is_tensor("resets", resets)
    weights, biases = parameters
    arguments = (data, weights, biases, form, windows, zoneouts, *state, lengths, resets)
    results: list[Any]
    # Only torch.ops shows the call to the compiler and to __torch_function__.
    if is_compiling() or has_torch_function(
        (
            *arguments,
            *weights,
            *biases,
            *(projections or ()),
            *(conditions or ()),
            *(saved_inputs or ()),
            *(cell_weights or ()),
            *(cell_biases or ()),
        )
    ):
        results = ops._stack.default(
            *arguments, training=training, batch_first=batch_first, bidirectional=bidirectional,
            dropout=dropout, projections=projections, conditions=conditions,
            saved_inputs=saved_inputs, packing=packing, poolings=poolings, reversed=reversed,
            dense=dense, feeds_more=feeds_more, cell_weights=cell_weights, cell_biases=cell_biases,
            chunks=chunks,
        )  # fmt: skip
    else:
        results = stack(
            *arguments, training, batch_first, bidirectional, dropout, projections, conditions,
            saved_inputs, packing, poolings, reversed, dense, feeds_more, cell_weights, cell_biases,
            chunks,
        )  # fmt: skip
    if isinstance(input, PackedSequence):
        return [with_data(input, results[0]), *results[1:]]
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
    windows, zoneouts, poolings, directions, wide = [], [], [], [], []
    for layer in layers:
        windows.append(layer.window)
        zoneouts.append(layer.zoneout)
        poolings.append(layer._pooling)
        directions.append(1 if layer.reverse else 0)
        if layer.window > 1:
            wide.append(layer)

    if isinstance(hidden, QRNNState):
        check_state_types(hidden)
        form, state, saved = "stream", (hidden.cell, None, hidden.history), None
    else:
        if hidden is not None:
            check_is_cell(hidden)
        state = (hidden, None, None)
        saved = (
            _saved_inputs(wide, input, options["batch_first"], layers[0].input_size)
            if wide
            else None
        )
    output, cell, *rest = call_stack(
        input, parameters, form, state, lengths, resets, windows=windows, zoneouts=zoneouts,
        poolings=" ".join(poolings), reversed=directions, saved_inputs=saved, **options,
    )  # fmt: skip
    if form == "stream":
        return output, QRNNState(cell, *rest)
    for layer, inputs in zip(wide, rest, strict=False):
        if layer.save_prev_x:
            layer.prevX = inputs.detach()
    return output, cell


def _saved_inputs(
    layers: list["QRNNLayer"], input: Tensor | PackedSequence, batch_first: bool, features: int
) -> list[Tensor] | None:
    """Each layer's `prevX` or zeros, unless no layer has or keeps one."""
    if not any(layer.save_prev_x or layer.prevX is not None for layer in layers):
        return None
    data = data_of(input)
    # The operator checks the input, but one of another rank has no batch size to compare.
    is_plain_batch = isinstance(input, Tensor) and input.dim() == 3
    batch = (
        data.size(0 if batch_first else 1)
        if is_plain_batch
        else batch_size(input, batch_first, features)
    )
    for layer in layers:
        layer.check_saved_history(batch)
    return [
        data.new_zeros(layer.window - 1, batch, layer.input_size)
        if layer.prevX is None
        else layer.prevX
        for layer in layers
    ]
