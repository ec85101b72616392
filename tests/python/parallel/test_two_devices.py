"""Two devices in one process. On one card, tests/two_gpus/run supplies the second."""

import copy
import os
import re
import sys

import pytest
import torch

from helpers import assert_close, assert_equal, gradients, leaf, run
from torchqrnn_cpp import QRNN, QRNNDecoder, forget_mult, parallel

two_gpus = pytest.mark.two_gpus


@two_gpus
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "wrap", [parallel.DataParallel, lambda module: parallel.Pipeline(module, [0, 1])]
)
def test_autocast_and_no_grad(wrap, dtype):
    module = QRNN(8, 8, 2, window=2).cuda()
    wrapper, x = wrap(copy.deepcopy(module)), torch.randn(9, 5, 8, device="cuda")
    with torch.autocast("cuda", dtype), torch.no_grad():
        actual, expected = (
            wrapper(x, torch.ones(2, 5, 8).cuda()),
            module(x, torch.ones(2, 5, 8).cuda()),
        )
    assert [(result.dtype, result.requires_grad) for result in actual] == [
        (dtype, False),
        (torch.float32, False),
    ]
    assert_close(actual, expected, dtype)


@two_gpus
def test_an_encoder_and_a_decoder_on_different_devices():
    encoder, decoder = QRNN(3, 2, 2, bidirectional=True).double(), QRNNDecoder(3, 4, 4, 2).double()
    x, results = leaf(6, 3, 3), []
    for first, second in [(0, 0), (1, 0), (0, 1)]:
        encoded = encoder.to(first)(x.to(first), lengths=[6, 2, 0])
        result = decoder.to(second)(
            *(t.to(second) for t in (x, *encoded)), memory_lengths=[6, 2, 0]
        )
        results.append(
            (result, gradients(result, [x, *encoder.parameters(), *decoder.parameters()]))
        )
    assert_close(results[1:], [results[0]] * 2)


@two_gpus
def test_tensors_on_another_device_than_the_current():
    f, x = leaf(900, 2, 4, draw=torch.rand), leaf(900, 2, 4)
    results = [forget_mult(f.to(index), x.to(index)) for index in (0, 1)]
    assert torch.cuda.current_device() == 0
    assert_equal(*((result.cpu(), gradients(result, (f, x))) for result in results))


@two_gpus
def test_device_1_alone_creates_no_context_on_device_0():
    program = """
import torch, torchqrnn_cpp as q
x = torch.randn(900, 2, 4, device="cuda:1", requires_grad=True)
y = q.QRNN(4, 4, window=2, device="cuda:1")(x, lengths=torch.tensor([900, 3], device="cuda:1"))[0]
q.DropInLSTM(4, 4, device="cuda:1")(q.forget_mult(y.sigmoid(), x))[0].sum().backward()
print(torch._C._cuda_hasPrimaryContext(0), torch._C._cuda_hasPrimaryContext(1))
"""
    assert run(sys.executable, "-c", program).stdout.split() == ["False", "True"]


@two_gpus
def test_both_devices_launch_kernels():
    program = """
import torch, torchqrnn_cpp as q
devices = []
module = q.QRNN(4, 4).cuda()
module.register_forward_hook(lambda _, args, result: devices.append(result[0].get_device()))
split = q.parallel.DataParallel(module, [0, 1], batch_first=False, output_dims=1)
split(torch.ones(3, 4, 4).cuda())
print(*sorted(devices))
"""
    result = run(sys.executable, "-c", program)
    assert result.stdout.split() == ["0", "1"]
    if "two_gpus" in os.environ.get("LD_PRELOAD", ""):
        assert re.search(r"checked [1-9]\d* qrnn launches on cuda:0 and [1-9]", result.stderr)
