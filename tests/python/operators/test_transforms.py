"""torch.func, autocast, checkpointing and the other ways in which PyTorch treats a module."""

import copy
import pickle

import pytest
import torch
from torch import func
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from helpers import TOLERANCES, assert_close, assert_equal, assert_same_with_gradients, gradients
from models import MODELS, Lstm, Stack, example
from torchqrnn_cpp import QRNN, DropInLSTM, QRNNDecoder, QRNNLayer, QRNNState, QuasiGRU, QuasiLSTM

# vmap's slow fallback announces itself with this.
pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")


@pytest.fixture(params=MODELS)
def model(request, device):
    return MODELS[request.param]().to(device)


def total(results):
    return sum(result.sin().sum() for result in results)


def test_per_sample_gradients(model, device):
    parameters = dict(model.named_parameters())
    samples = [example(6, 2, device) for _ in range(3)]

    def loss(values, x, lengths):
        return total(func.functional_call(model, values, (x, lengths)))

    stacked = [torch.stack(parts) for parts in zip(*samples, strict=True)]
    actual = func.vmap(func.grad(loss), (None, 0, 0))(parameters, *stacked)
    for index, sample in enumerate(samples):
        expected = torch.autograd.grad(total(model(*sample)), list(parameters.values()))
        assert_close(func.grad(loss)(parameters, *sample), expected)
        assert_close([grad[index] for grad in actual.values()], expected)


def test_vmap_then_backward(model, device):
    lengths = example(6, 2, device)[1]
    xs = torch.randn(6, 3, 2, 4, device=device, requires_grad=True)
    actual = func.vmap(model, (1, None))(xs, lengths)
    expected = [
        torch.stack(parts) for parts in zip(*[model(x, lengths) for x in xs.unbind(1)], strict=True)
    ]
    assert_same_with_gradients(actual, expected, [xs, *model.parameters()])


def test_vmap_over_one_parameter_alone(model, device):
    sample = example(6, 2, device)
    for name, parameter in model.named_parameters():

        def call(value, name=name):
            return func.functional_call(model, {name: value}, sample)

        values = torch.stack([parameter, parameter / 2]).detach()
        expected = [torch.stack(parts) for parts in zip(*map(call, values), strict=True)]
        assert_close(func.vmap(call)(values), expected)


@pytest.mark.parametrize("kind", [QuasiGRU, QRNN])
def test_a_subclass_in_the_state_alone_without_autograd(device, kind):
    layer = kind(3, 4).to(device)
    with torch.inference_mode():
        x, cells = torch.randn(5, 2, 3, device=device), torch.randn(2, 1, 2, 4, device=device)
        both = layer(x, TwoTensor(*map(torch.clone, cells)))[0]
        assert_close([both.a, both.b], [layer(x, cell)[0] for cell in cells])


def test_jvp_and_hessian(model, device):
    model.double()
    x, lengths = example(4, 2, device, torch.float64)
    tangent, step = torch.randn_like(x), 1e-6
    actual = func.jvp(lambda x: model(x, lengths), (x,), (tangent,))[1]
    ahead, behind = (model(x + sign * step * tangent, lengths) for sign in (1, -1))
    torch.testing.assert_close(
        list(actual), [(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]
    )

    def loss(x):
        return total(model(x, lengths))

    (slope,) = torch.autograd.grad(loss(x), x, create_graph=True)
    assert_close(
        (func.hessian(loss)(x) * tangent).sum((3, 4, 5)), torch.autograd.grad(slope, x, tangent)
    )


def test_gradgradcheck(model, device):
    model.double()
    x, lengths = example(4, 2, device, torch.float64)
    names = [name for name, _ in model.named_parameters()]

    def function(x, *values):
        return func.functional_call(model, dict(zip(names, values, strict=True)), (x, lengths))

    sources = (x, *model.parameters())
    assert torch.autograd.gradcheck(function, sources, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, sources, fast_mode=True)


def assert_near(actual, expected, dtype):
    """Several roundings to half precision lie between the two."""
    for got, wanted in zip(actual, expected, strict=True):
        assert (got - wanted).norm() <= 8 * TOLERANCES[dtype] * wanted.norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_with_a_grad_scaler(model, device, dtype):
    arguments = example(20, 8, device)
    expected = model(*arguments)
    expected_grads = torch.autograd.grad(total(expected), list(model.parameters()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler(device, init_scale=16)
    with torch.autocast(device, dtype):
        actual = model(*arguments)
    scaler.scale(total(actual)).backward()
    scaler.step(optimizer)
    assert_near(actual, expected, dtype)
    assert_near([parameter.grad for parameter in model.parameters()], expected_grads, dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", [QuasiLSTM, DropInLSTM])
def test_autocast_takes_any_mix_of_states(device, kind, dtype):
    qrnn, lstm = QRNN(4, 4, 2, window=2, device=device), kind(4, 4, 2, device=device)
    x, cell = torch.randn(5, 2, 4, device=device), torch.randn(2, 2, 4, device=device)
    for x_dtype in (torch.float32, dtype):
        for state in (cell, cell.to(dtype)):
            with torch.autocast(device, dtype):
                output, c_n = qrnn(x.to(x_dtype), state)
                streamed = qrnn.stream(x.to(x_dtype), QRNNState(state, state))[1]
                _, (h_n, lstm_c_n) = lstm(x.to(x_dtype), (state, state))
            assert output.dtype == dtype
            assert {part.dtype for part in (c_n, h_n, lstm_c_n, *streamed)} == {torch.float32}
            assert_near([output, c_n], qrnn(x, cell), dtype)
            assert_near([h_n, lstm_c_n], lstm(x, (cell, cell))[1], dtype)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        MODELS["forget_mult"],
        lambda: Stack(True, num_layers=2, bidirectional=True, window=2, zoneout=0.5, dropout=0.2),
        lambda: Lstm(num_layers=2, bidirectional=True, zoneout=0.5, dropout=0.2),
        lambda: Lstm(QuasiLSTM, num_layers=2, bidirectional=True, zoneout=0.5, dropout=0.2),
    ],
)
def test_activation_checkpointing(device, build, reentrant):
    model, (x, lengths), results = build().to(device), example(20, 3, device), []
    for function in (model, lambda *given: checkpoint(model, *given, use_reentrant=reentrant)):
        torch.manual_seed(1)
        model.zero_grad()
        total(function(x, lengths)).backward()
        results.append([parameter.grad for parameter in model.parameters()])
    assert_equal(*results)


def test_inference_mode_copies_and_pickles(model, device):
    arguments = example(6, 2, device)
    expected = model(*arguments)
    # Without gradients a call may take another path, and so differ in the last bits.
    with torch.no_grad():
        inferred = model(*arguments)
    assert_close(inferred, expected)
    with torch.inference_mode():
        assert_equal(model(*arguments), inferred)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_equal(other(*arguments), expected)


def test_training_after_a_history_saved_in_inference_mode(device):
    module, x = QRNN(4, 4, window=2, save_prev_x=True, device=device), example(5, 2, device)[0]
    results = []
    for mode in (torch.no_grad, torch.inference_mode):
        module.reset()
        with mode():
            module(x)
        results.append(gradients(module(x), list(module.parameters())))
    assert_equal(*results)


@pytest.mark.parametrize(
    "build",
    [
        lambda: QRNNLayer(4, 4),
        lambda: QRNN(4, 4, 2, bidirectional=True, window=2),
        lambda: QuasiLSTM(4, 5, 2, bidirectional=True, proj_size=3),
        lambda: QuasiGRU(4, 5, 2),
        lambda: DropInLSTM(4, 4, 2, forget_bias=1),
        lambda: DropInLSTM(4, 4, 2, stages=2),
        lambda: QRNNDecoder(4, 4, 6, 2),
    ],
)
def test_built_on_the_meta_device(device, build):
    with torch.device("meta"):
        module = build()
    module.to_empty(device=device)
    torch.manual_seed(1)
    module.reset_parameters()
    torch.manual_seed(1)
    with torch.device(device):
        assert_equal(module.state_dict(), build().state_dict())


def test_shapes_on_the_meta_device(model, device):
    arguments = example(6, 2, device)
    expected = [result.shape for result in model(*arguments)]
    results = model.to("meta")(*(argument.to("meta") for argument in arguments))
    assert [result.shape for result in results] == expected


@pytest.mark.parametrize("name", MODELS)
def test_a_vectorized_jacobian(device, name):
    model, (x, lengths) = MODELS[name]().to(device), example(4, 2, device)
    jacobians = [
        torch.autograd.functional.jacobian(lambda x: model(x, lengths)[0], x, vectorize=vectorize)
        for vectorize in (True, False)
    ]
    assert_close(*jacobians)
