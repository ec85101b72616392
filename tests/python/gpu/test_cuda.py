"""What only a GPU can get wrong: streams, threads, huge tensors and each launch plan."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import reference
from helpers import assert_close, assert_equal, assert_same_with_gradients, gradients, leaf
from torchqrnn_cpp import QRNN, DropInLSTM, forget_mult


@pytest.mark.cuda
@pytest.mark.parametrize("units", [8192, 8191])
def test_more_than_2_to_the_31_elements(units):
    shape = (4100, 65, units)
    like = {"device": "cuda", "dtype": torch.bfloat16}
    f, x = torch.rand(shape, **like).requires_grad_(), torch.randn(shape, **like).requires_grad_()
    assert f.numel() > 2**31
    cells = forget_mult(f, x)
    grads = torch.autograd.grad(cells, (f, x), x.detach())
    for b in (0, 64):
        corner = (slice(None), b, slice(-8, None))
        sources = [tensor[corner].detach().requires_grad_() for tensor in (f, x)]
        expected = reference.forget_mult(*sources)
        assert_close(cells[corner], expected)
        expected_grads = torch.autograd.grad(expected, sources, reference.exact(sources[1]))
        assert_close([grad[corner] for grad in grads], expected_grads)
    del cells, grads, f

    ops = torch.ops.torchqrnn
    pooled = ops.pool(ops.window(x, None, None, 2), gate_count=2)[0]
    (grad,) = torch.autograd.grad(pooled, x, x.detach())
    last = x[:, -1:].detach().clone().requires_grad_()
    expected = ops.pool(ops.window(last, None, None, 2), gate_count=2)[0]
    assert_close(
        (pooled[:, -1:], grad[:, -1:]), (expected, *torch.autograd.grad(expected, last, last))
    )
    del pooled, grad, x
    torch.cuda.empty_cache()


@pytest.mark.cuda
@pytest.mark.parametrize("kind", [QRNN, DropInLSTM])
def test_work_on_a_side_stream_is_ordered(kind):
    module = kind(8, 8, 2, window=2, device="cuda")
    source = leaf(3000, 2, 8, device="cuda", dtype=torch.float32)
    expected = module(source)
    expected = expected, gradients(expected, [source])
    x = torch.full_like(source, torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would run during the sleep, and see NaN.
        torch.cuda._sleep(200_000_000)
        x.copy_(source.detach()).requires_grad_()
        actual = module(x)
        actual = actual, gradients(actual, [x])
    torch.cuda.synchronize()
    assert_equal(actual, expected)


@pytest.mark.parametrize("kind", [QRNN, DropInLSTM])
def test_eight_threads_share_one_module(device, kind):
    module = kind(8, 8, 2, window=2, bidirectional=True, device=device)
    inputs = [leaf(600, 2, 8, device=device, dtype=torch.float32) for _ in range(32)]

    def work(x):
        results = module(x)
        return results, gradients(results, [x, *module.parameters()])

    expected = [work(x) for x in inputs]
    with ThreadPoolExecutor(8) as pool:
        actual = list(pool.map(work, inputs))
    (assert_equal if device == "cuda" else assert_close)(actual, expected)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "shape", [(70, 130, 1024), (70, 131, 1021), (300, 16, 1024), (3000, 1, 2048)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_shapes_that_fill_the_gpu(dtype, shape):
    like = {"device": "cuda", "dtype": dtype}
    f, x = leaf(*shape, draw=torch.rand, **like), leaf(*shape, **like)
    assert_same_with_gradients(forget_mult(f, x), reference.forget_mult(f, x), (f, x))
