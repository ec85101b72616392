"""Where DropInLSTM goes beyond nn.LSTM, or cannot follow it."""

import random

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import reference
from helpers import (
    assert_close,
    assert_equal,
    assert_same_with_gradients,
    call_packed,
    gradients,
    leaf,
)
from torchqrnn_cpp import QRNN, DropInLSTM


@pytest.mark.parametrize("seed", range(24))
def test_every_option_at_once(device, seed):
    draw = random.Random(seed)
    dtype = draw.choice([torch.float32, torch.float64])
    options = {name: draw.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
    options.update(
        carry_history=False,
        proj_size=draw.choice([0, 3]),
        window=draw.randint(1, 3),
        zoneout=draw.choice([0, 0.25]),
    )
    module = DropInLSTM(3, 4, draw.randint(1, 2), device=device, dtype=dtype, **options).eval()
    like = {"device": device, "dtype": dtype}
    x = leaf(*((3, 18) if module.batch_first else (18, 3)), 3, **like)
    rows = module.num_layers * (1 + module.bidirectional)
    h, c = leaf(rows, 3, module.proj_size or 4, **like), leaf(rows, 3, 4, **like)
    lengths = [draw.randint(1, 18) for _ in range(3)] if seed % 2 else None
    if lengths:
        actual = call_packed(module, x, lengths, (h, c), batch_first=module.batch_first)
    else:
        actual = module(x, (h, c))
    expected = reference.drop_in_lstm(module, x, c, lengths)
    assert_same_with_gradients(actual, expected, [x, h, c, *module.parameters()])


@pytest.mark.parametrize("batch", [(), (2,)])
def test_carry_history(device, batch):
    module = DropInLSTM(3, 4, 2, window=3, carry_history=True).to(device).double()
    x = leaf(7, *batch, 3, device=device)
    outputs, state = [], None
    for piece in x.split([0, 2, 1, 0, 4]):
        output, state = module(piece, state)
        outputs.append(output)
    assert state[2].shape == (2, *batch, 8)
    assert_same_with_gradients((torch.cat(outputs), state), module(x), [x, *module.parameters()])
    assert all(part.is_contiguous() and part.detach_() is part for part in state)


def test_no_steps_return_the_state(device):
    state = (leaf(2, 3, 2, device=device), leaf(2, 3, 4, device=device))
    module = DropInLSTM(3, 4, 2, proj_size=2).to(device).double()
    output, new_state = module(leaf(0, 3, 3, device=device), state)
    assert output.shape == (0, 3, 2)
    assert_equal(new_state, state)


def test_h_0_gets_a_zero_gradient_and_one_warning():
    module, x = DropInLSTM(3, 4), torch.randn(5, 2, 3)
    h, c = torch.full((1, 2, 4), torch.nan, requires_grad=True), torch.zeros(1, 2, 4)
    with pytest.warns(UserWarning, match="pass that as c_0") as caught:
        outputs = [module(x, (h, c))[0] for _ in range(2)]
    assert [warning.filename for warning in caught] == [__file__]
    assert_equal(outputs[0], module(x)[0])
    outputs[0].sum().backward()
    assert_equal(h.grad, c)


def test_a_history_of_none_stands_for_zeros():
    module, x = DropInLSTM(3, 4, window=2, carry_history=True), torch.randn(5, 2, 3)
    h, c, history = module(x)[1]
    assert_equal(module(x, (h, c, None)), module(x, (h, c, torch.zeros_like(history))))


def test_a_warning_points_at_the_caller_through_hooks():
    module, zeros = DropInLSTM(3, 4), torch.zeros(1, 2, 4)
    module.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="ignores h_0") as caught:
        module(torch.randn(5, 2, 3), (zeros.clone().requires_grad_(), zeros))
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("state", [torch.ones(2, 2, 4), (torch.ones(2, 2, 4),) * 3])
def test_a_state_that_is_no_pair(state):
    with pytest.raises(TypeError, match=r"\(h, c\)"):
        DropInLSTM(3, 4, 2)(torch.ones(5, 2, 3), state)


@pytest.mark.parametrize("name", ["weight_hh_l0", "bias_hh_l1_reverse"])
def test_recurrent_weights_say_what_to_change(name):
    module = DropInLSTM(3, 4)
    assert not isinstance(module, nn.LSTM)
    with pytest.raises(AttributeError, match=name.replace("hh", "ih")):
        getattr(module, name)
    with pytest.raises(AttributeError, match="no hidden-to-hidden"):
        setattr(module, name, nn.Parameter(torch.ones(1)))


@pytest.mark.parametrize("strict", [False, True])
def test_lstm_weights_are_refused(strict):
    checkpoint = nn.Sequential(nn.LSTM(3, 4)).state_dict()
    with pytest.raises(RuntimeError, match="must be retrained"):
        nn.Sequential(DropInLSTM(3, 4)).load_state_dict(checkpoint, strict)


def test_forget_bias():
    bias = DropInLSTM(3, 100, bidirectional=True, forget_bias=3).bias_ih_l0_reverse
    assert bias.view(3, 100).round().unique(dim=1).tolist() == [[0], [3], [0]]


@pytest.mark.cuda
@pytest.mark.parametrize("matmul", ["ieee", "tf32"])
@pytest.mark.parametrize("rnn", ["ieee", "tf32"])
def test_each_module_follows_its_own_tf32_switch(monkeypatch, rnn, matmul):
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", rnn)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", matmul)
    for kind, precision in [(DropInLSTM, rnn), (QRNN, matmul)]:
        results, module, x = [], kind(128, 128).cuda(), torch.randn(64, 32, 128, device="cuda")
        for dtype in (torch.float32, torch.float64):
            source = x.to(dtype).requires_grad_()
            output = module.to(dtype)(source)[0]
            results.append([output, *gradients(output, [source, next(module.parameters())])])
        for actual, exact in zip(*results, strict=True):
            error = (actual - exact).norm() / exact.norm()
            assert 3e-5 < error < 2e-3 if precision == "tf32" else error < 3e-6
    assert torch.backends.cuda.matmul.fp32_precision == matmul


@pytest.mark.parametrize("rows", [0, 1, 2, 700])
@pytest.mark.parametrize("sizes", [(1, 1), (5, 3), (16, 24)])
def test_the_product_takes_any_layout(device, rows, sizes):
    like = {"device": device, "dtype": torch.float32}
    sources = leaf(rows, sizes[0] + 1, **like), leaf(*sizes, **like), leaf(sizes[1] + 1, **like)
    arguments = sources[0][:, 1:], sources[1].T, sources[2][1:]
    actual = torch.ops.torchqrnn._linear(*arguments)
    expected = nn.functional.linear(*map(reference.exact, arguments))
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(result.sum(), sources) for result in (actual, expected)))


@pytest.mark.parametrize(
    "derive",
    [
        parametrizations.weight_norm,
        nn.utils.weight_norm,
        lambda module, name: prune.identity(module, name),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_resetting_derived_weights_starts_them_as_plain_ones(derive):
    module = DropInLSTM(3, 16, forget_bias=5)
    for name in ("weight_ih_l0", "bias_ih_l0"):
        derive(module, name)
    module.reset_parameters()
    # The hooks derive a weight at each call.
    module(torch.ones(5, 2, 3))
    means = torch.tensor([0.0, 5, 0]).repeat_interleave(16)
    assert (module.bias_ih_l0 - means).abs().max() <= 0.25
    assert 0.11 < module.weight_ih_l0.std() < 0.18
