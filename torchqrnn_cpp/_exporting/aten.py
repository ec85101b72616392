"""Lowers an exported program to ATen's operators."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .._native import ops

Decompositions = dict[torch._ops.OperatorBase, Callable[..., object]]

#: The operators with kernels of their own, but for the recurrence, to which these lead.
FUSED: Decompositions = {
    ops.forget_mult.default: ops._decomposed_forget_mult.default,
    ops._levels.default: ops._decomposed_levels.default,
    ops._sequence_scan.default: ops._decomposed_sequence_scan.default,
    ops._sequence_window.default: ops._decomposed_sequence_window.default,
    ops._linear.default: nn.functional.linear,
}

_MOST_STEPS = 2**32


def _decayed(f: Tensor, value: Tensor, turns: bool) -> Tensor:
    """What a step of the recurrence keeps. If it `turns`, pairs of units are complex numbers."""
    if not turns:
        return value - f * value
    units = torch.arange(f.size(-1), device=f.device)
    is_second = units % 2
    real, imaginary = (f.index_select(-1, units - is_second + part) for part in (0, 1))
    partners = value.index_select(-1, units + 1 - 2 * is_second)
    return real * value + (2 * is_second - 1).to(f.dtype) * imaginary * partners


def _recurrence_by_doubling(
    f: Tensor, x: Tensor, first: Tensor, resets: Tensor | None, reverse: bool, turns: bool = False
) -> Tensor:
    """Each pass joins every step's map to that of the `span` steps before."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    steps = x.size(0)
    times = torch.arange(steps, device=x.device)
    taken, back = (steps - 1 - times, 1) if reverse else (times, -1)

    def earlier(tensor: Tensor, span: int) -> Tensor:
        return tensor.index_select(0, (times + back * span).clamp(0, steps - 1))

    # A step is cut if nothing before its span reaches it. Selecting keeps a NaN from crossing.
    opens = (taken == 0)[:, None, None]
    cut = opens
    if resets is not None and reverse:
        cut = opens | earlier(resets[..., None], 1)
    elif resets is not None:
        opens, cut = opens & ~resets[..., None], opens | resets[..., None]
    x = torch.where(opens, x + _decayed(f, first, turns), x)
    span = 1
    while span < _MOST_STEPS and not statically_known_true(steps <= span):
        before, earlier_f = earlier(x, span), earlier(f, span)
        x = torch.where(cut, x, x + _decayed(f, before, turns))
        f = _decayed(f, earlier_f, turns) if turns else f + _decayed(f, earlier_f, turns)
        cut = cut | earlier(cut, span)
        span *= 2
    return x


def decompositions() -> Decompositions:
    """Return torch's default table for `run_decompositions`, and all that leaves only ATen."""
    table: Decompositions = torch.export.default_decompositions().materialize()
    return table | FUSED | {ops._reset_recurrence.default: _recurrence_by_doubling}
