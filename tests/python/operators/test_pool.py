"""The fused pooling and the window, as operators."""

import copy
import random

import pytest
import torch

import reference
from helpers import (
    DTYPES,
    assert_close,
    assert_equal,
    assert_same_with_gradients,
    gradients,
    leaf,
    with_nan_padding,
)
from torchqrnn_cpp import QRNN, QRNNState

ops = torch.ops.torchqrnn

SHAPES = [(1, 1, 1), (3, 2, 8), (17, 3, 7), (50, 4, 36), (45, 3, 131), (600, 2, 8), (300, 3, 5)]


def swap_if(batch_first, tensor):
    return tensor.transpose(0, 1).contiguous() if batch_first else tensor


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_pooling_equals_the_loop(device, dtype, count, shape):
    draw = random.Random(f"{dtype} {count} {shape}")
    steps, batch, units = shape
    reverse, batch_first, lstm_sign, masked, ragged = (draw.random() < 0.5 for _ in range(5))
    lengths = [
        draw.choice([0, steps, draw.randint(0, steps)]) if ragged else steps for _ in range(batch)
    ]
    gates = with_nan_padding(leaf(steps, batch, count * units, device=device, dtype=dtype), lengths)
    cell = leaf(1, batch, units, device=device, dtype=torch.promote_types(dtype, torch.float32))
    lengths = torch.tensor(lengths, device=device)
    mask = torch.rand(shape, device=device) < (0.7 if masked else 2)
    scale = draw.choice([1, 0.75])

    def scan(operator):
        output, last_cell, last_output, _ = operator(
            swap_if(batch_first, gates), None, cell, swap_if(batch_first, mask) if masked else None,
            count, lstm_sign, scale, True, lengths if ragged else None, None, None, None,
            batch_first, reverse,
        )  # fmt: skip
        return swap_if(batch_first, output), last_cell, last_output

    for operator in (ops._sequence_scan, ops._decomposed_sequence_scan):
        expected = reference.pool(gates, count, cell, lengths, mask * scale, reverse, lstm_sign)
        assert_same_with_gradients(scan(operator), expected, (gates, cell), dtype)
    first, second = scan(ops._sequence_scan), scan(ops._sequence_scan)
    assert_equal(first, second)
    assert_equal(gradients(first, (gates, cell)), gradients(second, (gates, cell)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_extreme_gates(device, dtype):
    values = torch.tensor([-torch.inf, -200, -30, -1e-3, 0, 1e-3, 0.24, 0.26, 30, 200, torch.inf])
    gates = torch.cartesian_prod(values, values, values).T.reshape(1, 1, -1).to(device, dtype)
    cell = torch.ones(1, gates.size(2) // 3, device=device, dtype=dtype)
    expected = reference.pool_step(reference.exact(gates), reference.exact(cell), 3)
    assert_close(ops.pool(gates, cell), expected, dtype)
    for gate in range(3):
        poisoned = gates.clone().view(1, 1, 3, -1)
        poisoned[:, :, gate] = torch.nan
        assert ops.pool(poisoned.view_as(gates))[0].isnan().all()


def test_small_values_keep_their_relative_precision(device):
    z = torch.logspace(-20, 0, 64, device=device)
    gates = torch.cat([z, torch.full_like(z, -12)]).view(1, 1, -1)
    expected = z.double().tanh() * torch.tensor(-12.0).double().sigmoid()
    torch.testing.assert_close(
        ops.pool(gates, gate_count=2)[0][0, 0].double(), expected, rtol=1e-5, atol=0
    )


def test_pooling_over_100_000_steps_of_strided_gates(device):
    gates = torch.randn(6, 2, 100_000, device=device).permute(2, 1, 0)
    z, f, o = reference.exact(gates).chunk(3, 2)
    expected = o.sigmoid() * reference.forget_mult(f.sigmoid(), z.tanh())
    assert_close(ops.pool(gates)[0], expected)


def test_impossible_lengths_are_refused_and_would_do_no_harm(device):
    """On a GPU, a kernel may start before a graph's check of the lengths has failed."""
    gates = torch.randn(5, 2, 12, device=device)
    wild, tame = (torch.tensor(lengths, device=device) for lengths in ([-7, 2**62], [0, 5]))
    for call in (lambda: ops.pool(gates, None, wild), lambda: ops.window(gates, None, wild, 3)):
        with pytest.raises(RuntimeError, match="lengths must lie"):
            call()
    for reverse in (False, True):
        layouts = [(ends, None, None, None, False, reverse) for ends in (wild, tame)]
        assert_equal(*(ops._sequence_pool(gates, None, "fo", 0, False, *own) for own in layouts))
        assert_equal(*(ops._sequence_window(gates, None, 3, *own) for own in layouts))


def loop_window(x, history, lengths, width, reverse):
    x, history = reference.exact(x), reference.exact(history)
    result = x.new_zeros(*x.shape[:2], width * x.size(2))
    for b, length in enumerate(lengths):
        seen = list(history[:, b])
        for t in reversed(range(length)) if reverse else range(length):
            seen.append(x[t, b])
            result[t, b] = torch.cat(seen[::-1][:width])
    return result


@pytest.mark.parametrize("features", [1, 7, 16, 600])
@pytest.mark.parametrize("width", [1, 2, 5])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_window_equals_the_loop(device, dtype, width, features):
    lengths = [6, 0, 2]
    x = with_nan_padding(leaf(6, 3, features, device=device, dtype=dtype), lengths)
    history = leaf(width - 1, 3, features, device=device, dtype=dtype)
    ends = torch.tensor(lengths, device=device)
    for reverse, batch_first in [(False, False), (True, False), (True, True)]:
        arranged = x.transpose(0, 1) if batch_first else x
        actual = ops.window(arranged, history, ends, width, reverse, batch_first)
        expected = loop_window(x, history, lengths, width, reverse)
        assert_same_with_gradients(swap_if(batch_first, actual), expected, (x, history))


@pytest.mark.parametrize("features", [1, 7, 16, 600])
@pytest.mark.parametrize("width", [1, 2, 5])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_portable_paths_window_equals_the_loop(monkeypatch, device, dtype, width, features):
    monkeypatch.setenv("TORCHQRNN_PATH", "portable")
    # The tolerance follows a tensor's largest entry, so even the history needs more than a few.
    lengths, like = [6, 0, 2] * 5, {"device": device, "dtype": dtype}
    x = with_nan_padding(leaf(6, 15, features, **like), lengths)
    history = leaf(1, 15, (width - 1) * features, **like)
    for reverse in (False, True):
        module = QRNN(features, 8, window=width, reverse=reverse, **like)
        actual = module(x, QRNNState(None, history), lengths=lengths)[0]
        # The reference gets float64 parameters, or it would add up its gradients in their dtype.
        exact = copy.deepcopy(module).double()
        expected = reference.qrnn(exact, x, history=history, lengths=lengths)[0]
        inputs = [x] + [history] * (width > 1)
        assert_close(actual, expected, dtype)
        with torch.autograd.set_multithreading_enabled(False):
            assert_close(
                gradients(actual, [*inputs, *module.parameters()]),
                gradients(expected, [*inputs, *exact.parameters()]),
                dtype,
            )


def test_window_of_strided_features_and_a_summed_gradient(device):
    x = leaf(5, 2, 16, device=device)
    actual = ops.window(x[..., ::2], None, None, 3)
    expected = loop_window(x[..., ::2], torch.zeros(2, 2, 8), [5, 5], 3, False)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual.sum(), x), torch.autograd.grad(expected.sum(), x))


@pytest.mark.parametrize("count", [2, 3, 4])
def test_gradcheck(device, count):
    lengths = torch.tensor([18, 3], device=device)

    def function(x, history, cell):
        gates = ops.window(x, history, lengths, count)
        return ops.pool(gates, cell, lengths, count, 0.25)

    sources = [leaf(*shape, device=device) for shape in [(18, 2, 1), (count - 1, 2, 1), (2, 1)]]
    assert torch.autograd.gradcheck(function, sources, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, sources, fast_mode=True)
