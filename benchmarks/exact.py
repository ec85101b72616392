"""Float64 results from plain PyTorch, against which each benchmark checks before it times."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchqrnn_cpp import DropInLSTM, QuasiGRU, QuasiLSTM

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


def gates(x: Tensor, weight: Tensor, bias: Tensor | float = 0) -> Tensor:
    backs = range(weight.size(1) // x.size(2))
    shifted = [torch.cat([torch.zeros_like(x[:back]), x[: len(x) - back]]) for back in backs]
    return torch.cat(shifted, 2).double() @ weight.double().T + bias


def layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    z, f, o = gates(x, weight, bias).chunk(3, 2)
    return fo_pooling(z, -f, o)


def two_stages(x: Tensor, weight_ih: Tensor, weight_hh: Tensor, *biases: Tensor) -> Tensor:
    def f_pooling(both: Tensor) -> Tensor:
        z, keep = both.chunk(2, 2)
        return scan((-keep).sigmoid(), z.tanh())

    first, second = gates(x, weight_ih, biases[0].double() + biases[1]).chunk(2, 2)
    return f_pooling(second + gates(f_pooling(first), weight_hh))


def quasi_gru(x: Tensor, weight_ih: Tensor, weight_hh: Tensor, *biases: Tensor) -> Tensor:
    """[h, c], for stages with the same count of units."""
    units = len(weight_hh) // 2
    odd, j = units % 2, torch.arange((units + 1) // 2, device=x.device).double()

    def split(own: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A unit without a partner gets one that stays zero."""
        z, first, second = own.split([units, len(j), units // 2], 2)
        return pad(z.tanh(), (0, odd)), first, pad(second, (0, odd))

    damping = pad(4 ** -(j[: units // 2] % 4), (units + len(j), 2 * units), value=1)
    both = gates(x, weight_ih * damping[:, None], biases[0].double() + biases[1])
    z, keep, turn = split(both[..., : 2 * units])
    a = torch.sigmoid(keep + 3 * j % 7 - 2)
    angle = torch.pi * torch.tanh((turn + (7 * j % 17 - 8) / 4) / 2) * (j < units // 2)
    drive = torch.view_as_complex(z.unflatten(2, (-1, 2))) * (1 - a * a).sqrt() / 2
    cells = torch.view_as_real(recurrence(torch.polar(a, angle), drive)).flatten(2)[..., :units]
    z, keep, out = split(both[..., 2 * units :] + gates(cells, weight_hh))
    f, o = (gate.sigmoid().repeat_interleave(2, 2) for gate in (-keep, out))
    return torch.cat([scan(f, o * z)[..., :units], cells], 2)


def quasi_lstm(x: Tensor, *parameters: Tensor) -> Tensor:
    return quasi_gru(x, *parameters).chunk(2, 2)[0]


def stack(module: Stack, sequence: Tensor) -> Tensor:
    """The output for one (T, I) sequence."""
    x, directions = sequence[:, None], 1 + module.bidirectional
    run: Callable[..., Tensor] = layer if module.stages == 1 else two_stages
    if not isinstance(module, DropInLSTM):
        run = quasi_gru if isinstance(module, QuasiGRU) else quasi_lstm
    for first in range(0, len(module.all_weights), directions):
        forwards, *backwards = module.all_weights[first : first + directions]
        x = torch.cat([run(x, *forwards), *(run(x.flip(0), *own).flip(0) for own in backwards)], 2)
    return x[:, 0]
