"""A QRNN's layers: in one operator call, or one by one where a user replaced or hooked any."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ._arguments import (
    Lengths,
    batch_size,
    check_is_cell,
    check_is_tensor,
    checked_lengths,
    checked_resets,
    lengths_tensor,
)
from ._native import ops
from ._packing import data_of, moved, refuse_to_export, unpack
from ._placement import chunks_of, placement_of
from ._plain import are_products, is_plain
from ._scripting.qrnn import ScriptableQRNN
from ._stack import dropped
from .layer import QRNNLayer, run_together
from .state import QRNNState, check_stack_state, join_cells, join_states, state_of_rows

State = Tensor | QRNNState | None


def suit_one_call(qrnn: ScriptableQRNN, layers: list[Any]) -> bool:
    return all(
        is_plain(layer, QRNNLayer) and layer.training == qrnn.training for layer in layers
    ) and are_products([layer.linear for layer in layers])


def run_layers(
    qrnn: ScriptableQRNN,
    input: Tensor | PackedSequence,
    hidden: State,
    lengths: Lengths | None,
    resets: Tensor | None,
) -> tuple[Any, Tensor | QRNNState]:
    layers: list[Any] = qrnn.all_layers()
    if suit_one_call(qrnn, layers):
        return run_together(
            layers, input, hidden, lengths, resets, "cells", qrnn.batch_first, dropout=qrnn.dropout,
            bidirectional=qrnn.bidirectional, dense=qrnn.dense, chunks=chunks_of(qrnn),
        )  # fmt: skip
    lengths, resets = _check_call(qrnn, layers, input, hidden, lengths, resets)
    if not isinstance(input, PackedSequence):
        return _run_one_by_one(qrnn, layers, input, hidden, lengths, resets)
    batch = unpack(input, qrnn.batch_first)
    own_lengths = _readable_on_host(batch.lengths)
    output, state = _run_one_by_one(qrnn, layers, batch.padded, hidden, own_lengths, None)
    return batch.repack(output), state


def _readable_on_host(lengths: Tensor) -> Tensor:
    """Wait for the GPU once, rather than in each layer. A CUDA graph or a compiler cannot."""
    if lengths.is_cuda and not torch.compiler.is_compiling():
        with torch.cuda.device(lengths.device):
            return lengths if torch.cuda.is_current_stream_capturing() else lengths.cpu()
    return lengths


def _check_call(
    qrnn: ScriptableQRNN,
    layers: list[Any],
    input: Tensor | PackedSequence,
    hidden: State,
    lengths: Lengths | None,
    resets: Tensor | None,
) -> tuple[Tensor | None, Tensor | None]:
    """Check, before any layer runs, all that a later one could refuse.

    Returns the lengths and the resets for the layers.
    """
    if isinstance(input, PackedSequence):
        for name, value in (("lengths", lengths), ("resets", resets)):
            if value is not None:
                raise ValueError(f"{name} must be None with a PackedSequence")
        refuse_to_export()
        _check_state(qrnn, layers, input, hidden)
        return None, None
    check_is_tensor("input", input)
    _check_state(qrnn, layers, input, hidden)
    resets = checked_resets(resets, input)
    if lengths is None:
        return None, resets
    lengths = _readable_on_host(lengths_tensor(lengths))
    checked_lengths(lengths, input, qrnn.batch_first)
    return lengths.long(), resets


def _check_state(
    qrnn: ScriptableQRNN, layers: list[Any], input: Tensor | PackedSequence, hidden: State
) -> None:
    if isinstance(hidden, QRNNState) and not all(
        hasattr(layer, "history_size") for layer in layers
    ):
        raise TypeError("A QRNNState needs every one of layers to be a QRNNLayer")
    # A user's only layer may take any input.
    is_foreign = len(layers) == 1 and not isinstance(layers[0], QRNNLayer)
    if is_foreign and (hidden is None or isinstance(hidden, QRNNState)):
        return
    batch = batch_size(input, qrnn.batch_first, getattr(layers[0], "input_size", qrnn.input_size))
    units = getattr(layers[-1], "hidden_size", qrnn.hidden_size)
    data = data_of(input)
    if isinstance(hidden, QRNNState):
        history_size = max([layer.history_size for layer in layers])
        check_stack_state(hidden, len(layers), units, history_size, data, batch)
        return
    for layer in layers:
        if isinstance(layer, QRNNLayer):
            layer.check_saved_history(batch)
    if hidden is not None:
        check_is_cell(hidden)
        ops._check_state.default("hidden", hidden, (len(layers), batch, units), data)


def _run_one_by_one(
    qrnn: ScriptableQRNN,
    layers: list[Any],
    features: Tensor,
    hidden: State,
    lengths: Lengths | None,
    resets: Tensor | None,
) -> tuple[Tensor, Tensor | QRNNState]:
    directions = 2 if qrnn.bidirectional else 1
    placement = placement_of(qrnn)
    states: list[Any] = []
    for first in range(0, len(layers), directions):
        if placement is not None:
            device = placement.layer_devices[first // directions]
            features, hidden, states = moved((features, hidden, states), device)
        outputs = []
        for row in range(first, first + directions):
            given = _own_state(hidden, row, layers)
            output, state = _call_layer(
                layers[row], features, given, lengths, resets, qrnn.batch_first
            )
            outputs.append(output)
            states.append(state)
        output = torch.cat(outputs, 2) if qrnn.bidirectional else outputs[0]
        if first + directions < len(layers):
            output = dropped(output, qrnn.dropout, qrnn.training)
            output = features = torch.cat([features, output], 2) if qrnn.dense else output
    return output, join_states(states) if isinstance(hidden, QRNNState) else join_cells(states)


def _own_state(hidden: State, row: int, layers: list[Any]) -> State:
    if not isinstance(hidden, QRNNState):
        return None if hidden is None else hidden[row]
    return (
        hidden
        if len(layers) == 1
        else state_of_rows(hidden, row, row + 1, layers[row].history_size)
    )


def _call_layer(
    layer: Any,
    input: Tensor,
    state: State,
    lengths: Lengths | None,
    resets: Tensor | None,
    batch_first: bool,
) -> tuple[Tensor, Any]:
    transposed = getattr(layer, "batch_first", False) != batch_first
    # A user's layer gets only what was given, and finds it on the input's device.
    given: dict[str, Any] = {}
    if lengths is not None:
        is_ours = type(layer).forward is QRNNLayer.forward
        given["lengths"] = lengths if is_ours else checked_lengths(lengths, input, batch_first)
    if resets is not None:
        given["resets"] = (resets.t() if transposed else resets).to(input.device)
    output, state = layer(input.transpose(0, 1) if transposed else input, state, **given)
    return output.transpose(0, 1) if transposed else output, state
