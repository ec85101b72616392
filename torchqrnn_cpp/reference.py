"""The cell of `QuasiLSTM` and `QuasiGRU` in plain torch, to read and to test against.

It is slow, and the layers never call it. docs/python.md says why each part is there.
"""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad


def scan(decay: Tensor, drive: Tensor, first: Tensor) -> Tensor:
    """Return `first`, and then ``decay[t] * previous + drive[t]`` for each step.

    This is all that has to wait for the step before, and it has no matrix product.
    """
    cells = [first]
    for factor, term in zip(decay, drive, strict=True):
        cells.append(factor * cells[-1] + term)
    return torch.stack(cells)


def quasi_cell(
    windows: Tensor,
    state: tuple[Tensor, Tensor],
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | float,
    moves: tuple[Tensor | float, Tensor | float] = (1, 1),
) -> tuple[Tensor, Tensor]:
    """Return h and c before the first step and after every step, as (T + 1, ..., units).

    Args:
        windows: (T, ..., k * I), each step's input followed by the k - 1 inputs before it.
        state: The first h and c.
        bias: The sum of `bias_ih` and `bias_hh`.
        moves: For each stage, zoneout's factor by step and pair of units. 0 keeps the state.
    """
    h, c = state
    c_units, h_units = c.size(-1), h.size(-1)

    def as_pairs(units: Tensor) -> Tensor:
        """Units 2j and 2j + 1 are a complex number. An odd last unit gets a partner of zero."""
        return torch.view_as_complex(pad(units, (0, units.size(-1) % 2)).unflatten(-1, (-1, 2)))

    def as_units(pairs: Tensor, count: int) -> Tensor:
        return torch.view_as_real(pairs).flatten(-2)[..., :count]

    def split(gates: Tensor, units: int) -> tuple[Tensor, Tensor, Tensor]:
        """A stage has a candidate for each unit, and two gates for each pair."""
        z, first, second = gates.split([units, (units + 1) // 2, units // 2], -1)
        return as_pairs(z.tanh()), first, pad(second, (0, units % 2))

    # One matrix product gives the gates of both stages, for all steps. The turns' rows are damped.
    j = torch.arange((c_units + 1) // 2).to(c)
    damping = pad(4 ** -(j[: c_units // 2] % 4), (c_units + len(j), 2 * h_units), value=1)
    gates = damping * (windows @ weight_ih.T) + bias

    # The first stage shrinks and turns each pair. The terms in j spread the memories and angles.
    z, keep, turn = split(gates[..., : 2 * c_units], c_units)
    keep = keep + 3 * j % 7 - 2
    angle = torch.pi * torch.tanh((turn + (7 * j % 17 - 8) / 4) / 2) * (j < c_units // 2)
    decay = keep.sigmoid() * torch.exp(1j * angle)
    # With a = sigmoid(keep), this is sqrt(1 - a * a) / 2, in a form that is accurate near a = 1.
    gain = torch.exp(logsigmoid(-keep) / 2) * torch.sqrt(1 + keep.sigmoid()) / 2
    cells = as_units(scan(1 + moves[0] * (decay - 1), moves[0] * gain * z, as_pairs(c)), c_units)

    # The second stage's gates also read the cells, at their own step and at the one before.
    from_cells = torch.cat([cells[1:], cells[:-1]], -1) @ weight_hh.T
    z, keep, output = split(gates[..., 2 * c_units :] + from_cells, h_units)
    share = moves[1] * torch.sigmoid(-keep)
    return as_units(scan(1 - share, share * output.sigmoid() * z, as_pairs(h)), h_units), cells
