"""Time a training step of three layers of 1024, bare and under each wrapper.

python benchmarks/multi_gpu.py --devices 0      what each wrapper costs on one device
python benchmarks/multi_gpu.py --devices 0,0    what splitting and replicating cost, on one device
python benchmarks/multi_gpu.py --devices 0,1    DataParallel and Pipeline on two
torchrun --nproc-per-node 2 benchmarks/multi_gpu.py    DistributedDataParallel and FSDP2 on two
"""

import argparse
import copy
import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

from timing import Call, require_close, time_eagerly
from torchqrnn_cpp import QRNN, parallel


def sharded(module: QRNN) -> nn.Module:
    for part in (*module.layers, module):
        fully_shard(part)
    return module


def training_step(module: nn.Module, x: Tensor, devices: list[int]) -> Call:
    def step() -> None:
        module.zero_grad()
        module(x)[0].sum().backward()
        for device in devices:
            torch.cuda.synchronize(device)

    return step


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--devices", help="such as 0,1; by default every GPU")
    parser.add_argument("--steps", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=500, help="over all devices")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    devices = (
        [int(index) for index in arguments.devices.split(",")]
        if arguments.devices
        else list(range(torch.cuda.device_count()))
    )
    launched = "WORLD_SIZE" in os.environ
    devices = [int(os.environ["LOCAL_RANK"])] if launched else devices
    torch.cuda.set_device(devices[0])
    if launched:
        dist.init_process_group("nccl")
    else:
        dist.init_process_group(
            "nccl", store=torch._C._distributed_c10d.HashStore(), rank=0, world_size=1
        )
    torch.backends.cuda.matmul.fp32_precision = "tf32"

    wrappers: dict[str, Callable[[QRNN], nn.Module]] = {}
    if not launched:
        wrappers["nn.DataParallel"] = lambda module: nn.DataParallel(module, devices, dim=1)
        wrappers["parallel.DataParallel"] = lambda module: parallel.DataParallel(module, devices)
        wrappers["the same, in a model"] = lambda module: parallel.DataParallel(
            nn.Sequential(module), devices, batch_first=False, output_dims=1
        )
        wrappers["parallel.Pipeline"] = lambda module: parallel.Pipeline(module, devices)
    if len(devices) == 1:
        wrappers["DistributedDataParallel"] = nn.parallel.DistributedDataParallel
        wrappers["FSDP2"] = sharded

    torch.manual_seed(0)
    bare = QRNN(1024, 1024, 3).cuda()
    x = torch.randn(arguments.steps, arguments.batch_size, 1024, device="cuda")
    share = x.chunk(dist.get_world_size(), 1)[dist.get_rank()].contiguous()
    steps = {"one device, bare": training_step(bare, x, devices[:1])}
    for name, wrap in wrappers.items():
        module = wrap(copy.deepcopy(bare))
        with torch.no_grad():
            require_close(module(share)[0].to(x.device), bare(share)[0], 2e-3, name)
        steps[name] = training_step(module, share, devices)

    # Steps are timed singly, so that every rank runs the same number.
    timings = time_eagerly(steps, x.device, samples=15, least_seconds=0)
    if dist.get_rank() == 0:
        print(f"{torch.cuda.get_device_name()}, devices {devices}, ranks {dist.get_world_size()}")
        for name, timing in timings.items():
            ratio = timing.median / timings["one device, bare"].median
            milliseconds = f"{timing.median / 1e3:8.2f} ms"
            print(f"{name:25} {milliseconds}  spread {timing.spread:4.0%}  {ratio:.3f} of bare")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
