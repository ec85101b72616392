"""DataParallel for recurrent modules."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._core.native import extension
from .._legacy import forget_guessed_layout
from ..decoder import QRNNDecoder
from ..layer import QRNNLayer
from ..qrnn import QRNN
from ..quasi import QuasiGRU, QuasiLSTM
from ._shards import UNSTATED, Shards, dims_of_entries

# DropInLSTM has QuasiLSTM's forward.
_LAYERS = (QuasiLSTM, QuasiGRU, QRNN, QRNNLayer, QRNNDecoder, nn.LSTM, nn.GRU, nn.RNN)


def _batch_dim_of_layer(module: nn.Module) -> int | None:
    """Return where a bare recurrent layer's input has its batch, or None for any other module.

    A `forward` of the user's, or a hook, may take and return anything.
    """
    forward = getattr(module.forward, "__func__", None)
    has_hooks = module._forward_pre_hooks or module._forward_hooks
    is_bare = any(forward is layer.forward for layer in _LAYERS) and not has_hooks
    return int(not module.batch_first) if is_bare else None


#: Where a bare layer's arguments have their batch. Every state has it just before its units.
_DIMS_OF_LAYERS = {"lengths": 0, "memory_lengths": 0, "hx": -2, "hidden": -2, "encoder_final": -2}


class DataParallel(nn.DataParallel[nn.Module]):
    """Like `nn.DataParallel`, but it is told where each argument and result has its batch.

    It runs the model once, in even shards. A call that would be split is refused with a
    `ValueError` if a statement is missing, or if a size contradicts one. A bare recurrent layer,
    ours or torch's, needs no statement, and neither does a `QRNNState` or a `PackedSequence`.

    Args:
        module: The model, on the first of the devices.
        device_ids: The GPUs to use. By default all, and without any it only calls `module`.
        output_device: Where the results go. By default the first of the devices.
        batch_first: Whether the first argument has its batch in dimension 0 rather than 1.
        input_dims: By the name of every other parameter that gets a tensor or a list: its batch's
            dimension, None to give it whole to each replica, or a structure of those. A list's
            dimension 0 is its entries.
        output_dims: Where the results have their batch: one dimension, or their structure with one
            for each tensor. Scalar tensors need none, and are stacked.

    Example:
        >>> class Tagger(nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.rnn = QuasiGRU(10, 20, batch_first=True)
        ...
        ...     def forward(self, x, lengths):
        ...         return self.rnn(x, lengths=lengths)
        >>> device = "cuda" if torch.cuda.is_available() else "cpu"
        >>> model = parallel.DataParallel(
        ...     Tagger().to(device), batch_first=True, input_dims={"lengths": 0}, output_dims=(0, 1)
        ... )
        >>> output, h_n = model(torch.randn(4, 5, 10, device=device), [5, 2, 4, 1])
        >>> output.shape, h_n.shape
        (torch.Size([4, 5, 20]), torch.Size([1, 4, 20]))
    """

    # Wrappers that were pickled before these existed lack them.
    input_dims: Mapping[str, Any] | None = None
    output_dims: Any = None

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[int | torch.device] | None = None,
        output_device: int | torch.device | None = None,
        *,
        batch_first: bool | None = None,
        input_dims: Mapping[str, Any] | None = None,
        output_dims: Any = None,
    ) -> None:
        if not isinstance(input_dims, Mapping | None):
            raise TypeError(f"input_dims must map names to dimensions, got {input_dims}")
        if batch_first is not None and _batch_dim_of_layer(module) == int(batch_first):
            raise ValueError(
                f"batch_first={batch_first} contradicts the layer's own. Leave it out."
            )
        super().__init__(module, device_ids, output_device, dim=0 if batch_first else 1)
        self.batch_first = batch_first
        self.input_dims = input_dims
        self.output_dims = output_dims

    def __setstate__(self, state: dict[str, Any]) -> None:
        forget_guessed_layout(state)
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def forward(self, *args: Any, **kwargs: Any) -> object:
        """Return what the module does."""
        if not self.device_ids:
            return self.module(*args, **kwargs)
        for tensor in (*self.module.parameters(), *self.module.buffers()):
            if tensor.device != self.src_device_obj:
                raise RuntimeError(
                    f"module must be on device_ids[0], {self.src_device_obj}, got {tensor.device}"
                )
        input_dims, output_dims = dict(self.input_dims or {}), self.output_dims
        batch_dim = None if self.batch_first is None else int(not self.batch_first)
        if (layer_dim := _batch_dim_of_layer(self.module)) is not None:
            batch_dim = layer_dim
            input_dims = _DIMS_OF_LAYERS | {"memory": layer_dim, "resets": layer_dim} | input_dims
            output_dims = (layer_dim, 1) if output_dims is None else output_dims

        positional, first = self._name_arguments(len(args), kwargs, input_dims)
        named = dict(zip(positional, args, strict=True)) | kwargs
        input_dims.setdefault(first, UNSTATED if batch_dim is None else batch_dim)
        bounds = self._bounds(first, named[first], input_dims[first], layer_dim is not None)
        shards = Shards(bounds, [self._device(index) for index in self.device_ids], named[first])
        pieces = {
            name: shards.split(name, value, input_dims.get(name, UNSTATED))
            for name, value in named.items()
        }
        calls = [
            dict(zip(pieces, parts, strict=True)) for parts in zip(*pieces.values(), strict=True)
        ]
        results = self._run([tuple(map(call.pop, positional)) for call in calls], calls)
        return shards.join(results, output_dims, self._device(self.output_device), "result")

    def _name_arguments(
        self, count: int, kwargs: dict[str, Any], input_dims: dict[str, Any]
    ) -> tuple[list[str], str]:
        """Return the names of `count` positional arguments, and that of the first argument.

        Those that go to ``*args`` are named as ``args[0]``, and get entries in `input_dims`.
        """
        if not count and not kwargs:
            raise TypeError("DataParallel needs an input to split, got no arguments")
        parameters = inspect.signature(self.module.forward).parameters.values()
        names = [own.name for own in parameters if own.kind <= own.POSITIONAL_OR_KEYWORD]
        rest = next((own.name for own in parameters if own.kind is own.VAR_POSITIONAL), "args")
        extra = [f"{rest}[{index}]" for index in range(count - len(names))]
        if extra and rest in input_dims:
            dims = dims_of_entries("input_dims", rest, input_dims[rest], extra)
            input_dims.update(zip(extra, dims, strict=True))
        positional = names[:count] + extra
        keywords = [own.name for own in parameters if own.name in kwargs]
        return positional, [*positional, *keywords, *kwargs][0]

    def _bounds(self, name: str, input: Any, dim: Any, is_bare: bool) -> list[int]:
        """Return where each shard of the batch begins, and where the last one ends."""
        # A bare layer's input is unbatched if it has two dimensions, and refused by it otherwise.
        if len(self.device_ids) == 1 or (
            is_bare and isinstance(input, Tensor) and input.dim() != 3
        ):
            return [0, 0]
        if isinstance(input, PackedSequence):
            return extension.even_bounds(int(input.batch_sizes[0]), len(self.device_ids))
        if not isinstance(input, Tensor):
            raise TypeError(
                f"{name} must be a tensor or a PackedSequence, from which DataParallel reads the "
                f"batch size, got {type(input).__name__}"
            )
        if not isinstance(dim, int):
            raise ValueError(
                f"DataParallel was not told where {name}, of shape {list(input.shape)}, has its "
                "batch. Add batch_first=True for dimension 0, or batch_first=False for dimension 1."
            )
        if dim >= input.dim():
            raise ValueError(
                f"batch_first puts the batch of {name} in dimension {dim}, but it has shape "
                f"{list(input.shape)}"
            )
        return extension.even_bounds(input.size(dim), len(self.device_ids))

    def _run(self, args: list[tuple[Any, ...]], kwargs: list[dict[str, Any]]) -> Sequence[Any]:
        if len(args) == 1:
            return [self.module(*args[0], **kwargs[0])]
        # Torch's worker threads inherit that autocast is on, but not its dtype.
        enabled, dtype = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
        replicas = self.replicate(self.module, self.device_ids[: len(args)])
        calls: Any = [torch.autocast("cuda", dtype, enabled)(own.__call__) for own in replicas]
        return self.parallel_apply(calls, args, kwargs)

    def _device(self, index: Any) -> torch.device:
        return torch.device(self.src_device_obj.type, index)
