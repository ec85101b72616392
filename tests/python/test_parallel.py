"""DataParallel and Pipeline. On one card, tests/two_gpus/run supplies the second device."""

import copy
import itertools
import os
import re
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from helpers import (
    assert_close,
    assert_equal,
    assert_same_with_gradients,
    gradients,
    leaf,
    run,
    tensors,
)
from torchqrnn_cpp import QRNN, DropInLSTM, QRNNDecoder, QRNNLayer, QRNNState, forget_mult, parallel
from torchqrnn_cpp.parallel._shards import Shards

two_gpus = pytest.mark.two_gpus
ORDERS = [pytest.param(order, marks=two_gpus, id=str(order)) for order in ([0, 1], [1, 0], [1])]


def assert_wrapper_matches(wrapper, module, *args, **kwargs):
    given = [tensor for tensor in tensors((args, kwargs)) if tensor.requires_grad]
    sources = [*given, *module.parameters()]
    assert_same_with_gradients(wrapper(*args, **kwargs), module(*args, **kwargs), sources)


@two_gpus
def test_the_original_report():
    module = QRNN(1024, 1024, 3).cuda()
    x = leaf(32, 10, 1024, device="cuda", dtype=torch.float32)
    wrapper = nn.DataParallel(module, dim=1)
    assert_wrapper_matches(wrapper, module, x)
    wrapper(x)[0].sum().backward()
    assert all(parameter.grad.any() for parameter in module.parameters())


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", [QRNN, DropInLSTM, partial(DropInLSTM, stages=2)])
def test_stock_data_parallel_with_a_state(kind, order):
    module = kind(3, 4, 2, bidirectional=True).to(order[0]).double()
    x, cell = leaf(6, 5, 3, device=order[0]), leaf(4, 5, 4, device=order[0])
    wrapper = nn.DataParallel(module, order, dim=1)
    assert_wrapper_matches(wrapper, module, x, cell if kind is QRNN else (cell, cell))


def calls(batch, batch_first, device):
    """Modules, each with the arguments of one call."""
    lengths = [6, 5, 4, 1, 1][:batch]
    x = leaf(*((batch, 6) if batch_first else (6, batch)), 4, device=device)
    memory = leaf(batch, batch, 4, device=device)
    packed = pack_sequence([leaf(n, 4, device=device).detach() for n in lengths[::-1]], False)
    packed.data.requires_grad_()
    cell, history = leaf(4, batch, 4, device=device), leaf(4, batch, 4, device=device)
    options = {"batch_first": batch_first}
    yield QRNN(4, 4, 2, bidirectional=True, window=2, **options), (x, cell), {"lengths": lengths}
    yield QRNN(4, 4, 2, bidirectional=True, **options), (packed,), {"hidden": cell}
    yield QRNN(4, 4, 4, window=2, save_prev_x=True, **options), (x, QRNNState(cell, history)), {}
    yield (
        QRNN(4, 4, **options),
        (),
        {"input": x, "hidden": QRNNState(), "lengths": torch.tensor(lengths)},
    )
    yield QRNNLayer(4, **options), (x, leaf(batch, 4, device=device)), {}
    yield DropInLSTM(4, 4, 4, **options), (x, [history, cell]), {}
    yield DropInLSTM(4, 4, 2, bidirectional=True, **options), (packed, (history, cell)), {}
    yield (
        DropInLSTM(4, 4, 2, bidirectional=True, stages=2, **options),
        (packed, (history, cell)),
        {},
    )
    yield DropInLSTM(4, 4, **options), (leaf(6, 4, device=device),), {}
    resets = torch.rand(x.shape[:2]) < 0.3
    yield QRNNLayer(4, window=3, **options), (memory,), {"resets": memory[..., 0] > 0}
    yield QRNN(4, 4, 2, bidirectional=True, window=2, **options), (x, cell), {"resets": resets}
    yield DropInLSTM(4, 4, window=2, **options), (x,), {"lengths": lengths, "resets": resets}
    yield QRNNDecoder(4, 4, 4, 4, **options), (x, memory, cell), {"memory_lengths": [1] * batch}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("batch", [1, 4, 5])
def test_data_parallel(batch, batch_first, order):
    for module, args, kwargs in calls(batch, batch_first, order[0]):
        module.to(order[0]).double()
        assert_wrapper_matches(parallel.DataParallel(module, order), module, *args, **kwargs)


@pytest.mark.parametrize("batch_first", [False, True])
def test_splitting_and_joining_on_the_cpu(batch_first):
    for module, args, kwargs in itertools.islice(calls(5, batch_first, "cpu"), 1, 3):
        module.double()
        shards, devices = Shards(args[0], batch_first, 3), ["cpu"] * 3
        inputs = shards.split("input", args[0], True, devices)
        states = shards.split("hidden", (*args[1:], *kwargs.values()), False, devices)
        results = [module(x, *state) for x, state in zip(inputs, states, strict=True)]
        assert [len(span) for span in shards.ranges] == [2, 2, 1]
        expected = module(*args, **kwargs)
        assert_same_with_gradients(shards.join(results, "cpu"), expected, list(module.parameters()))


@pytest.mark.parametrize("batch_first", [False, True])
def test_resets_are_split_as_the_input_is(batch_first):
    resets = torch.rand(4, 4) < 0.5
    pieces = Shards(torch.ones(4, 4, 3), batch_first, 2).split("resets", resets, False, ["cpu"] * 2)
    assert_equal(pieces, resets.chunk(2, 0 if batch_first else 1))
    shards = Shards(torch.ones((4, 2, 3) if batch_first else (2, 4, 3)), batch_first, 2)
    with pytest.raises(RuntimeError, match="resets must have a batch of 4"):
        shards.split("resets", resets[:2] if batch_first else resets[:, :2], False, ["cpu"] * 2)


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
    assert [(result.dtype, result.requires_grad) for result in actual] == [(dtype, False)] * 2
    assert_close(actual, expected)


@two_gpus
def test_data_parallel_refusals():
    module, x = QRNN(3, 4, window=2, save_prev_x=True).cuda(), torch.randn(5, 4, 3).cuda()
    for wrapper in (nn.DataParallel(module, dim=1), parallel.DataParallel(module)):
        with pytest.raises(RuntimeError, match="stream"):
            wrapper(x)
    assert module.layers[0].prevX is None
    with pytest.raises(RuntimeError, match="hidden must have a batch of 4"):
        parallel.DataParallel(module)(x, torch.ones(1, 3, 4).cuda())


PIPELINES = [
    ["cpu", "cpu"],
    pytest.param([0, 1], marks=two_gpus),
    pytest.param([1, 0], marks=two_gpus),
]


@pytest.mark.parametrize("devices", PIPELINES, ids=str)
@pytest.mark.parametrize("chunks", [1, 4, 20])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bidirectional": True},
        {"dense": True, "batch_first": True},
        {"reverse": True, "batch_first": True},
    ],
    ids=str,
)
def test_pipeline(devices, chunks, options):
    module = QRNN(3, 4, 3, window=[2, 1, 3], save_prev_x=True, **options).to(devices[0]).double()
    pipeline = parallel.Pipeline(copy.deepcopy(module), devices, chunks)
    assert pipeline.module.layers[2].linear.weight.device == torch.device(devices[1])
    x = leaf(*((5, 9) if module.batch_first else (9, 5)), 3, device=devices[0])
    cell = leaf(3 * (1 + module.bidirectional), 5, 4, device=devices[0])
    packed = pack_sequence([leaf(n, 3, device=devices[0]).detach() for n in (2, 9, 1, 4, 4)], False)
    cases = [((x,), {}), ((x, cell), {"lengths": [9, 0, 4, 1, 7]}), ((packed, cell), {})]
    cases.append(((x, cell), {"lengths": [9, 0, 4, 1, 7], "resets": torch.rand(x.shape[:2]) < 0.3}))
    if not module.bidirectional:
        cases.append(
            ((x, module.stream(x)[1].map(torch.Tensor.detach)), {"lengths": [9, 0, 4, 1, 7]})
        )
    for args, kwargs in cases:
        actual, expected = pipeline(*args, **kwargs), module(*args, **kwargs)
        assert {result.device for result in tensors(actual)} == {torch.device(devices[1])}
        assert_close(actual, expected)
        assert_close(
            gradients(actual, [x, cell, *pipeline.parameters()]),
            gradients(expected, [x, cell, *module.parameters()]),
        )


@pytest.mark.parametrize("devices", PIPELINES, ids=str)
def test_a_pipeline_of_replaced_and_hooked_layers(devices):
    class Widener(nn.Module):
        def forward(self, x, hidden):
            return x[..., :4] + hidden, x[-1, :, :4]

    layers = [QRNNLayer(3, 4, True, window=2), Widener(), QRNNLayer(11, 4), QRNNLayer(15, 4)]
    layers[3].linear.register_forward_hook(lambda _, args, gates: 2 * gates)
    module = QRNN(3, 4, layers=layers, dense=True).to(devices[0]).double()
    pipeline = parallel.Pipeline(copy.deepcopy(module), devices, 2)
    x, cell = leaf(6, 5, 3, device=devices[0]), leaf(4, 5, 4, device=devices[0])
    for _ in range(2):
        assert_same_with_gradients(pipeline(x, cell), module(x, cell), [x, cell])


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
q.parallel.DataParallel(module, [0, 1])(torch.ones(3, 4, 4).cuda())
print(*sorted(devices))
"""
    result = run(sys.executable, "-c", program)
    assert result.stdout.split() == ["0", "1"]
    if "two_gpus" in os.environ.get("LD_PRELOAD", ""):
        assert re.search(r"checked [1-9]\d* qrnn launches on cuda:0 and [1-9]", result.stderr)
