"""DataParallel for recurrent modules."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._arguments import lengths_tensor
from .._native import extension
from .._plain import is_plain
from ..decoder import QRNNDecoder
from ..layer import QRNNLayer
from ..lstm import DropInLSTM
from ..qrnn import QRNN
from ._shards import AmbiguousArgument, Shards, UnknownLayout

_KNOWN_KINDS = (QRNN, QRNNLayer, DropInLSTM, QRNNDecoder, nn.LSTM, nn.GRU, nn.RNN)


def _logging_its_scans(replica: nn.Module) -> Callable[..., Any]:
    # Torch's worker threads inherit that autocast is on, but not its dtype.
    enabled, dtype = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast("cuda", dtype, enabled):
            return extension.with_scan_log(lambda: replica(*args, **kwargs))

    return call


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

    #: The results' dimensions, if the module returns scalars too and so needs even shards.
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
        call = _Call(self, args, kwargs)
        try:
            return self._settle(call)
        except AmbiguousArgument as argument:
            warnings.warn(
                f"DataParallel runs this call on one device, as it cannot tell where {argument} "
                f"has its batch of {call.batch}. Another batch size avoids this.",
                stacklevel=4,
            )
        return call.run([call.batch])[0]

    def _settle(self, call: "_Call") -> object:
        even = extension.shard_sizes(call.batch, len(self.device_ids), False)
        if call.is_bare or (self._was_told_batch_first and self.output_dims is not None):
            return call.run(even)[0]
        if self._remembered is not None:
            with suppress(UnknownLayout):
                return call.run(even, self._remembered)[0]
            self._remembered = None
        unequal = extension.shard_sizes(call.batch, len(self.device_ids), True)
        result, shards = call.run(unequal)
        # The mean of the shards' means is the batch's only if they are even.
        if shards.has_scalars and len(unequal) > 1 and unequal != even:
            self._remembered = shards.found_dims
            del result
            result, _ = call.run(even, self._remembered)
        return result


class _Call:
    """One call's arguments, which can be run in any division."""

    def __init__(self, wrapper: DataParallel, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.wrapper, module = wrapper, wrapper.module
        self.dim = 0 if wrapper.batch_first else 1
        self.is_bare = (
            type(module) in _KNOWN_KINDS
            and is_plain(module, type(module))
            and bool(module.batch_first) == bool(wrapper.batch_first)
        )
        self.positional = wrapper._argument_names[: len(args)]
        self.positional += [f"argument {index}" for index in range(len(self.positional), len(args))]
        self.keywords = list(kwargs)
        named = {**dict(zip(self.positional, args, strict=True)), **kwargs}
        self.named = {name: self._prepared(name, value) for name, value in named.items()}
        self.input_name = next(name for name in (*wrapper._argument_names, *named) if name in named)
        self.batch = self._batch_size(named[self.input_name])

    def _prepared(self, name: str, value: Any) -> Any:
        return lengths_tensor(value) if name.endswith("lengths") and value is not None else value

    def _batch_size(self, input: Any) -> int:
        if isinstance(input, PackedSequence):
            return int(input.batch_sizes[0])
        if not isinstance(input, Tensor):
            raise TypeError(
                f"{self.input_name} must be a tensor or a PackedSequence, from which DataParallel "
                f"reads the batch size, got {type(input).__name__}"
            )
        takes_unbatched = isinstance(self.wrapper.module, (DropInLSTM, nn.RNNBase))
        return 1 if input.dim() < (3 if takes_unbatched else 2) else input.size(self.dim)

    def _known_dim(self, name: str) -> Callable[[Tensor], int] | None:
        if name in (self.input_name, "resets") or (self.is_bare and name == "memory"):
            return lambda tensor: min(self.dim, tensor.dim() - 1)
        return (lambda state: 1 if state.dim() > 2 else 0) if self.is_bare else None

    def run(self, sizes: list[int], remembered: dict[str, int] | None = None) -> tuple[Any, Shards]:
        wrapper = self.wrapper
        device = partial(torch.device, wrapper.src_device_obj.type)
        shards = Shards(sizes, list(map(device, wrapper.device_ids)), self.named[self.input_name])
        pieces = {
            name: shards.split(name, value, self._known_dim(name))
            for name, value in self.named.items()
        }
        args = [tuple(pieces[name][i] for name in self.positional) for i in range(len(sizes))]
        kwargs = [{name: pieces[name][i] for name in self.keywords} for i in range(len(sizes))]
        if len(wrapper.device_ids) == 1:
            results: Sequence[Any] = [wrapper.module(*args[0], **kwargs[0])]
        else:
            replicas = wrapper.replicate(wrapper.module, wrapper.device_ids[: len(sizes)])
            calls: list[Any] = [_logging_its_scans(replica) for replica in replicas]
            results, logs = zip(*wrapper.parallel_apply(calls, args, kwargs), strict=True)
            if not self.is_bare and remembered is None:
                extension.check_time_is_whole(logs, sizes, bool(wrapper.batch_first))
        stated = wrapper.output_dims
        if stated is None and self.is_bare:
            stated = (self.dim, 1)
        return shards.join(results, device(wrapper.output_device), stated, remembered or {}), shards
