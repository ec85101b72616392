"""The call of the stack operator, which holds the loop over layers."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.jit import is_scripting  # type: ignore[attr-defined]
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import has_torch_function

from ._arguments import Lengths, check_is_tensor, lengths_tensor
from ._native import extension, ops
from ._packing import packing_of, refuse_to_export


class Layout(NamedTuple):
    """The arguments with which each `_sequence_*` operator ends: a checked SequenceLayout."""

    lengths: Tensor | None = None
    resets: Tensor | None = None
    tokens: Tensor | None = None
    bounds: Tensor | None = None
    batch_first: bool = False
    reverse: bool = False


#: A batch as operators take it: its data, lengths, resets and packing.
Sequences = tuple[Tensor, Tensor | None, Tensor | None, list[Tensor] | None]


class StackCall(NamedTuple):
    """The arguments of `_run_stack`, which csrc/ops/layers/stack_operator.h explains."""

    input: Tensor
    lengths: Tensor | None
    resets: Tensor | None
    packing: list[Tensor] | None
    parameters: list[Tensor]
    names: str
    kinds: str
    windows: list[int]
    reversed: list[int]
    zoneouts: list[float]
    training: bool
    batch_first: bool
    form: str
    cell: Tensor | None = None
    last_output: Tensor | None = None
    history: Tensor | None = None
    saved_inputs: list[Tensor] | None = None
    bidirectional: bool = False
    dense: bool = False
    dropout: float = 0.0
    feeds_more: bool = False
    chunks: int = 0


def call_stack(call: StackCall) -> list[Tensor]:
    """Return the output and the parts of the state. It is TorchScript."""
    if not is_scripting():
        # Only torch.ops, which is slower, shows a call to the compiler and to __torch_function__.
        arguments = (*call, *call.parameters, *(call.saved_inputs or ()))
        if not (torch.compiler.is_compiling() or has_torch_function(arguments)):
            return extension.run_stack(*call)
    results: list[Tensor] = ops._run_stack(*call)
    return results


def as_sequences(
    input: Tensor | PackedSequence, lengths: Lengths | None, resets: Tensor | None
) -> Sequences:
    if lengths is not None:
        lengths = lengths_tensor(lengths)
    if resets is not None:
        check_is_tensor("resets", resets)
    if isinstance(input, PackedSequence):
        refuse_to_export()
        return input.data, lengths, resets, packing_of(input)
    check_is_tensor("input", input)
    return input, lengths, resets, None


def dropped(output: Tensor, dropout: float, training: bool) -> Tensor:
    """Dropout between layers that are called one by one, with the mask that the operator draws."""
    if not training or dropout == 0:
        return output
    kept = output.new_empty(output.shape, dtype=torch.bool).bernoulli_(1 - dropout)
    return output * kept * (1 / (1 - dropout) if dropout < 1 else 0.0)
