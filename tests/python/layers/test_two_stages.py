"""DropInLSTM(stages=2): against the float64 loop, and under programs written for an LSTM."""

import random

import pytest
import torch
from torch import nn

import reference
from helpers import (
    assert_close,
    assert_equal,
    assert_same_with_gradients,
    assert_the_pair_equals_its_decomposition,
    call_packed,
    decomposed,
    gradients,
    leaf,
    tensors,
)
from models import random_input
from torchqrnn_cpp import DropInLSTM

pytestmark = pytest.mark.filterwarnings("ignore:dropout acts")


def two_stages(*sizes, device="cpu", dtype=torch.float64, **options):
    return DropInLSTM(*sizes, stages=2, device=device, dtype=dtype, **options)


def random_call(seed, device):
    """Returns a module, its sources, and functions that call it and the loop."""
    draw = random.Random(seed)
    options = {name: draw.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
    module = two_stages(
        3, draw.choice([4, 7]), draw.randint(1, 2), device=device, proj_size=draw.choice([0, 3]),
        window=draw.randint(1, 3), zoneout=draw.choice([0, 0.25]), dropout=draw.choice([0, 0.5]),
        carry_history=not options["bidirectional"] and draw.random() < 0.7, **options,
    )  # fmt: skip
    form, steps = ["whole", "lengths", "resets", "packed"][seed % 4], draw.choice([1, 2, 19])
    lengths = [draw.randint(form == "packed", steps) for _ in range(3)]
    x = random_input(module, steps, [steps] * 3 if form == "whole" else lengths, device)
    lengths = None if form == "whole" else lengths
    resets = torch.rand(x.shape[:2]) < 0.2 if form == "resets" else None
    rows, outputs = len(module.all_weights), module.proj_size or module.hidden_size
    sizes = [outputs, module.hidden_size]
    if module.carry_history:
        sizes.append((module.window - 1) * max([3, outputs][: module.num_layers]))
    state = [leaf(rows, 3, size, device=device) for size in sizes] if seed % 5 else []

    def call():
        if form != "packed":
            return module(x, state or None, lengths=lengths, resets=resets)
        return call_packed(module, x, lengths, state or None, batch_first=module.batch_first)

    def loop():
        h, c, history = [*state, None, None, None][:3]
        return reference.drop_in_lstm(module, x, c, lengths, resets, h, history)

    return module, [x, *state, *module.parameters()], call, loop


@pytest.mark.parametrize("seed", range(48))
def test_every_option_equals_the_loop(device, seed):
    module, sources, call, loop = random_call(seed, device)
    module.eval()
    assert_same_with_gradients(call(), loop(), sources)
    with decomposed():
        results = call()
    assert_same_with_gradients(results, loop(), sources)
    with torch.no_grad():
        assert_close(call(), loop())


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("seed", range(8))
def test_the_pair_draws_and_differentiates_as_its_decomposition_does(device, seed, order):
    _, sources, call, _ = random_call(seed, device)
    assert_the_pair_equals_its_decomposition(call, sources, order)


def test_any_one_tensor_alone_gets_its_gradient(device):
    module, x = two_stages(3, 5, 2, device=device), leaf(7, 2, 3, device=device)
    h, c = (leaf(2, 2, 5, device=device) for _ in range(2))
    sources = [x, h, c, *module.parameters()]
    expected = gradients(reference.drop_in_lstm(module, x, c, h=h), sources)
    for source, wanted in zip(sources, expected, strict=True):
        for other in sources:
            other.requires_grad_(other is source)
        assert_close(gradients(module(x, (h, c)), [source]), wanted)


def test_each_stage_has_its_own_zoneout_mask(device):
    module, x = (
        two_stages(3, 5, proj_size=2, zoneout=0.4, device=device),
        leaf(9, 1, 3, device=device),
    )
    torch.manual_seed(1)
    masks = [x.new_empty(9, n, dtype=torch.bool).bernoulli_(0.6).cpu() for n in (5, 2)]
    torch.manual_seed(1)
    weight_ih, weight_hh, *biases = map(reference.exact, module.parameters())
    expected = reference.two_stages(
        reference.exact(x[:, 0]), weight_ih, weight_hh, sum(biases), None, None, False,
        lambda t: [mask[t] for mask in masks],
    )  # fmt: skip
    assert_same_with_gradients(module(x)[0][:, 0], expected[0], [x, *module.parameters()])


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("window", [1, 3])
def test_one_step_at_a_time_equals_the_whole_sequence(device, window, batch, recwarn):
    module = two_stages(3, 5, 2, window=window, carry_history=window > 1, device=device)
    x = leaf(6, *batch, 3, device=device)
    h, c = (leaf(2, *batch, 5, device=device) for _ in range(2))
    first = (h, c) if window == 1 else (h, c, None)
    outputs, state = [], first
    for step in x.split([1, 1, 0, 1, 1, 1, 1]):
        output, state = module(step, state)
        outputs.append(output)
    sources = [x, h, c, *module.parameters()]
    assert_same_with_gradients((torch.cat(outputs), state), module(x, first), sources)
    assert gradients(module(x, (h, c.detach(), *first[2:]))[0], [h])[0][-1].ne(0).all()
    assert not recwarn


def test_a_reset_keeps_a_nan_in_either_cell_from_the_next_piece(device):
    module, x = two_stages(3, 5, device=device), leaf(8, 2, 3, device=device).detach()
    resets = torch.zeros(8, 2, dtype=torch.bool)
    resets[0, 0] = resets[4, 1] = True
    output = module(x, tuple(x.new_full((2, 1, 2, 5), torch.nan)), resets=resets)[0]
    assert_close((output[:, 0], output[4:, 1]), (module(x[:, 0])[0], module(x[4:, 1])[0]))
    assert output[:4, 1].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision(device, dtype):
    module = two_stages(5, 6, bidirectional=True, device=device, dtype=dtype)
    x, (h, c) = leaf(30, 3, 5, device=device, dtype=dtype), torch.randn(2, 2, 3, 6, device=device)
    actual = module(x, (h, c))
    assert [part.dtype for part in tensors(actual)] == [dtype, torch.float32, torch.float32]
    assert_same_with_gradients(actual, reference.drop_in_lstm(module, x, c, h=h), [x], dtype)


@pytest.mark.parametrize("proj_size", [0, 3])
def test_the_parameters_have_the_lstms_names_and_start(proj_size):
    module, outputs = (
        two_stages(5, 100, 2, proj_size=proj_size, window=2, forget_bias=1),
        proj_size or 100,
    )
    assert list(module.state_dict()) == list(nn.LSTM(5, 100, 2).state_dict())
    rows = 200 + 2 * outputs
    shapes = [(rows, 2 * outputs), (2 * outputs, 200), (rows,), (rows,)]
    assert [weight.shape for weight in module.all_weights[1]] == shapes
    with torch.no_grad():
        for bias in (module.bias_ih_l0, module.bias_ih_l1):
            bias[100:200] -= torch.linspace(-2, 4, 100)
    assert all(0.09 < parameter.abs().max() <= 0.1 + 1e-6 for parameter in module.parameters())


def test_weight_drop_on_the_recurrent_weight(device):
    module, x = two_stages(3, 4, device=device), leaf(5, 2, 3, device=device)
    twin = two_stages(3, 4, device=device)
    twin.load_state_dict(module.state_dict())
    raw = module._parameters.pop("weight_hh_l0")
    module.register_parameter("weight_hh_l0_raw", raw)
    module.weight_hh_l0 = nn.functional.dropout(raw, 0.5)
    kept = module.weight_hh_l0 != 0
    twin.weight_hh_l0.data.copy_(module.weight_hh_l0)
    actual, expected = module(x), reference.drop_in_lstm(twin, x)
    assert_close(actual, expected)
    assert_close(gradients(actual, [raw]), 2 * kept * gradients(expected, [twin.weight_hh_l0])[0])


def test_an_lstms_initialisation_loop(device):
    module = two_stages(3, 8, 2, bidirectional=True, device=device).requires_grad_(False)
    for name, parameter in module.named_parameters():
        n = len(parameter)
        if "weight_hh" in name:
            nn.init.orthogonal_(parameter)
        elif "weight_ih" in name:
            for gate in parameter.chunk(4):
                nn.init.xavier_uniform_(gate)
        else:
            parameter.zero_()
            parameter[n // 4 : n // 2] = 30
    x, (h, c) = leaf(5, 2, 3, device=device), leaf(2, 4, 2, 8, device=device)
    assert_close(module(x, (h, c))[1][1], c)


@pytest.mark.parametrize(
    ("stored", "stages", "message"),
    [
        (lambda: nn.LSTM(3, 4), 2, "must be retrained"),
        (lambda: nn.LSTM(3, 8, proj_size=4), 2, "must be retrained"),
        (
            lambda: nn.utils.parametrizations.weight_norm(nn.LSTM(3, 4), "weight_hh_l0"),
            2,
            "must be retrained",
        ),
        (lambda: DropInLSTM(3, 4), 2, "with stages=1, and this one has stages=2"),
        (lambda: DropInLSTM(3, 4, stages=2), 1, "with stages=2, and this one has stages=1"),
    ],
)
def test_another_kind_of_checkpoint_is_refused_before_anything_is_copied(stored, stages, message):
    model = nn.Sequential(DropInLSTM(3, 4, stages=stages))
    before = [parameter.clone() for parameter in model.parameters()]
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(nn.Sequential(stored()).state_dict(), strict=False)
    assert_equal(list(model.parameters()), before)


@pytest.mark.parametrize(
    ("name", "shape"), [("weight_hh_l0", (16, 4)), ("weight_hh_l0", (8,)), ("bias_hh_l0", (1,))]
)
def test_a_misshapen_recurrent_parameter_is_named(name, shape):
    module = two_stages(3, 4)
    setattr(module, name, nn.Parameter(torch.ones(shape, dtype=torch.float64)))
    with pytest.raises(RuntimeError, match=f"{name[:-3]} must have shape"):
        module(leaf(5, 2, 3))
