"""Every registered operator, the internal ones too: opcheck, and calls with wrong arguments."""

import random

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

import torchqrnn_cpp  # noqa: F401
from helpers import assert_close, tensors

NAMES = sorted(
    name.removeprefix("torchqrnn::")
    for name in torch._C._dispatch_get_all_op_names()
    # Its weights are no tensors; test_quantized.py has it.
    if name.startswith("torchqrnn::") and name != "torchqrnn::_quantized_stack"
)
# Their sizes depend on data, so they are not traced.
UNTRACED = {"_unpack", "_packed_range"}


def valid_arguments(name, device):
    def real(*shape):
        return torch.rand(shape, device=device, requires_grad=not name.endswith("scan_backward"))

    lengths, order = (torch.tensor(values, device=device) for values in ([18, 5], [1, 0]))
    mask = torch.rand(18, 2, 4, device=device) < 0.7
    x, gates, cell, history = real(18, 2, 4), real(18, 2, 12), real(1, 2, 4), real(1, 2, 4)
    options = (3, True, False, 0.75, True)
    scan = (gates, None, cell, lengths, mask, *options, True)
    window = (x, history, lengths, 2, True, False)
    lists = ([real(12, 8)], [real(12)], [real(3, 4)])
    layer = (x, real(12, 8), real(12), cell, history, lengths, 2, 3, 0.25, False, True, False)
    resets = torch.rand(18, 2, device=device) < 0.2
    layout = (lengths, resets, None, None, False, True)
    sequence_scan = (gates, None, cell, mask, 3, True, 0.75)
    sequence_window = (x, real(2, 2, 4), 3, *layout)
    return {
        "_checked_resets": (resets, x),
        "_decomposed_sequence_scan": (*sequence_scan, True, *layout),
        "_decomposed_sequence_window": sequence_window,
        "_reset_recurrence": (real(18, 2, 4), x, cell, resets, True),
        "_sequence_history": sequence_window,
        "_sequence_pool": (gates, cell, "fo", 0.25, False, *layout),
        "_sequence_scan": (*sequence_scan, True, *layout),
        "_sequence_scan_backward": (x, cell, history, real(16), *sequence_scan, *layout),
        "_sequence_window": sequence_window,
        "_sequence_window_backward": (gates, True, 3, *layout),
        "_stack": (x, *lists[:2], "stream", [2], [0.25], cell, None, history, lengths, resets),
        "forget_mult": (real(18, 2, 4), x, real(2, 4), True),
        "forget_mult_batch_first": (real(18, 2, 1), x, real(18, 4), False),
        "pool": (gates, cell, lengths, 3, 0.25, False, True, False),
        "window": window,
        "_attend": (real(3, 2, 4), x, lengths, False),
        "_check_sequence": ("input", x, 4),
        "_check_state": ("hidden", cell, [1, 2, 4], x),
        "_checked_lengths": (lengths, x, False, "lengths"),
        "_decoder_summaries": (x, real(3, 2, 4), real(2, 2, 2), real(4, 4), 1, 4, False),
        "_decomposed_forget_mult": (real(18, 2, 4), x, cell, False),
        "_decomposed_scan": scan,
        "_decomposed_window": window,
        "_flatten_history": (history,),
        "_join_histories": ([history, real(1, 2, 7)],),
        "_layer": layer,
        "_stream_layer": layer,
        "_linear": (x, real(5, 4), real(5)),
        "_lstm_stack": (
            x,
            real(1, 2, 3),
            cell,
            history,
            lengths,
            *lists,
            2,
            0.0,
            0.0,
            True,
            False,
            False,
            True,
        ),
        "_next_history": window,
        "_packed_range": (torch.tensor([2, 2, 1]), order, 0, 1),
        "_recurrence": (real(18, 2, 4), x, cell, True),
        "_scan": scan,
        "_scan_backward": (x, cell, history, real(16), gates, None, lengths, mask, *options),
        "_unpack": (real(5, 4), torch.tensor([2, 2, 1]), order, False),
        "_window_backward": (gates, lengths, 3, True, False, True),
    }[name]


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(device, name):
    checks = ["test_schema", "test_autograd_registration"]
    checks += [] if name in UNTRACED else ["test_faketensor", "test_aot_dispatch_dynamic"]
    operator = getattr(torch.ops.torchqrnn, name).default
    results = torch.library.opcheck(operator, valid_arguments(name, device), test_utils=checks)
    assert results == dict.fromkeys(checks, "SUCCESS")


def spoiled(value, draw):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return draw.choice([-1, 0, 1, 2, 4, 5, value + 1, 2**62, -(2**63)])
    if isinstance(value, float):
        return draw.choice([-1.0, 0.0, 2.0, float("nan")])
    if not isinstance(value, torch.Tensor):
        return torch.rand(18, 2, 4) if value is None else value
    value, dim = value.detach(), draw.randrange(max(value.dim(), 1))
    changes = [
        lambda: value.narrow(dim, 0, value.size(dim) // 2).clone(),
        lambda: torch.cat([value, value], dim),
        lambda: value.narrow(dim, 0, 0),
        lambda: value.sum(dim).to(value.dtype),
        lambda: value[None],
        lambda: value.flatten().sum(),
        lambda: value.transpose(0, -1),
        lambda: value.to(
            draw.choice([torch.half, torch.double, torch.int32, torch.bool, torch.cfloat])
        ),
        lambda: value if value.is_floating_point() else value * draw.choice([-3, 1000]),
        lambda: value.cpu(),
        lambda: None,
    ]
    return draw.choice(changes if value.dim() else changes[4:6])()


def guarded(value, filler):
    """The same values in the middle of a buffer of `filler`, where a stray read would show."""
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return value
    buffer = value.new_full((value.numel() + 4096,), filler)
    return buffer[2048:-2048].view(value.shape).copy_(value.detach())


@pytest.mark.parametrize("name", NAMES)
def test_wrong_arguments_are_refused_or_harmless(device, name):
    operator, draw = getattr(torch.ops.torchqrnn, name).default, random.Random(name)
    valid, structure = tree_flatten(valid_arguments(name, device))
    refused = 0
    for _ in range(200):
        leaves = list(valid)
        for index in draw.sample(range(len(leaves)), min(draw.choice([1, 1, 2]), len(leaves))):
            leaves[index] = spoiled(leaves[index], draw)
        results = []
        try:
            for filler in (0.0, torch.nan):
                torch.manual_seed(0)
                results.append(
                    operator(*tree_unflatten([guarded(v, filler) for v in leaves], structure))
                )
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            assert "INTERNAL ASSERT" not in str(error)  # noqa: PT017
            refused += 1
        else:
            assert_close(
                *([t.double() for t in tensors(result)] for result in results), torch.float32
            )
    if device == "cuda":
        torch.cuda.synchronize()
    assert refused >= 20
