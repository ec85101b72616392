"""Float64 results from plain PyTorch, against which each benchmark checks before it times."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchqrnn_cpp import DropInLSTM, QuasiGRU, QuasiLSTM
from torchqrnn_cpp.reference import quasi_cell

Stack = DropInLSTM | QuasiLSTM | QuasiGRU


def recurrence(kept: Tensor, cells: Tensor) -> Tensor:
    """c = kept * c + cells by doubling, in log T passes."""
    shift = 1
    while shift < len(cells):
        cells = torch.cat([cells[:shift], cells[shift:] + kept[shift:] * cells[:-shift]])
        kept = torch.cat([kept[:shift], kept[shift:] * kept[:-shift]])
        shift *= 2
    return cells


def scan(f: Tensor, x: Tensor) -> Tensor:
    """ForgetMult."""
    return recurrence(1 - f.double(), f.double() * x.double())


def fo_pooling(z: Tensor, f: Tensor, o: Tensor) -> Tensor:
    return o.double().sigmoid() * scan(f.double().sigmoid(), z.double().tanh())


def windows(x: Tensor, weight: Tensor) -> Tensor:
    backs = range(weight.size(1) // x.size(2))
    shifted = [torch.cat([torch.zeros_like(x[:back]), x[: len(x) - back]]) for back in backs]
    return torch.cat(shifted, 2).double()


def layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    z, f, o = (windows(x, weight) @ weight.double().T + bias).chunk(3, 2)
    return fo_pooling(z, -f, o)


def quasi_gru(x: Tensor, *parameters: Tensor) -> Tensor:
    """Return [h, c], from a state of zeros."""
    weight_ih, weight_hh, *biases = (parameter.double() for parameter in parameters)
    h, c = (weight_hh.new_zeros(x.size(1), size // 2) for size in weight_hh.shape)
    both = quasi_cell(windows(x, weight_ih), (h, c), weight_ih, weight_hh, sum(biases))
    return torch.cat(both, 2)[1:]


def quasi_lstm(x: Tensor, *parameters: Tensor) -> Tensor:
    return quasi_gru(x, *parameters).chunk(2, 2)[0]


def stack(module: Stack, sequence: Tensor) -> Tensor:
    """The output for one (T, I) sequence."""
    x, directions = sequence[:, None], 1 + module.bidirectional
    run: Callable[..., Tensor] = layer
    if not isinstance(module, DropInLSTM):
        run = quasi_gru if isinstance(module, QuasiGRU) else quasi_lstm
    for first in range(0, len(module.all_weights), directions):
        forwards, *backwards = module.all_weights[first : first + directions]
        x = torch.cat([run(x, *forwards), *(run(x.flip(0), *own).flip(0) for own in backwards)], 2)
    return x[:, 0]
