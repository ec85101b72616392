"""The operator pair is one autograd node, which must do all that its decomposition would."""

import copy

import pytest
import torch

import reference
from helpers import (
    assert_close,
    assert_equal,
    assert_the_pair_equals_its_decomposition,
    gradients,
    leaf,
)
from torchqrnn_cpp import QRNN, DropInLSTM, QRNNState


def random_qrnn(device, **options):
    like = {"device": device, "dtype": torch.float64}
    return QRNN(5, 7, 3, window=[2, 1, 3], zoneout=0.2, dropout=0.3, **options, **like)


def test_all_layers_and_directions_share_a_node(device):
    module = DropInLSTM(4, 6, 3, dropout=0.2, bidirectional=True, window=2, device=device)
    output, (h, c) = module(leaf(9, 2, 4, device=device, dtype=torch.float32))
    assert output.grad_fn is h.grad_fn is c.grad_fn
    assert [node.name() for node, _ in output.grad_fn.next_functions] == [
        "torch::autograd::AccumulateGrad"
    ] * 13


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_it_draws_and_differentiates_as_its_decomposition_does(device, bidirectional, order):
    module, x = random_qrnn(device, bidirectional=bidirectional), leaf(11, 3, 5, device=device)
    state = [leaf(3 + 3 * bidirectional, 3, 7, device=device), leaf(3, 3, 14, device=device)]
    sources = [x, *state[: 2 - bidirectional], *module.parameters()]
    given = state[0] if bidirectional else QRNNState(*state)
    assert_the_pair_equals_its_decomposition(
        lambda: module(x, given, lengths=[11, 4, 0]), sources, order
    )


def test_a_gradient_penalty_under_autocast_reaches_the_float32_parameters(device):
    module = QRNN(5, 7, 2, window=2, bidirectional=True, device=device)
    x = leaf(11, 3, 5, device=device, dtype=torch.float32)

    def penalty(output):
        (slope,) = torch.autograd.grad(output.float().square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(module.parameters()))

    with torch.autocast(device, torch.bfloat16):
        output = module(x)[0]
    for got, wanted in zip(penalty(output), penalty(module(x)[0]), strict=True):
        assert got.dtype == torch.float32
        assert (got - wanted).norm() <= 4 * 2**-7 * wanted.norm()


def test_any_one_tensor_alone_gets_its_gradient(device):
    module, x = random_qrnn(device, input_gate=True).eval(), leaf(11, 3, 5, device=device)
    state = QRNNState(leaf(3, 3, 7, device=device), leaf(3, 3, 14, device=device))
    sources = [x, *state, *module.parameters()]
    expected = gradients(reference.qrnn(module, x, *state), sources)
    for source, wanted in zip(sources, expected, strict=True):
        assert_close(gradients(module(x, state), [source]), wanted)
    for source, wanted in zip(sources, expected, strict=True):
        for other in sources:
            other.requires_grad_(other is source)
        assert_close(gradients(module(x, state), [source]), wanted)


@pytest.mark.parametrize("case", ["window", "lengths", "autocast", "frozen"])
def test_a_residual_may_overwrite_an_input_that_no_product_reads(device, case):
    module = DropInLSTM(8, 8, window=1 + (case == "window"), device=device)
    module.requires_grad_(case != "frozen")
    source, results = leaf(6, 2, 8, device=device, dtype=torch.float32), []
    for add in (torch.Tensor.add, torch.Tensor.add_):
        x = source * 1
        with torch.autocast(device, torch.bfloat16, case == "autocast"):
            output = module(x, lengths=[6, 5] if case == "lengths" else None)[0]
        results.append(
            gradients(
                add(x, output), [source, *(p for p in module.parameters() if p.requires_grad)]
            )
        )
    assert_equal(*results)


def test_saved_tensors_may_come_back_anywhere(device):
    def misaligned(tensor):
        return tensor.new_empty(2 * tensor.numel() + 1)[1::2].view(tensor.shape).copy_(tensor)

    module = QRNN(8, 8, 2, window=2, zoneout=0.1, dropout=0.1, device=device, dtype=torch.bfloat16)
    x, results = leaf(40, 3, 8, device=device, dtype=torch.bfloat16), []
    for unpack in (torch.clone, misaligned):
        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, unpack):
            results.append(gradients(module(x), [x, *module.parameters()]))
    assert_equal(*results)


def test_compiled_autograd_runs_its_backward(device):
    eager, x = QRNN(5, 7, 2, window=2, device=device), torch.randn(6, 2, 5, device=device)
    compiled = copy.deepcopy(eager)
    eager(x)[0].sum().backward()
    loss = compiled(x)[0].sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    assert_close(*([parameter.grad for parameter in m.parameters()] for m in (compiled, eager)))
