"""The scan as both ONNX exporters write it, in few of ATen's operators.

A runtime pays for each node at each step of a loop, so the loop holds only the recurrence, and a
long sequence is cut into chunks that run side by side. The two units of a pair lie in separate
blocks, (T, B, 2, pairs), since a runtime is slow to broadcast over a last dimension of 2.

The weights are left as they are. The exporter does not fold large constants, and ONNX Runtime's
int8 tool would then not find them.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

#: The positions of these rules in csrc/kernels/rules/list.h, which states their equations.
_FORGET_MULT, _ADDITIVE, _F, _FO, _IFO, _TURNING_SUM, _TURNING, _GATED = range(8)

_CHUNK_STEPS = 8
#: Chunks double the arithmetic to save nodes. That pays for long sequences of small steps.
#: Both forms are right at any size. The exporter's example chooses one, since choosing at run time
#: needs an If node for each scan, and tract refuses a graph with more than one.
_FEWEST_STEPS_TO_CHUNK, _WIDEST_STEP_TO_CHUNK = 32, 1024


class _Steps(NamedTuple):
    """Each step maps a cell to ``keep * exp(i * angle) * cell + drive``."""

    drive: Tensor
    keep: Tensor
    angle: Tensor | None = None

    def terms(self) -> list[Tensor]:
        """Return the drive, the factor of the cell, and any factor of its swapped halves."""
        if self.angle is None:
            return [self.drive, self.keep]
        signs = torch.arange(-1, 2, 2, device=self.keep.device).to(self.keep.dtype)[:, None]
        return [self.drive, self.keep * self.angle.cos(), self.keep * self.angle.sin() * signs]

    def with_idle(self) -> list[tuple[Tensor, float]]:
        """Return each tensor, and its value in a step that leaves the cell as it is."""
        return [
            (own, idle) for own, idle in zip(self, (0.0, 1.0, 0.0), strict=True) if own is not None
        ]


def _in_blocks(units: Tensor) -> Tensor:
    """Turn (T, B, ..., units) into (T, B, 2, pairs). An odd last unit gets a partner of zero."""
    pairs = (int(units.size(-1)) + 1) // 2
    return _widened(units, 2 * pairs).reshape(*units.shape[:2], pairs, 2).mT


def _from_blocks(blocks: Tensor, units: int) -> Tensor:
    return blocks.mT.flatten(2)[..., :units]


def _widened(tensor: Tensor, count: int) -> Tensor:
    return tensor if tensor.size(-1) == count else pad(tensor, (0, count - tensor.size(-1)))


def _activate_pairs(gates: Tensor, turns: bool, scale: Any) -> _Steps:
    units = int(gates.size(2)) // 2
    pairs = (units + 1) // 2
    # The gate after F is the angle Θ if the rule turns, and otherwise the output gate O.
    z, forget, second = gates.unsqueeze(2).split([units, pairs, units // 2], 3)
    z, second = _in_blocks(z).tanh(), _widened(second, pairs)
    if not turns:
        keep = forget.sigmoid() if scale is None else 1 - (-forget).sigmoid() * scale
        return _Steps(z * ((1 - keep) * second.sigmoid()), keep)

    pair = torch.arange(pairs, device=gates.device)
    keep_offset = (pair * 3 % 7 - 2).to(gates.dtype)
    turn_offset = ((pair * 7 % 17 - 8) * (pair < units // 2)).to(gates.dtype) * 0.125
    damping = (4 ** (3 - pair % 4)).to(gates.dtype) * (0.5 / 4**3)
    # This is sigmoid(-F). A runtime's own is inaccurate near 0, and the square root magnifies that.
    lost = ((forget + keep_offset).exp() + 1).reciprocal()
    gain = (lost * (0.5 - lost * 0.25)).sqrt()
    keep, angle = 1 - lost, (second * damping + turn_offset).tanh() * math.pi
    if scale is None:
        return _Steps(z * gain, keep, angle)
    # Zoneout mixes the factor with 1. Chunks add up angles, so we take it back to polar form.
    real, imaginary = 1 - scale + scale * keep * angle.cos(), scale * keep * angle.sin()
    size = (real * real + imaginary * imaginary).sqrt()
    return _Steps(z * (gain * scale), size, imaginary.atan2(real.masked_fill(size == 0, 1)))


def _activate_units(
    gates: Tensor, rule: int, lstm_sign: bool, scale: Any
) -> tuple[_Steps, Tensor | None]:
    """Return the steps, and any output gate."""
    z, forget, *others = gates.chunk({_F: 2, _FO: 3, _IFO: 4}[rule], 2)
    share = (-forget if lstm_sign else forget).sigmoid()
    share = share if scale is None else share * scale
    taken = share
    if rule == _IFO:
        taken = others[1].sigmoid() if scale is None else others[1].sigmoid() * scale
    return _Steps(taken * z.tanh(), 1 - share), others[0].sigmoid() if others else None


def _advance(cell: Tensor, drive: Tensor, keep: Tensor, *others: Tensor) -> Tensor:
    """Return the cell after one step.

    A Scan's body gets a flat list of tensors, so the two optional ones come as `others`: first the
    factor of the swapped halves, if the cell turns, and then the step's bool resets, if given.
    """
    if others and others[-1].dtype == torch.bool:
        return torch.where(others[-1], drive, _advance(cell, drive, keep, *others[:-1]))
    if others:
        drive = drive + others[0] * cell.flip(-2)
    return keep * cell + drive


def _loop(first: Tensor, terms: list[Tensor], before: bool = False) -> list[Tensor]:
    """Return the last cell, and the cell after each step, or `before` it."""
    from torch._higher_order_ops.scan import scan_op

    def step(cell: Tensor, *row: Tensor) -> list[Tensor]:
        after = _advance(cell, *row)
        return [after, (cell if before else after).clone()]

    return list(scan_op(step, [first.contiguous()], [term.contiguous() for term in terms], ()))


def _in_chunks(first: Tensor, tensors: list[Tensor]) -> Tensor:
    """A chunk acts as one step, so a loop over the chunks finds the cell that each starts from."""
    count, device = tensors[0].size(0), first.device
    # torch.export would take a count of 1 for a fixed size, so there are always two chunks or more.
    # We fill them up by repeating the last step, which leaves the cell as it is.
    chunks = (count - 1) // _CHUNK_STEPS + 2
    numbers = torch.arange(chunks * _CHUNK_STEPS, device=device)
    times = numbers.view(chunks, _CHUNK_STEPS).t().flatten().clamp_max(count - 1)
    shape = (_CHUNK_STEPS, chunks)
    steps = _Steps(*[tensor.index_select(0, times).unflatten(0, shape) for tensor in tensors])
    terms = steps.terms()
    drives = _loop(first.new_full((chunks, *first.shape), 0), terms)[0]
    # ONNX Runtime's shape inference, which prepares a file for int8, fails on a ReduceProd.
    keep = steps.keep
    while len(keep) > 1:
        keep = torch.mul(*keep.chunk(2))
    whole = _Steps(drives, keep.squeeze(0), None if steps.angle is None else steps.angle.sum(0))
    cells = _loop(_loop(first, whole.terms(), before=True)[1], terms)[1]
    places = numbers.view(shape).t().flatten().index_select(0, torch.arange(count, device=device))
    return cells.flatten(0, 1).index_select(0, places)


def _in_example(size: int | torch.SymInt) -> int:
    """Return the size in the exporter's example, or 0 if it depends on data. It adds no guard."""
    return size if isinstance(size, int) else size.node.hint or 0


def _recurrence(first: Tensor, steps: _Steps, cuts: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return all cells and the last. `first` and the last have a time dimension of 1."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    count, flags = steps.drive.size(0), [] if cuts is None else [cuts]
    if statically_known_true(count == 1):
        cell = _advance(first, *steps.terms(), *flags)
        return cell, cell

    # ONNX Runtime cannot loop over no steps, so we add one that changes nothing.
    one_more = (0, 0) * (first.dim() - 1) + (0, 1)
    tensors = [pad(own, one_more, value=idle) for own, idle in steps.with_idle()]
    first = first.squeeze(0)
    is_long = _in_example(count) >= _FEWEST_STEPS_TO_CHUNK
    if is_long and _in_example(first.numel()) <= _WIDEST_STEP_TO_CHUNK and not flags:
        cells = _in_chunks(first, tensors)
    else:
        flags = [torch.cat([own, own.new_full((1, *own.shape[1:]), False)]) for own in flags]
        cells = _loop(first, _Steps(*tensors).terms() + flags)[1]
    return cells[:-1], cells[-1:]


def sequence_scan(
    x: Tensor,
    f: Any,
    cell: Tensor | None,
    mask: Tensor | None,
    rule: int,
    lstm_sign: bool,
    gate_scale: float,
    keep_checkpoints: bool,
    lengths: Tensor | None,
    resets: Tensor | None,
    tokens: None,
    bounds: None,
    batch_first: bool,
    reverse: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """It is the operator `_sequence_scan`, without a backward pass, and for no ragged batch."""
    dtype, working = x.dtype, torch.promote_types(x.dtype, torch.float32)
    is_paired = rule in (_TURNING, _GATED)

    def in_scan_order(tensor: Tensor) -> Tensor:
        tensor = tensor.detach().transpose(0, 1) if batch_first else tensor.detach()
        return tensor.flip(0) if reverse else tensor

    def per_cell(tensor: Tensor) -> Tensor:
        return tensor.unsqueeze(2) if is_paired else tensor

    scale: Any = None if gate_scale == 1 else gate_scale
    if mask is not None:
        scale = per_cell(in_scan_order(mask)).to(working) * gate_scale
    gates, output_gate = in_scan_order(x).to(working), None
    if is_paired:
        steps = _activate_pairs(gates, rule == _TURNING, scale)
    elif rule == _FORGET_MULT:
        share = in_scan_order(f).to(working)
        steps = _Steps(share * gates, 1 - share)
    else:
        steps, output_gate = _activate_units(gates, rule, lstm_sign, scale)

    is_valid = cuts = None
    if lengths is not None:
        time = torch.arange(gates.size(0), device=x.device)
        is_valid = ((time.flip(0) if reverse else time)[:, None] < lengths).unsqueeze(2)
        # Padding may hold NaN. Its steps leave the cell as it is.
        steps = _Steps(*[own.where(per_cell(is_valid), idle) for own, idle in steps.with_idle()])
    if resets is not None:
        cuts = in_scan_order(resets).unsqueeze(2)
        cuts = cuts if is_valid is None else cuts.logical_and(is_valid)
        # A reset lies before its step in time, so a reversed scan meets it a step later.
        cuts = per_cell(
            torch.cat([cuts.new_full((1, cuts.size(1), 1), False), cuts])[:-1] if reverse else cuts
        )

    units = int(gates.size(2)) // 2 if is_paired else int(steps.drive.size(2))
    if cell is None:
        first = gates.new_full((1, *steps.drive.shape[1:]), 0)
    else:
        first = cell.detach() if cell.dim() == 3 else cell.detach().unsqueeze(0)
        first = _in_blocks(first) if is_paired else first
    output, last_cell = _recurrence(first, steps, cuts)
    if is_paired:
        is_one_step, output = output is last_cell, _from_blocks(output, units)
        last_cell = output if is_one_step else _from_blocks(last_cell, units)
    output = output if output_gate is None else output_gate * output
    output = (output if is_valid is None else output.where(is_valid, 0)).to(dtype)

    # Row n of this table is the output after n steps.
    table = pad(output, (0, 0, 0, 0, 1, 0))
    last_output = table[-1:]
    if lengths is not None and not reverse:
        last_output = table.gather(0, lengths[None, :, None].expand(1, -1, units))
    output = output.flip(0) if reverse else output
    output = output.transpose(0, 1) if batch_first else output
    return output.contiguous(), last_cell.contiguous(), last_output.contiguous(), x.new_empty(0)
