"""Float64 results from plain PyTorch, against which each benchmark checks before it times."""

import torch
from torch import Tensor


def scan(f: Tensor, x: Tensor) -> Tensor:
    """ForgetMult by doubling, in log T passes."""
    kept, cells, shift = 1 - f.double(), f.double() * x.double(), 1
    while shift < len(cells):
        cells = torch.cat([cells[:shift], cells[shift:] + kept[shift:] * cells[:-shift]])
        kept = torch.cat([kept[:shift], kept[shift:] * kept[:-shift]])
        shift *= 2
    return cells


def fo_pooling(z: Tensor, f: Tensor, o: Tensor) -> Tensor:
    return o.double().sigmoid() * scan(f.double().sigmoid(), z.double().tanh())


def layer(x: Tensor, weight: Tensor, bias: Tensor, lstm_sign: bool) -> Tensor:
    backs = range(weight.size(1) // x.size(2))
    shifted = [torch.cat([torch.zeros_like(x[:back]), x[: len(x) - back]]) for back in backs]
    z, f, o = (torch.cat(shifted, 2).double() @ weight.double().T + bias.double()).chunk(3, 2)
    return fo_pooling(z, -f if lstm_sign else f, o)
