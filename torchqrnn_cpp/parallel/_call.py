"""One call of DataParallel: its arguments, and the run whose results the caller gets."""

from collections.abc import Callable, Sequence
from enum import Enum
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._arguments import lengths_tensor
from .._native import extension
from .._plain import is_plain
from .._rnn_base import RNNBase
from ..decoder import QRNNDecoder
from ..layer import QRNNLayer
from ..lstm import DropInLSTM
from ..qrnn import QRNN
from ..quasi import QuasiGRU, QuasiLSTM
from ._splitting import Shards

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

#: The steps and the sequences that each recurrent layer saw.
Log = list[tuple[int, int]]

_KNOWN_KINDS = (
    QuasiLSTM, QuasiGRU, QRNN, QRNNLayer, DropInLSTM, QRNNDecoder, nn.LSTM, nn.GRU, nn.RNN,
)  # fmt: skip


def _logging_its_scans(replica: nn.Module) -> Callable[..., Any]:
    # Torch's worker threads inherit that autocast is on, but not its dtype.
    enabled, dtype = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast("cuda", dtype, enabled):
            return extension.with_scan_log(lambda: replica(*args, **kwargs))

    return call


def _kind_of(argument: object) -> object:
    if isinstance(argument, Tensor):
        return argument.dim()
    return argument if isinstance(argument, bool) else type(argument).__name__


class Call:
    def __init__(self, wrapper: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if not args and not kwargs:
            raise TypeError("DataParallel needs an input to split, got no arguments")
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
        self.input = self.named[self.input_name]
        batch = self._batch_size(self.input)
        self.is_batched, self.batch = batch is not None, batch or 0

    def _prepared(self, name: str, value: Any) -> Any:
        return lengths_tensor(value) if name.endswith("lengths") and value is not None else value

    def _batch_size(self, input: Any) -> int | None:
        """An unbatched input has none."""
        if isinstance(input, PackedSequence):
            return int(input.batch_sizes[0])
        if not isinstance(input, Tensor):
            raise TypeError(
                f"{self.input_name} must be a tensor or a PackedSequence, from which DataParallel "
                f"reads the batch size, got {type(input).__name__}"
            )
        takes_unbatched = isinstance(self.wrapper.module, (RNNBase, nn.RNNBase))
        return None if input.dim() < (3 if takes_unbatched else 2) else input.size(self.dim)

    def _known_dim(self, name: str) -> Callable[[Tensor], int] | None:
        if name in (self.input_name, "resets") or (self.is_bare and name == "memory"):
            return lambda tensor: min(self.dim, tensor.dim() - 1)
        return (lambda state: 1 if state.dim() > 2 else 0) if self.is_bare else None

    def kind(self) -> tuple[object, ...]:
        """Calls of one kind share a probe: they have the same modes, flags and ranks."""
        flags = [value for value in self._attributes() if isinstance(value, bool)]
        return *flags, *((name, _kind_of(value)) for name, value in self.named.items())

    def settings(self) -> list[object]:
        """What else may choose a layout. It can change at each call, as a counter does."""
        values = (*self._attributes(), *self.named.values())
        return [value for value in values if isinstance(value, (int, str, Enum, FunctionType))]

    def _attributes(self) -> list[object]:
        return [value for part in self.wrapper.modules() for value in vars(part).values()]

    def split(self, shards: Shards) -> list[Arguments]:
        pieces = {
            name: shards.split(name, value, self._known_dim(name))
            for name, value in self.named.items()
        }
        return [
            (
                tuple(pieces[name][shard] for name in self.positional),
                {name: pieces[name][shard] for name in self.keywords},
            )
            for shard in range(len(shards.sizes))
        ]

    def run(self, sizes: list[int]) -> tuple[Sequence[Any], Sequence[Log]]:
        wrapper = self.wrapper
        shards = Shards(self.batch, sizes, list(map(wrapper._device, wrapper.device_ids)))
        args, kwargs = zip(*self.split(shards), strict=True)
        if len(wrapper.device_ids) == 1 or not self.is_batched:
            return [wrapper.module(*args[0], **kwargs[0])], [[]]
        replicas = wrapper.replicate(wrapper.module, wrapper.device_ids[: len(args)])
        calls: list[Any] = [_logging_its_scans(replica) for replica in replicas]
        results, logs = zip(*wrapper.parallel_apply(calls, args, kwargs), strict=True)
        return results, logs
