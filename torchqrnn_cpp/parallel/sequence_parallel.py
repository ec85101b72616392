"""One sequence, split in time over the ranks of a process group."""

from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._core.native import extension
from .._rnn.base import RNNBase
from ..layer import QRNNLayer
from ..qrnn import QRNN

# Its functions default to the group that exists at their import, which an optimizer would cause
# later. They would keep that group's threads alive, and Gloo's can then abort the program at exit.
with suppress(ImportError):
    import torch.distributed.nn


def _check_runs_in_one_call(module: nn.Module) -> None:
    """A layer that ran by itself would see only this rank's piece."""
    if (isinstance(module, QRNN) and not module.runs_in_engine(module.all_layers())) or (
        isinstance(module, QRNNLayer) and not module._is_fused
    ):
        raise TypeError(
            "SequenceParallel needs plain QRNNLayers in the stack's mode, each with a plain "
            "nn.Linear, but one is replaced or hooked"
        )


class SequenceParallel(nn.Module):
    """Split time over the ranks of `group`, which all compute at once.

    Each rank passes its own consecutive piece of the input and of `resets`, in rank order, and gets
    that piece of the output. All pass the same state and the same `lengths`, which count over the
    whole sequence, and get the same last state. After each has called backward, each holds the
    gradient of the sum of their losses. The constructor gives all the first rank's parameters.

    Args:
        module: One of this library's recurrent layers. The wrapper is called as it is.
        group: The ranks that share the sequence. By default all of them.

    Example:
        Under ``torchrun``, `init_process_group` needs only its first argument.

        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> model = parallel.SequenceParallel(QuasiLSTM(10, 20))
        >>> piece = torch.randn(1000, 1, 10).chunk(dist.get_world_size())[dist.get_rank()]
        >>> output, (h_n, c_n) = model(piece)
        >>> output.sum().backward()
        >>> dist.destroy_process_group()
    """

    def __init__(
        self, module: QRNNLayer | QRNN | RNNBase, group: dist.ProcessGroup | None = None
    ) -> None:
        super().__init__()
        if not isinstance(module, (QRNNLayer, QRNN, RNNBase)):
            raise TypeError(
                f"module must be a QuasiLSTM, QuasiGRU, QRNNLayer, QRNN or DropInLSTM, "
                f"got {type(module).__name__}"
            )
        _check_runs_in_one_call(module)
        self.module = module
        self.group = group
        extension.start_alike(
            self._checked_group(), [*module.named_parameters(), *module.named_buffers()]
        )

    def _checked_group(self) -> dist.ProcessGroup:
        group = dist.group.WORLD if self.group is None else self.group
        if not isinstance(group, dist.ProcessGroup):
            raise ValueError(
                "group must be a process group that holds this rank, or None after "
                f"torch.distributed.init_process_group, got {self.group}"
            )
        return group

    def forward(self, *args: Any, **kwargs: Any) -> object:
        """Call the module on this rank's piece."""
        # A decorator would import the compiler along with this package.
        is_compiling = torch.compiler.is_compiling()
        return (torch.compiler.disable(self._run) if is_compiling else self._run)(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        group = self._checked_group()
        trained = [parameter for parameter in self.module.parameters() if parameter.requires_grad]

        def call() -> Any:
            _check_runs_in_one_call(self.module)
            # It sums the parameters' gradients, since weight drop makes the ranks' weights differ.
            summing = dict(zip(trained, extension.with_summed_grads(group, trained), strict=True))
            # Each module comes once. For one with two names, torch would leave the stand-ins in it.
            stand_ins = {
                name: summing[parameter]
                for path, part in self.module.named_modules()
                for name, parameter in part.named_parameters(path, False, remove_duplicate=False)
                if parameter.requires_grad
            }
            return torch.func.functional_call(
                self.module, stand_ins, args, kwargs, tie_weights=False
            )

        return extension.with_time_split(group, next(self.module.parameters()).device, call)
