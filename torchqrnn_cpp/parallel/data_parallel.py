"""DataParallel for recurrent modules."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._arguments import lengths_tensor
from ..layer import QRNNLayer
from ..lstm import DropInLSTM
from ._shards import Shards


def _under_callers_autocast(replica: nn.Module) -> Callable[..., Any]:
    """Torch's worker threads inherit that autocast is on, but not its dtype."""
    enabled, dtype = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast("cuda", dtype, enabled):
            return replica(*args, **kwargs)

    return call


class DataParallel(nn.DataParallel[nn.Module]):
    """Like `nn.DataParallel`, but splits each argument where a recurrent module has its batch.

    The input, `resets` and `memory` are split on their batch dimension, states on dimension 1,
    and lengths and a `PackedSequence` by sequence. `batch_first` defaults to that of the first
    module that has one.
    """

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[int | torch.device] | None = None,
        output_device: int | torch.device | None = None,
        *,
        batch_first: bool | None = None,
    ) -> None:
        if batch_first is None:
            layouts = (getattr(inner, "batch_first", None) for inner in module.modules())
            batch_first = next((bool(layout) for layout in layouts if layout is not None), False)
        super().__init__(module, device_ids, output_device, dim=0 if batch_first else 1)
        self.batch_first = batch_first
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
        devices = [torch.device(self.src_device_obj.type, index) for index in self.device_ids]
        output_device = torch.device(self.src_device_obj.type, self.output_device)

        names = [*self._argument_names[: len(args)]]
        names += [f"argument {index}" for index in range(len(names), len(args))]
        named = {**dict(zip(names, args, strict=True)), **kwargs}
        input_name = next(name for name in (*self._argument_names, *named) if name in named)
        if self._is_unbatched(named[input_name]):
            move = torch.utils._pytree.tree_map_only
            args, kwargs = move(Tensor, lambda tensor: tensor.to(devices[0]), (args, kwargs))
            return move(
                Tensor, lambda tensor: tensor.to(output_device), self.module(*args, **kwargs)
            )

        shards = Shards(named[input_name], self.batch_first, len(devices))
        pieces = {
            name: shards.split(
                name, self._prepared(name, value), name in (input_name, "memory"), devices
            )
            for name, value in named.items()
        }
        count = len(shards.ranges)
        shard_args = [tuple(pieces[name][shard] for name in names) for shard in range(count)]
        shard_kwargs = [{name: pieces[name][shard] for name in kwargs} for shard in range(count)]
        if len(devices) == 1:
            return shards.join([self.module(*shard_args[0], **shard_kwargs[0])], output_device)
        replicas = self.replicate(self.module, self.device_ids[:count])
        calls: list[Any] = [_under_callers_autocast(replica) for replica in replicas]
        return shards.join(self.parallel_apply(calls, shard_args, shard_kwargs), output_device)

    def _is_unbatched(self, input: Any) -> bool:
        takes_unbatched = isinstance(self.module, (DropInLSTM, nn.RNNBase))
        return isinstance(input, Tensor) and input.dim() < (3 if takes_unbatched else 2)

    def _prepared(self, name: str, value: Any) -> Any:
        if name.endswith("lengths") and value is not None:
            return lengths_tensor(value)
        if isinstance(self.module, QRNNLayer) and name == "hidden" and isinstance(value, Tensor):
            return value.unsqueeze(0) if value.dim() == 2 else value
        return value
