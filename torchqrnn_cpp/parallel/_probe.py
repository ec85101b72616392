"""Learn from a few copied sequences where a model's results have their batch."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_sequence
from torch.utils import _pytree

from .._native import extension
from ._call import Arguments, Call, Log
from ._joining import Dims, Joiner
from ._nesting import has_an_entry_per_sequence, zip_results
from ._sandbox import sandbox
from ._splitting import Samples


@dataclass
class Layout:
    dims: Dims = field(default_factory=dict)
    #: What the model raised, if the probe failed.
    failure: str = ""
    needs_whole_batch: bool = False
    #: The values of `Call.settings` for which `dims` was confirmed.
    settings: list[object] = field(default_factory=list)


def probe(call: Call, smallest_shard: int) -> Layout:
    """Raises if splitting the batch would cut time, or if a result has no batch."""
    module, device = call.wrapper.module, call.wrapper.src_device_obj
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise RuntimeError("Call a lazy module once before DataParallel does")

    def samples(*rows: list[int]) -> list[Arguments]:
        with torch.no_grad():
            return call.split(Samples(call.batch, [*rows], device))

    def join(results: list[Any], sizes: list[int]) -> Dims:
        joiner = Joiner(sizes, device, None, {})
        joiner.join(results, call.wrapper.output_dims)
        return joiner.found

    def failed(error: Exception) -> Layout:
        layout = Layout(failure=f"{type(error).__name__}: {error}")
        # If this fails too, the model is written for its share, or the caller's run will raise.
        with suppress(Exception):
            # A lone sample would not be cut, and so not copied.
            _run(call, samples(list(range(call.batch)), [0])[0])
            layout.needs_whole_batch = True
        return layout

    # A packed input says itself where its batch is.
    is_packed = isinstance(call.input, PackedSequence)
    rows = torch.arange(call.batch) if is_packed else call.input.movedim(call.dim, 0)
    four, swapped, three, one = samples(*extension.probe_rows(rows), [0])
    try:
        (large, large_log), (small, small_log) = _run(call, four), _run(call, three)
        evaluated = [] if is_packed else _evaluate(call, four, swapped, three)
    except Exception as error:
        return failed(error)
    extension.check_time_is_whole([large_log, small_log], [4, 3], call.dim == 0)
    if evaluated:
        _check_rows_are_separate(evaluated, call.dim == 0)
    if smallest_shard == 1:
        # squeeze() takes the batch from a single sequence, and BatchNorm may refuse one.
        try:
            join([large, _run(call, one)[0]], [4, 1])
        except Exception as error:
            return failed(error)
    return Layout(join([large, small], [4, 3]))


def _run(call: Call, arguments: Arguments) -> tuple[Any, Log]:
    def note_torchs_layer(layer: Any, given: tuple[Any, ...]) -> None:
        if given and isinstance(given[0], Tensor) and given[0].dim() == 3:
            first, second, _ = given[0].shape
            log.append((second, first) if layer.batch_first else (first, second))

    module, log = call.wrapper.module, Log()
    with sandbox(module, call.wrapper.src_device_obj):
        for layer in module.modules():
            if isinstance(layer, nn.RNNBase):
                layer.register_forward_pre_hook(note_torchs_layer)
        result, own_log = extension.with_scan_log(lambda: _call_on_copies(module, arguments))
    return result, log + own_log


def _evaluate(call: Call, four: Arguments, swapped: Arguments, three: Arguments) -> list[Any]:
    """In eval mode, where neither dropout nor BatchNorm makes a row depend on its place."""

    def in_turn(*all_arguments: Arguments) -> list[Any]:
        module = call.wrapper.module
        with sandbox(module, call.wrapper.src_device_obj):
            for part in module.modules():
                part.training = False
            return [_call_on_copies(module, arguments) for arguments in all_arguments]

    first, again = in_turn(four, four)
    reordered = first
    # A model may insist on sorted lengths.
    with suppress(Exception):
        (reordered,) = in_turn(swapped)
    return [first, again, reordered, *in_turn(three)]


def _call_on_copies(module: nn.Module, arguments: Arguments) -> Any:
    args, kwargs = _pytree.tree_map(
        lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf), arguments
    )
    return module(*args, **kwargs)


def _check_rows_are_separate(results: list[Any], batch_first: bool) -> None:
    def is_list(_: str, parts: Sequence[Any]) -> bool:
        return has_an_entry_per_sequence(parts, [4, 4, 4, 3])

    def check(name: str, parts: Sequence[Any], _: None) -> Any:
        tensors = [_as_rows(part) for part in parts] if is_list(name, parts) else parts
        if all(isinstance(tensor, Tensor) for tensor in tensors):
            four, again, swapped, three = tensors
            extension.check_rows_are_separate(name, four, again, swapped, three, batch_first)
        return parts[0]

    zip_results(check, is_list, results)


def _as_rows(entries: Sequence[Any]) -> Tensor:
    """A row for each entry, with all the numbers in it."""
    rows = []
    for entry in entries:
        numbers = [n for n in _pytree.tree_leaves(entry) if isinstance(n, (Tensor, Number))]
        rows.append(
            torch.cat([torch.zeros(0), *(torch.as_tensor(n).cpu().flatten() for n in numbers)])
        )
    return pad_sequence(rows, batch_first=True)
