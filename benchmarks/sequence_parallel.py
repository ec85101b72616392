"""What SequenceParallel costs one rank: a training step of four layers, against its piece alone.

One process stands for a middle rank, so the figures hold no time spent in collectives.
"""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

from reporting import hardware_name, markdown_table
from timing import Call, require_close, time_eagerly
from torchqrnn_cpp import QRNN, QuasiLSTM, parallel

UNITS = 1024
MODELS: dict[str, Callable[[], QRNN | QuasiLSTM]] = {
    "QRNN": lambda: QRNN(UNITS, UNITS, 4),
    "QuasiLSTM, window=2": lambda: QuasiLSTM(UNITS, UNITS, 4, window=2),
}


class Mirror(dist.ProcessGroup):
    """A group whose other ranks answer with what this one says. It counts those bytes."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self.sent = 0

    def allreduce(self, tensors: list[Tensor], *_: Any) -> dist.Work:  # type: ignore[override]
        self.sent += sum(tensor.nbytes for tensor in tensors)
        done: torch.futures.Future[Any] = torch.futures.Future()
        done.set_result(tensors)
        return torch._C._distributed_c10d._create_work_from_future(done)  # type: ignore[attr-defined, no-any-return]

    broadcast = allreduce  # type: ignore[assignment]

    def allgather(self, received: list[list[Tensor]], own: list[Tensor], *_: Any) -> dist.Work:  # type: ignore[override]
        torch._foreach_copy_(received[0], own * self.size())
        return self.allreduce(own)


def training_step(module: nn.Module, x: Tensor, dtype: torch.dtype) -> Call:
    def step() -> None:
        with torch.autocast("cuda", dtype, dtype != torch.float32):
            output = module(x)[0]
        # The output stands in for its own gradient.
        torch.autograd.grad(output, [x, *module.parameters()], output.detach())

    return step


def kernel_milliseconds(step: Call) -> float:
    def once() -> float:
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            step()
            torch.cuda.synchronize()
        return float(sum(event.device_time_total for event in profiler.key_averages())) / 1e3

    return statistics.median(once() for _ in range(5))


def peak_bytes(step: Call) -> int:
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated()


def measure(bare: QRNN | QuasiLSTM, x: Tensor, dtype: torch.dtype, ranks: int) -> list[str]:
    with torch.no_grad(), torch.autocast("cuda", dtype, dtype != torch.float32):
        first_piece = parallel.SequenceParallel(bare, Mirror(0, ranks))(x)[0]
        require_close(first_piece, bare(x)[0], 1e-2, "SequenceParallel")
    del first_piece
    group = Mirror(ranks // 2, ranks)
    alone = training_step(bare, x, dtype)
    split = training_step(parallel.SequenceParallel(bare, group), x, dtype)
    wall = time_eagerly({"alone": alone, "split": split}, x.device, samples=5, least_seconds=0)
    work_alone, work = kernel_milliseconds(alone), kernel_milliseconds(split)
    group.sent = 0
    memory = peak_bytes(split)
    weight_bytes = sum(parameter.nbytes for parameter in bare.parameters())
    return [
        f"{work_alone:.1f}",
        f"{work / work_alone:.2f}",
        f"{wall['split'].median / wall['alone'].median:.2f}",
        f"{memory / 1e6:.0f} ({peak_bytes(alone) / 1e6:.0f})",
        f"{(group.sent - weight_bytes) / 1e3:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=65536, help="of each rank's piece")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    torch.manual_seed(0)
    rows = []
    for name, build in MODELS.items():
        bare = build().cuda()
        for dtype, steps, ranks in [
            (torch.float32, arguments.steps, 2),
            (torch.float32, arguments.steps, 8),
            (torch.float32, arguments.steps // 4, 8),
            (torch.bfloat16, arguments.steps, 8),
        ]:
            x = torch.randn(steps, 1, UNITS, device="cuda", requires_grad=True)
            precision = "TF32" if dtype == torch.float32 else "bfloat16"
            rows.append([name, precision, str(steps), str(ranks), *measure(bare, x, dtype, ranks)])
    columns = ["", "T", "Ranks", "Alone, ms", "GPU work", "Wall time", "Peak MB (alone)"]
    title = hardware_name(torch.device("cuda"))
    print(markdown_table(title, [*columns, "kB sent besides gradients"], rows))


if __name__ == "__main__":
    main()
