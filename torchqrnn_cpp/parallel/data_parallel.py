"""DataParallel for recurrent modules."""

import dataclasses
import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from .._native import extension
from .._packing import moved
from .._warning import warn
from ._call import Call
from ._joining import Dims, Joiner, UnknownLayout
from ._probe import Layout, probe
from ._splitting import AmbiguousArgument

#: What each wrapper has learnt, by the kind of call. It is not pickled with the wrapper.
_layouts: WeakKeyDictionary[nn.Module, dict[object, Layout]] = WeakKeyDictionary()

#: A layout that has held under this many settings does not depend on them.
_ENOUGH_SETTINGS = 8

_STATE_BOTH = "Give batch_first and output_dims to split it without a probe."


class DataParallel(nn.DataParallel[nn.Module]):
    """Like `nn.DataParallel`, but splits and joins everything where it has its batch, or raises.

    Args:
        batch_first: Whether the first argument has its batch in dimension 0 rather than 1. By
            default as in the first module that says.
        output_dims: Where the results have their batch: one int, or their structure with an int for
            each tensor. By default a probe finds it.
    """

    # Wrappers pickled by version 0.1 lack these.
    output_dims: Any = None
    _was_told_batch_first = False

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
        sizes = extension.shard_sizes(call.batch, len(self.device_ids))
        is_told = self._was_told_batch_first and self.output_dims is not None
        try:
            if call.is_bare or is_told or len(sizes) == 1:
                return self._as_told(call, sizes)
            return self._as_probed(call, sizes)
        except AmbiguousArgument as argument:
            warn(
                f"DataParallel ran this call on one device, as it cannot tell where {argument} "
                f"has its batch of {call.batch}. Another batch size avoids this."
            )
        return self._as_told(call, [call.batch])

    def _as_told(self, call: Call, sizes: list[int]) -> object:
        results, logs = call.run(sizes)
        if not call.is_batched:
            return moved(results[0], self._device(self.output_device))
        extension.check_time_is_whole(logs, sizes, call.dim == 0)
        is_known = call.is_bare and self.output_dims is None
        dims = (call.dim, 1) if is_known else self.output_dims
        return self._joiner(call, sizes, {}).join(results, dims)

    def _as_probed(self, call: Call, sizes: list[int]) -> object:
        layouts, kind = _layouts.setdefault(self, {}), (call.kind(), min(sizes) == 1)
        known = layouts.get(kind)
        layout = known or probe(call, min(sizes))
        if layout.needs_whole_batch:
            layouts[kind] = layout
            warn(
                "DataParallel ran this call on one device, as the model failed on a part of the "
                f"batch ({layout.failure}). {_STATE_BOTH}"
            )
            return self._as_told(call, [call.batch])
        results, logs = call.run(sizes)
        if known is not None:
            with suppress(UnknownLayout):
                joiner = self._joiner(call, sizes, known.dims)
                result = joiner.join(results, self.output_dims)
                if _still_holds(known, joiner, call):
                    return result
            layout = probe(call, min(sizes))
        if layout.failure:
            extension.check_time_is_whole(logs, sizes, call.dim == 0)
            warn(
                f"DataParallel took dimension {call.dim} for the batch unchecked, as the model "
                f"failed in its probe ({layout.failure}). {_STATE_BOTH}"
            )
        joiner = self._joiner(call, sizes, layout.dims)
        result = joiner.join(results, self.output_dims)
        layouts[kind] = _confirmed(layout, joiner.found, call, known)
        return result

    def _joiner(self, call: Call, sizes: list[int], probed: Dims) -> Joiner:
        return Joiner(sizes, self._device(self.output_device), call.input, probed)

    def _device(self, index: Any) -> torch.device:
        return torch.device(self.src_device_obj.type, index)


def _confirmed(layout: Layout, found: Dims, call: Call, earlier: Layout | None) -> Layout:
    """What a run has shown, with what earlier ones did unless it contradicts them."""
    if earlier is None or any(earlier.dims.get(key, dim) != dim for key, dim in found.items()):
        earlier = Layout()
    settings = [*earlier.settings, call.settings()]
    return dataclasses.replace(layout, dims=earlier.dims | found, settings=settings)


def _still_holds(layout: Layout, joiner: Joiner, call: Call) -> bool:
    """A layout that has changed shows in the shapes, unless sizes coincide."""
    return joiner.found.keys() <= layout.dims.keys() and (
        not joiner.sizes_coincide
        or len(layout.settings) >= _ENOUGH_SETTINGS
        or call.settings() in layout.settings
    )
