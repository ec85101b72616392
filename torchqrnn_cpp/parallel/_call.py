"""One call of DataParallel, run in a given division of its batch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._arguments import lengths_tensor
from .._native import extension
from .._packing import moved
from .._plain import is_plain
from .._rnn_base import RNNBase
from ..decoder import QRNNDecoder
from ..layer import QRNNLayer
from ..lstm import DropInLSTM
from ..qrnn import QRNN
from ..quasi import QuasiGRU, QuasiLSTM
from ._shards import Shards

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


class Run(NamedTuple):
    shards: Shards
    results: Sequence[Any]
    logs: Sequence[list[extension.LoggedScan]]


class Call:
    def __init__(self, wrapper: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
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

    def run(self, sizes: list[int]) -> Run:
        return self.apply(*self.split(sizes))

    def split(self, sizes: list[int]) -> tuple[Shards, list[Any], list[Any]]:
        wrapper = self.wrapper
        shards = Shards(
            sizes, list(map(self._device, wrapper.device_ids)), self.named[self.input_name]
        )
        pieces = {
            name: shards.split(name, value, self._known_dim(name))
            for name, value in self.named.items()
        }
        args = [tuple(pieces[name][i] for name in self.positional) for i in range(len(sizes))]
        kwargs = [{name: pieces[name][i] for name in self.keywords} for i in range(len(sizes))]
        return shards, args, kwargs

    def apply(self, shards: Shards, args: list[Any], kwargs: list[Any]) -> Run:
        wrapper = self.wrapper
        if len(wrapper.device_ids) == 1 or self.batch is None:
            return Run(shards, [wrapper.module(*args[0], **kwargs[0])], [[]])
        replicas = wrapper.replicate(wrapper.module, wrapper.device_ids[: len(args)])
        calls: list[Any] = [_logging_its_scans(replica) for replica in replicas]
        return Run(shards, *zip(*wrapper.parallel_apply(calls, args, kwargs), strict=True))

    def join(self, run: Run, remembered: dict[str, int] | None = None) -> object:
        device, stated = self._device(self.wrapper.output_device), self.wrapper.output_dims
        if self.batch is None:
            return moved(run.results[0], device)
        if not self.is_bare and remembered is None:
            extension.check_time_is_whole(run.logs, run.shards.sizes, self.dim == 0)
        if self.is_bare and stated is None:
            stated = (self.dim, 1)
        return run.shards.join(run.results, device, stated, remembered)

    def _device(self, index: int) -> torch.device:
        return torch.device(self.wrapper.src_device_obj.type, index)
