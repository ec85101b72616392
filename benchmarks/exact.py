"""Float64 results from plain PyTorch, against which each benchmark checks before it times."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchqrnn_cpp import DropInLSTM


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


def layers(x: Tensor, parameters: Sequence[Tensor], lstm_sign: bool) -> Tensor:
    for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
        x = layer(x, weight, bias, lstm_sign)
    return x


def drop_in_lstm(module: DropInLSTM, sequence: Tensor) -> Tensor:
    """The output for one (T, I) sequence."""
    x, directions = sequence[:, None], 1 + module.bidirectional
    for first in range(0, len(module.all_weights), directions):
        (weight, bias), *backwards = module.all_weights[first : first + directions]
        outputs = [layer(x.flip(0), w, b, True).flip(0) for w, b in backwards]
        x = torch.cat([layer(x, weight, bias, True), *outputs], 2)
    return x[:, 0]
