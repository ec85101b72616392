"""Every registered operator, the internal ones too: opcheck, and calls with wrong arguments."""

import random

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from helpers import assert_close, tensors
from operator_calls import NAMES, valid_arguments

# Its sizes depend on data, so it is not traced.
UNTRACED = {"_unpack"}


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(device, name):
    checks = ["test_schema", "test_autograd_registration"]
    checks += [] if name in UNTRACED else ["test_faketensor", "test_aot_dispatch_dynamic"]
    operator = getattr(torch.ops.torchqrnn, name).default
    results = torch.library.opcheck(
        operator, valid_arguments(name, device), test_utils=checks, raise_exception=False
    )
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
