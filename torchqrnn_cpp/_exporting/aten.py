"""Lowers an exported program to ATen's operators."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .._core.native import ops
from .core_ml import REWRITES

Decompositions = dict["torch._ops.OperatorBase", Callable[..., object]]

#: The operators with kernels of their own, but for the recurrence, to which these lead.
FUSED: Decompositions = {
    ops.forget_mult.default: ops._decomposed_forget_mult.default,
    ops._levels.default: ops._decomposed_levels.default,
    ops._sequence_scan.default: ops._decomposed_sequence_scan.default,
    ops._linear.default: nn.functional.linear,
}

_MOST_STEPS = 2**32


def _decayed(f: Tensor, value: Tensor, turns: bool) -> Tensor:
    """What a step of the recurrence keeps. If it `turns`, pairs of units are complex numbers."""
    if not turns:
        return value - f * value
    real, imaginary = f.unflatten(2, (-1, 2)).unbind(3)
    first, second = value.unflatten(2, (-1, 2)).unbind(3)
    parts = [real * first - imaginary * second, real * second + imaginary * first]
    return torch.stack(parts, 3).flatten(2)


def _recurrence_by_doubling(
    f: Tensor, x: Tensor, first: Tensor, resets: Tensor | None, reverse: bool, turns: bool = False
) -> Tensor:
    """Each pass joins every step's map to that of the `span` steps before."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    steps = x.size(0)
    times = torch.arange(steps, device=x.device)
    taken, back = (steps - 1 - times, 1) if reverse else (times, -1)

    def earlier(tensor: Tensor, span: int) -> Tensor:
        return tensor.index_select(0, torch.where(taken >= span, times + back * span, times))

    # A step is cut if nothing before its span reaches it. Selecting keeps a NaN from crossing.
    opens = (taken == 0)[:, None, None]
    cut = opens
    if resets is not None and reverse:
        cut = opens.logical_or(earlier(resets[..., None], 1))
    elif resets is not None:
        cut = opens.logical_or(resets[..., None])
        opens = opens.logical_and(resets[..., None].logical_not())
    x = torch.where(opens, x + _decayed(f, first, turns), x)
    span = 1
    while span < _MOST_STEPS and not statically_known_true(steps <= span):
        before, earlier_f = earlier(x, span), earlier(f, span)
        x = torch.where(cut, x, x + _decayed(f, before, turns))
        f = _decayed(f, earlier_f, turns) if turns else f + _decayed(f, earlier_f, turns)
        cut = cut.logical_or(earlier(cut, span))
        span *= 2
    return x


#: The operator to which those of `FUSED` lead, as a scan by doubling.
RECURRENCE: Decompositions = {ops._reset_recurrence.default: _recurrence_by_doubling}


def decompositions() -> Decompositions:
    """Return a table for `run_decompositions` that leaves only ATen's operators in a program.

    It is torch's default table, and the entries for this library's operators. ExecuTorch, OpenVINO
    and Core ML take the result.

    Example:
        >>> program = torch.export.export(QuasiGRU(10, 20).eval(), (torch.randn(5, 3, 10),))
        >>> "torchqrnn" in str(program.run_decompositions(decompositions()).graph)
        False
    """
    table: Decompositions = torch.export.default_decompositions().materialize()
    return table | FUSED | REWRITES | RECURRENCE
