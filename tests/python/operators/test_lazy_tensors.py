"""Tensors whose memory does not hold their values, and gradients that must not share memory."""

import itertools
from contextlib import nullcontext

import pytest
import torch

from helpers import assert_close, decomposed, gradients, tensors
from models import MODELS, example
from torchqrnn_cpp import QRNN, DropInLSTM, QRNNState, QuasiGRU, QuasiLSTM


def with_pending_negation(tensor):
    """The same values, as the imaginary part of a conjugate holds them."""
    lazy = torch.complex(tensor, -tensor).conj().imag
    assert lazy.is_neg()
    return lazy


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_gradients_that_are_negated_or_have_no_memory(name, compiles, device):
    model, (x, lengths) = MODELS[name]().to(device), example(7, 3, device)
    torch.compiler.reset()
    call = torch.compile(model, backend="aot_eager") if compiles else model
    sources = [x, *model.parameters()]

    def grads(prepare):
        torch.manual_seed(1)
        results = [result for result in tensors(call(x, lengths)) if result.requires_grad]
        given = [prepare(torch.randn_like(result)) for result in results]
        return torch.autograd.grad(results, sources, given, materialize_grads=True)

    assert_close(grads(with_pending_negation), grads(lambda grad: grad))
    # Torch's own sum of such zeros has other strides than a compiled graph expects.
    if not compiles:
        zeros = grads(lambda grad: torch._efficientzerotensor(grad.shape, device=grad.device))
        assert not any(grad.any() for grad in zeros)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_loss_through_a_conjugate_or_a_sign(compiles, device):
    layer, x = QuasiLSTM(4, 6, device=device), torch.randn(8, 5, 4, device=device)
    real, target = (
        torch.randn(8, 5, 6).to(device),
        torch.randn(8, 5, 6, dtype=torch.cfloat).to(device),
    )

    torch.compiler.reset()
    layer = torch.compile(layer, backend="aot_eager", disable=not compiles)

    def grad(mask):
        return torch.autograd.grad((mask * target).real.sum(), layer.weight_ih_l0)

    assert_close(
        grad(torch.complex(real, layer(x)[0]).conj()), grad(torch.complex(real, -layer(x)[0]))
    )
    assert not torch.autograd.grad(layer(x)[0].sgn().sum(), layer.weight_ih_l0)[0].any()


@pytest.mark.parametrize("kind", [QuasiLSTM, QuasiGRU, DropInLSTM, QRNN])
@pytest.mark.parametrize("steps", [1, 7])
def test_inputs_states_and_weights_that_are_negated(kind, steps, device):
    options = {} if kind is QRNN else {"carry_history": True}
    module = kind(4, 4, 2, window=2, device=device, **options)
    x = torch.randn(steps, 3, 4, device=device, requires_grad=True)
    with torch.no_grad():
        state = module(x, QRNNState() if kind is QRNN else None)[1]
    named = {"x": x, **dict(enumerate(state)), **dict(module.named_parameters())}
    sources = [tensor.requires_grad_() for tensor in named.values()]

    def call(given):
        parts = [given[index] for index in range(len(state))]
        weights = {name: given[name] for name, _ in module.named_parameters()}
        arguments = given["x"], QRNNState(*parts) if kind is QRNN else tuple(parts)
        return torch.func.functional_call(module, weights, arguments)

    expected = call(named)
    expected_grads = gradients(expected, sources)
    for name, tensor in named.items():
        given = named | {name: with_pending_negation(tensor)}
        actual = call(given)
        assert_close((actual, gradients(actual, sources)), (expected, expected_grads))
        with torch.inference_mode():
            assert_close(call(given), expected)


def assert_are_separate(grads):
    """Writes to each in turn, as clipping or scaling does."""
    before = [grad.clone() for grad in grads]
    for grad in grads:
        grad.detach().mul_(2)
    assert_close(grads, [2 * grad for grad in before])


@pytest.mark.parametrize("route", ["kernels", "composed", "second order", "torch.func"])
@pytest.mark.parametrize("steps", [5, 300])
def test_each_parameter_gets_a_gradient_of_its_own(route, steps, device):
    torch.backends.cudnn.allow_tf32 = True
    kinds = [QuasiLSTM, QuasiGRU, lambda *sizes, **own: DropInLSTM(*sizes, stages=2, **own)]
    for kind, bidirectional in itertools.product(kinds, (False, True)):
        module = kind(8, 8, 2, bidirectional=bidirectional, device=device)
        weights, x = dict(module.named_parameters()), torch.randn(steps, 3, 8, device=device)

        def loss(weights, module=module, x=x):
            return torch.func.functional_call(module, weights, x)[0].sum()

        with decomposed() if route == "composed" else nullcontext():
            if route == "torch.func":
                grads = list(torch.func.grad(loss)(weights).values())
            else:
                grads = torch.autograd.grad(
                    loss(weights), list(weights.values()), create_graph=route == "second order"
                )
        assert_are_separate(grads)
