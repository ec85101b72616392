"""forget_mult and the fused pooling: against the memory floor, a peer, and `f + x`."""

import importlib
import importlib.util
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import exact
from timing import Row, Timing, compare, require_close, time_eagerly, time_on_device
from torchqrnn_cpp import forget_mult

Shape = tuple[int, int, int]
LARGE: list[Shape] = [
    (512, 256, 320),
    (140, 60, 2560),
    (2048, 16, 1024),
    (4096, 8, 1536),
    (65536, 1, 512),
]
OTHER: list[Shape] = [
    (1000, 24, 1000),
    (300, 100, 768),
    (16384, 3, 640),
    (24, 1024, 1024),
    (500_000, 1, 64),
]
SMALL: Shape = (512, 8, 320)
CPU_SHAPES: list[Shape] = [
    (512, 256, 320),
    (2048, 16, 1024),
    (512, 8, 320),
    (65536, 1, 512),
    (65536, 1, 64),
    (100_000, 1, 4),
]
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 5e-3}
DIRECTIONS = ("forward", "backward")


@dataclass(frozen=True)
class Scan:
    name: str
    shape: Shape
    dtype: torch.dtype
    variant: str = "plain"

    @property
    def pooling(self) -> bool:
        return self.name == "fo-pooling"

    def passes(self, direction: str) -> int:
        inputs = 3 if self.pooling else 2
        return inputs + 1 if direction == "forward" else 2 * inputs + 1

    def time_first(self, tensor: Tensor) -> Tensor:
        tensor = tensor.transpose(0, 1) if self.variant == "batch_first" else tensor
        return tensor.flip(0) if self.variant == "reversed" else tensor

    def inputs(self, device: torch.device) -> list[Tensor]:
        steps, batch, units = self.shape
        leading = (batch, steps) if self.variant == "batch_first" else (steps, batch)
        draws = (
            [(torch.randn, 3 * units)]
            if self.pooling
            else [(torch.rand, units), (torch.randn, units)]
        )
        return [
            draw(*leading, size, device=device, dtype=self.dtype).requires_grad_()
            for draw, size in draws
        ]

    def function(self, device: torch.device) -> Callable[..., Tensor]:
        layout = {
            "reverse": self.variant == "reversed",
            "batch_first": self.variant == "batch_first",
        }
        if not self.pooling:
            return lambda f, x: forget_mult(f, x, None, **layout)
        # Full lengths: shorter ones would save reads, and flatter the result.
        lengths = (
            torch.full(self.shape[1:2], self.shape[0], device=device)
            if self.variant == "lengths"
            else None
        )
        return lambda gates: torch.ops.torchqrnn.pool(gates, None, lengths, **layout)[0]

    def check(self, device: torch.device) -> None:
        """The last units of the last sequence, and their gradients."""

        def corners(tensors: list[Tensor] | tuple[Tensor, ...], parts: int) -> list[Tensor]:
            return [
                self.time_first(part[..., -8:])[:, -1]
                for tensor in tensors
                for part in tensor.chunk(parts, 2)
            ]

        inputs, parts = self.inputs(device), 3 if self.pooling else 1
        output = self.function(device)(*inputs)
        grad = torch.randn_like(output)
        actual = [*corners([output], 1), *corners(torch.autograd.grad(output, inputs, grad), parts)]
        sources = [tensor.detach().double().requires_grad_() for tensor in corners(inputs, parts)]
        result = exact.fo_pooling(*sources) if self.pooling else exact.scan(*sources)
        expected = [result, *torch.autograd.grad(result, sources, corners([grad], 1)[0].double())]
        for got, wanted in zip(actual, expected, strict=True):
            require_close(got, wanted, TOLERANCES[self.dtype], str(self))


def time_both_ways(
    function: Callable[..., Tensor], make_inputs: Callable[[], list[Tensor]], cold: bool
) -> dict[str, Timing]:
    """With `cold`, rotate through inputs that add up to eight times the L2 cache or more."""
    sets = [make_inputs()]
    cache = torch.cuda.get_device_properties().L2_cache_size
    if cold:
        sets += [
            make_inputs() for _ in range(8 * cache // sum(tensor.nbytes for tensor in sets[0]))
        ]
    rounds = 2 if cold else 20
    with torch.no_grad():
        forward = time_on_device([partial(function, *inputs) for inputs in sets], rounds)
    outputs = [function(*inputs) for inputs in sets]
    backwards = [
        partial(torch.autograd.grad, output, inputs, torch.randn_like(output), retain_graph=True)
        for output, inputs in zip(outputs, sets, strict=True)
    ]
    return {"forward": forward, "backward": time_on_device(backwards, rounds)}


def time_scan(scan: Scan, device: torch.device, cold: bool = True) -> dict[str, Timing]:
    scan.check(device)
    return time_both_ways(scan.function(device), partial(scan.inputs, device), cold)


def copy_rate(device: torch.device) -> float:
    """Bytes read plus bytes written, per microsecond."""
    source = torch.randn(2**28, device=device)
    target = torch.empty_like(source)
    return (
        2
        * source.nbytes
        / time_eagerly({"copy": lambda: target.copy_(source)}, device)["copy"].median
    )


def against_the_floor(device: torch.device) -> Iterator[Row]:
    rate = copy_rate(device)
    for name in ("forget_mult", "fo-pooling"):
        for dtype_name, dtype in DTYPES.items():
            for shape in LARGE + OTHER:
                scan = Scan(name, shape, dtype)
                plain = time_scan(scan, device)
                for direction in DIRECTIONS:
                    floor = Timing(
                        scan.passes(direction) * math.prod(shape) * dtype.itemsize / rate, 0
                    )
                    table = f"share of the floor, {'large' if shape in LARGE else 'other'} shapes"
                    yield compare(
                        table,
                        str(shape),
                        plain[direction],
                        floor,
                        series=f"{name} {dtype_name} {direction}",
                        copy_tb_per_s=rate / 1e6,
                    )
                if shape in LARGE:
                    yield from variants(scan, plain, dtype_name, device)


def variants(
    scan: Scan, plain: dict[str, Timing], dtype_name: str, device: torch.device
) -> Iterator[Row]:
    steps, batch, units = scan.shape
    for variant in ("reversed", "batch_first", "odd H", *(["lengths"] if scan.pooling else [])):
        shape = (steps, batch, units + 1) if variant == "odd H" else scan.shape
        timings = time_scan(Scan(scan.name, shape, scan.dtype, variant), device)
        for direction in DIRECTIONS:
            series = f"{scan.name} {dtype_name} {direction}"
            yield compare(
                f"time over the plain case: {variant}",
                str(scan.shape),
                plain[direction],
                timings[direction],
                series=series,
            )


def peer_scans() -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
    if importlib.util.find_spec("accelerated_scan") is None:
        print("accelerated-scan is not installed, so it is left out", file=sys.stderr)
        return {}
    return {
        name: importlib.import_module(f"accelerated_scan.{name}").scan
        for name in ("scalar", "warp")
    }


def peer_takes(name: str, shape: Shape) -> bool:
    """In 0.3.1 both kernels can read out of bounds, which would end the run.

    The Triton kernel is safe where its blocks of 2048 steps are full.
    """
    return shape[0] % 2048 == 0 if name == "scalar" else shape == SMALL


def against_accelerated_scan(device: torch.device) -> Iterator[Row]:
    """The peer gets its own layout and ready-made 1 - f and f * x. Its best kernel counts."""
    peers = peer_scans()
    for dtype_name, dtype in DTYPES.items() if peers else ():
        for shape in (SMALL, *LARGE):
            scan, cold = Scan("forget_mult", shape, dtype), shape != SMALL

            def peer_inputs(scan: Scan = scan) -> list[Tensor]:
                f, x = (
                    tensor.detach().permute(1, 2, 0).contiguous() for tensor in scan.inputs(device)
                )
                return [(1 - f).requires_grad_(), (f * x).requires_grad_()]

            timings = []
            for name, peer in peers.items():
                if peer_takes(name, shape):
                    kept, added = peer_inputs()
                    f = 1 - kept[0, :8].T.double().clamp(max=1 - 1e-12)
                    require_close(
                        peer(kept, added)[0, :8].T,
                        exact.scan(f, added[0, :8].T / f),
                        10 * TOLERANCES[dtype],
                        name,
                    )
                    timings.append(time_both_ways(peer, peer_inputs, cold))
            if not timings:
                continue
            ours = time_scan(scan, device, cold)
            for direction in DIRECTIONS:
                best = min(
                    (timing[direction] for timing in timings), key=lambda timing: timing.median
                )
                yield compare(
                    "speed-up over accelerated-scan",
                    str(shape),
                    ours[direction],
                    best,
                    series=f"{dtype_name} {direction}",
                )


def against_a_sum(device: torch.device) -> Iterator[Row]:
    for shape in CPU_SHAPES:
        scan = Scan("forget_mult", shape, torch.float32)
        scan.check(device)
        f, x = (tensor.detach() for tensor in scan.inputs(device))
        timings = time_eagerly(
            {"scan": partial(forget_mult, f, x), "sum": partial(torch.add, f, x)}, device
        )
        yield compare(
            "CPU: time over f + x",
            str(shape),
            timings["sum"],
            timings["scan"],
            series="forget_mult forward",
        )
