"""DataParallel for recurrent modules."""

import inspect
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from .._native import extension
from ._call import Call, Run
from ._shards import AmbiguousArgument, UnknownLayout


def _warn_of_one_device(reason: str) -> None:
    warnings.warn(f"DataParallel ran this call on one device, as {reason}", stacklevel=2)


def _attempt(call: Call, sizes: list[int]) -> Run | None:
    """None if the model fails. A fault of its own comes up again in the last attempt."""
    pieces = call.split(sizes)
    with suppress(Exception):
        return call.apply(*pieces)
    return None


class DataParallel(nn.DataParallel[nn.Module]):
    """Like `nn.DataParallel`, but splits and joins everything where it has its batch, or raises.

    Args:
        batch_first: Whether the first argument has its batch in dimension 0 rather than 1. By
            default as in the first module that says.
        output_dims: Where the results have their batch: one int, or their structure with an int for
            each tensor. By default it is found, from shards of unequal size.
    """

    # Wrappers pickled by version 0.1 lack these.
    output_dims: Any = None
    _was_told_batch_first = False

    #: The results' dimensions, if the module has shown that it needs even shards.
    _remembered: dict[str, int] | None = None

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[int | torch.device] | None = None,
        output_device: int | torch.device | None = None,
        *,
        batch_first: bool | None = None,
        output_dims: Any = None,
    ) -> None:
        was_told = batch_first is not None
        if batch_first is None:
            layouts = (getattr(inner, "batch_first", None) for inner in module.modules())
            batch_first = next((bool(layout) for layout in layouts if layout is not None), False)
        super().__init__(module, device_ids, output_device, dim=0 if batch_first else 1)
        self.batch_first = batch_first
        self.output_dims = output_dims
        self._was_told_batch_first = was_told
        parameters = inspect.signature(module.forward).parameters.values()
        self._argument_names = [p.name for p in parameters if p.kind is not p.VAR_POSITIONAL]

    def forward(self, *args: Any, **kwargs: Any) -> object:
        """Return what the module does."""
        if not self.device_ids:
            return self.module(*args, **kwargs)
        for tensor in (*self.module.parameters(), *self.module.buffers()):
            if tensor.device != self.src_device_obj:
                raise RuntimeError(
                    f"module must be on device_ids[0], {self.src_device_obj}, got {tensor.device}"
                )
        call = Call(self, args, kwargs)
        try:
            return self._divide(call, call.batch or 0)
        except AmbiguousArgument as argument:
            _warn_of_one_device(
                f"it cannot tell where {argument} has its batch of {call.batch}. "
                "Another batch size avoids this."
            )
        return call.join(call.run([call.batch or 0]))

    def _divide(self, call: Call, batch: int) -> object:
        even = extension.shard_sizes(batch, len(self.device_ids), False)
        if call.is_bare or (self._was_told_batch_first and self.output_dims is not None):
            return call.join(call.run(even))
        if self._remembered is not None:
            with suppress(UnknownLayout):
                return call.join(call.run(even), self._remembered)
            self._remembered = None
        unequal = extension.shard_sizes(batch, len(self.device_ids), True)
        if unequal == even:
            return call.join(call.run(even))
        if (run := _attempt(call, unequal)) is None:
            return self._without_unequal_shards(call, even)
        try:
            result = call.join(run)
        except UnknownLayout:
            # squeeze() takes the batch from a shard of one.
            if min(unequal) > 1 or self.output_dims is not None:
                raise
            return self._without_unequal_shards(call, even)
        # The mean of the shards' means is the batch's only if they are even.
        if not run.shards.has_scalars or len(unequal) == 1:
            return result
        self._remembered = run.shards.found_dims
        del run, result
        return call.join(call.run(even), self._remembered)

    def _without_unequal_shards(self, call: Call, even: list[int]) -> object:
        """A model that fails on one device too may be written for its share. Any other raises."""
        if (run := _attempt(call, [sum(even)])) is not None:
            _warn_of_one_device(
                "it failed in unequal shards. Give batch_first and output_dims for even ones."
            )
            return call.join(run)
        run = call.run(even)
        result = call.join(run)
        self._remembered = run.shards.found_dims
        return result
