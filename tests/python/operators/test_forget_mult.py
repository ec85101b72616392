import sys

import numpy as np
import pytest
import torch

import reference
from helpers import (
    DTYPES,
    ROOT,
    assert_close,
    assert_equal,
    assert_same_with_gradients,
    gradients,
    leaf,
    run,
)
from torchqrnn_cpp import ForgetMult, forget_mult

SHAPES = [(1, 1, 1), (1, 3, 8), (5, 1, 1), (17, 3, 7), (33, 2, 64), (70, 5, 131), (700, 2, 12)]


def inputs(shape, device, dtype=torch.float64):
    like = {"device": device, "dtype": dtype}
    return leaf(*shape, draw=torch.rand, **like), leaf(*shape, **like), leaf(*shape[1:], **like)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shape", [*SHAPES, (9,), (9, 4), (6, 2, 3, 4)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_equals_the_loop(device, dtype, shape, reverse):
    sources = inputs(shape, device, dtype)
    actual = forget_mult(*sources, reverse=reverse)
    assert actual.dtype == dtype
    assert actual.is_contiguous()
    assert_same_with_gradients(actual, reference.forget_mult(*sources, reverse), sources)


LAYOUTS = {
    "time and batch swapped": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
    "time innermost": lambda t: t.permute(1, 2, 0).contiguous().permute(2, 0, 1),
    "every other unit": lambda t: t.repeat_interleave(2, 2)[..., ::2],
    "every other step": lambda t: t.repeat_interleave(2, 0)[::2],
    "part of a row": lambda t: torch.cat([t, t], 2)[..., t.size(2) :],
    "unaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_strides(device, dtype, layout):
    f, x, first = sources = inputs((37, 3, 16), device, dtype)
    arrange = LAYOUTS[layout]
    actual = forget_mult(arrange(f), arrange(x), arrange(first[None]))
    expected = reference.forget_mult(f, x, first)
    grad = torch.randn_like(actual)
    assert_close(actual, expected)
    assert_close(
        torch.autograd.grad(actual, sources, arrange(grad)),
        torch.autograd.grad(expected, sources, reference.exact(grad)),
    )


@pytest.mark.parametrize("shape", [(20, 3, 1), (20, 1, 8), (1, 3, 8), (1, 1, 1)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_broadcasts_f(device, dtype, shape):
    f = leaf(*shape, device=device, dtype=dtype, draw=torch.rand)
    x = leaf(20, 3, 8, device=device, dtype=dtype)
    assert_same_with_gradients(forget_mult(f, x), reference.forget_mult(f, x), (f, x))
    half = (f.detach().bfloat16(), x.detach().bfloat16())
    assert_close(forget_mult(*half), reference.forget_mult(*half))


@pytest.mark.parametrize("shape", [(9, 4), (9, 4, 8), (9, 4, 2, 3)], ids=str)
def test_batch_first(device, shape):
    f, x, first = sources = inputs(shape, device)
    swapped = [tensor.transpose(0, 1).contiguous() for tensor in (f, x)]
    actual = forget_mult(*swapped, first, reverse=True, batch_first=True)
    assert actual.is_contiguous()
    expected = reference.forget_mult(f, x, first, reverse=True).transpose(0, 1)
    assert_same_with_gradients(actual, expected, sources)


def long_reference(f, x, grad):
    """The loop and its derivative in numpy, which is quick enough for 100,000 steps."""
    f, x, grad = (reference.exact(tensor).detach().numpy() for tensor in (f, x, grad))
    cells, totals = np.zeros((len(f) + 1, *f.shape[1:])), np.zeros_like(f)
    for t in range(len(f)):
        cells[t + 1] = f[t] * x[t] + (1 - f[t]) * cells[t]
    carried = 0
    for t in reversed(range(len(f))):
        totals[t] = grad[t] + carried
        carried = (1 - f[t]) * totals[t]
    return [torch.from_numpy(array) for array in (cells[1:], totals * (x - cells[:-1]), totals * f)]


@pytest.mark.parametrize("largest_f", [1, 0.01])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_100_000_steps_twice(device, dtype, largest_f):
    f = (torch.rand(100_000, 1, 12) * largest_f).to(device, dtype).requires_grad_()
    x, grad = leaf(*f.shape, device=device, dtype=dtype), torch.randn_like(f)

    def results():
        cells = forget_mult(f, x)
        return cells, *torch.autograd.grad(cells, (f, x), grad)

    assert_close(results(), long_reference(f, x, grad))
    assert_equal(results(), results())


def test_a_half_state_does_not_stall(device):
    f = torch.full((100_000, 1, 4), 1e-4, device=device, dtype=torch.bfloat16)
    steps = torch.arange(1, len(f) + 1, dtype=torch.float64).view(-1, 1, 1).expand(f.shape)
    assert_close(forget_mult(f, torch.ones_like(f)), 1 - (1 - f[0, 0, 0].item()) ** steps)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_exact_at_0_and_1(device, dtype):
    _, x, first = inputs((5000, 2, 8), device, dtype)
    assert_equal(forget_mult(torch.zeros_like(x), x, first), first.expand_as(x))
    assert_equal(forget_mult(torch.ones_like(x), x, first), x)


def test_nan_reaches_only_later_steps_of_its_channel(device):
    f, x, _ = (tensor.detach() for tensor in inputs((9000, 2, 8), device, torch.float32))
    x[3000, 1, 5] = torch.tensor(-1, dtype=torch.int32).view(torch.float32)
    expected = torch.zeros_like(x, dtype=torch.bool)
    expected[3000:, 1, 5] = True
    assert_equal(forget_mult(f, x).isnan(), expected)


@pytest.mark.parametrize("shape", [(0, 2, 3), (4, 0, 3), (4, 2, 0)], ids=str)
def test_empty(device, shape):
    sources = inputs(shape, device)
    cells = forget_mult(*sources)
    assert cells.shape == shape
    assert_equal(gradients(cells, sources), [torch.zeros_like(source) for source in sources])


@pytest.mark.parametrize("reverse", [False, True])
def test_first_and_second_derivatives(device, reverse):
    def function(*sources):
        return forget_mult(*sources, reverse=reverse)

    sources = inputs((18, 1, 2), device)
    assert torch.autograd.gradcheck(
        function, sources, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(function, sources, check_fwd_over_rev=True, fast_mode=True)


def test_second_derivative_where_f_comes_from_x(device):
    x = leaf(6, 2, 3, device=device)

    def penalty(scan):
        (grad,) = torch.autograd.grad(scan(x.sigmoid(), x).square().sum(), x, create_graph=True)
        return grad

    assert_same_with_gradients(penalty(forget_mult), penalty(reference.forget_mult), [x])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("change", [torch.clone, torch.relu_], ids=["sum", "changed in place"])
def test_backward_from_a_sum(device, dtype, change):
    sources = inputs((40, 3, 8), device, dtype)
    cells = forget_mult(*sources)
    actual = torch.autograd.grad((cells if change is torch.clone else change(cells)).sum(), sources)
    expected = torch.autograd.grad(change(reference.forget_mult(*sources)).sum(), sources)
    assert_close(actual, expected)


def test_module_takes_a_leading_1_and_ignores_use_cuda(device):
    f, x, first = inputs((5, 2, 3), device)
    expected = reference.forget_mult(f, x, first)
    assert_close(ForgetMult()(f, x, first[None], use_cuda=device == "cpu"), expected)


def test_float32_state_with_half_input(device):
    f, x, _ = inputs((5, 2, 4), device, torch.bfloat16)
    first = leaf(2, 4, device=device, dtype=torch.float32)
    expected = reference.forget_mult(f, x, first)
    assert_same_with_gradients(forget_mult(f, x, first), expected, (f, x, first))


@pytest.mark.parametrize(
    ("f", "x", "first", "message"),
    [
        (torch.rand(4, 2, 3), torch.rand(5, 2, 3), None, r"f must .*\[5, 2, 3\].*\[4, 2, 3\]"),
        (torch.rand(3, 3), torch.rand(3, 3, 3), None, "f must have the shape of x"),
        (torch.rand(()), torch.rand(()), None, "x must have at least 1"),
        (torch.rand(4, 1, 3), torch.rand(4, 1, 3), torch.rand(3, 3), r"hidden_init.*\[1, 3\]"),
        (torch.rand(4, 2, 3), torch.rand(4, 2, 3), torch.rand(1, 3), r"hidden_init.*\[2, 3\]"),
        (torch.rand(4, 2), torch.rand(4, 2), torch.rand(2).double(), "float32, got float64"),
        (torch.rand(4, 2).double(), torch.rand(4, 2), None, "f must have dtype float32"),
        (torch.ones(4, 2).long(), torch.ones(4, 2).long(), None, "got int64"),
    ],
)
def test_refuses(f, x, first, message):
    with pytest.raises(RuntimeError, match=message):
        forget_mult(f, x, first)


@pytest.mark.parametrize("slow_steps", [slice(0), slice(None), slice(4400, 6900)], ids=str)
@pytest.mark.parametrize(
    "shape", [(9000, 1, 20), (9500, 1, 7), (9000, 2, 3), (40, 7, 300), (1100, 4, 2048)], ids=str
)
def test_the_number_of_threads_changes_nothing(shape, slow_steps):
    f, x, first = sources = inputs(shape, "cpu", torch.float32)
    f.detach()[slow_steps] *= 0.001
    results, threads = [], torch.get_num_threads()
    for count in (1, 4):
        torch.set_num_threads(count)
        cells = forget_mult(f, x, first, reverse=True)
        results.append((cells, torch.autograd.grad(cells.sum(), sources)))
    torch.set_num_threads(threads)
    assert_equal(*results)


def lesser_instruction_sets():
    known = ["DEFAULT", "AVX2", "AVX512"]
    best = torch.backends.cpu.get_cpu_capability()
    return known[: known.index(best)] if best in known else []


@pytest.mark.parametrize("name", lesser_instruction_sets())
@pytest.mark.slow
def test_other_instruction_sets(name):
    chosen = {"ATEN_CPU_CAPABILITY": name.lower()}
    assert f'"{name}"' in run(sys.executable, "-m", "torchqrnn_cpp", env=chosen).stdout
    files = [__file__, ROOT / "tests/python/operators/test_pool.py"]
    run(sys.executable, "-m", "pytest", *files, "-k", "cpu and (loop or extreme)", env=chosen)
    kernels = ROOT / "tests/python/operators/test_cpu_kernels.py"
    run(sys.executable, "-m", "pytest", kernels, env=chosen)
