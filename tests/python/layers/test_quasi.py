"""QuasiLSTM and QuasiGRU against a float64 loop, at even and odd widths."""

import random
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import reference
from helpers import (
    DTYPES,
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
from models import (
    assert_keeps_its_length,
    assert_turns_by_the_unrounded_bias,
    never_forgetting,
    quasi_state,
    random_input,
)
from torchqrnn_cpp import QuasiGRU, QuasiLSTM

pytestmark = pytest.mark.filterwarnings("ignore:dropout acts")
each_kind = pytest.mark.parametrize("kind", [QuasiLSTM, QuasiGRU])


def random_call(kind, seed, device):
    """Returns a module, its sources, and functions that call it and the loop."""
    draw = random.Random(seed)
    options = {name: draw.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
    units = draw.choice([2, 3, 7, 8, 37, 70] if kind is QuasiGRU else [1, 4, 7, 36, 39])
    if kind is QuasiLSTM and units > 3:
        options["proj_size"] = draw.choice([0, 2, 3])
    module = kind(
        3, units, draw.randint(1, 2), window=draw.randint(1, 3), zoneout=draw.choice([0, 0.25]),
        dropout=draw.choice([0, 0.5]), device=device, dtype=torch.float64,
        carry_history=not options["bidirectional"] and draw.random() < 0.7, **options,
    )  # fmt: skip
    form, steps = ["whole", "lengths", "resets", "packed"][seed % 4], draw.choice([1, 2, 19])
    lengths = [draw.randint(form == "packed", steps) for _ in range(3)]
    x = random_input(module, steps, [steps] * 3 if form == "whole" else lengths, device)
    lengths = None if form == "whole" else lengths
    resets = torch.rand(x.shape[:2]) < 0.2 if form == "resets" else None
    hx, state = quasi_state(module, 3, device=device) if seed % 5 else (None, {})

    def call():
        if form != "packed":
            return module(x, hx, lengths=lengths, resets=resets)
        return call_packed(module, x, lengths, hx, batch_first=module.batch_first)

    def loop():
        return reference.drop_in_lstm(module, x, lengths=lengths, resets=resets, **state)

    return module, [x, *state.values(), *module.parameters()], call, loop


@pytest.mark.parametrize("seed", range(40))
@each_kind
def test_every_option_equals_the_loop(device, kind, seed):
    module, sources, call, loop = random_call(kind, seed, device)
    module.eval()
    expected = loop()
    wanted = expected, gradients(expected, sources)
    with decomposed():
        composed = call()
    for actual in (call(), composed):
        assert_close((actual, gradients(actual, sources)), wanted)
    with torch.no_grad():
        assert_close(call(), expected)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("seed", range(8))
@each_kind
def test_the_pair_draws_and_differentiates_as_its_decomposition_does(device, kind, seed, order):
    _, sources, call, _ = random_call(kind, seed, device)
    assert_the_pair_equals_its_decomposition(call, sources, order)


@each_kind
def test_derivatives_of_both_modes_and_orders(device, kind):
    module = kind(2, 5, bidirectional=True, device=device, dtype=torch.float64)
    x, resets = leaf(4, 2, 2, device=device), torch.tensor([[0, 0], [0, 1], [0, 0], [1, 0]]).bool()

    def call(x):
        return module(x, resets=resets)[0]

    assert torch.autograd.gradcheck(call, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(call, x, check_fwd_over_rev=True)


@pytest.mark.parametrize("units", [40, 67])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@each_kind
def test_every_dtype(device, kind, dtype, units):
    module = kind(6, units, device=device, dtype=dtype)
    x, exact = leaf(70, 2, 6, device=device, dtype=dtype), kind(6, units, dtype=torch.float64)
    exact.load_state_dict(module.state_dict())
    actual, expected = module(x), reference.drop_in_lstm(exact, x)
    assert {result.dtype for result in tensors(actual)} == {dtype}
    # A half type rounds the gates and the cells, and then the results.
    tolerance = 1e-12 if dtype == torch.float64 else max(2 * torch.finfo(dtype).eps, 1e-5)
    pairs = zip(
        [*tensors(actual), *gradients(actual, [x, *module.parameters()])],
        [*expected, *gradients(expected, [x, *exact.parameters()])],
        strict=True,
    )
    for got, wanted in pairs:
        assert (reference.exact(got) - wanted.cpu()).norm() <= tolerance * wanted.norm().cpu()


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("window", [1, 3])
@each_kind
def test_step_by_step_equals_the_whole(device, kind, window, batch):
    module = kind(4, 7, 2, window=window, carry_history=window > 1, device=device).double()
    x, state, outputs = leaf(9, *batch, 4, device=device), None, []
    for step in x.split(1):
        output, state = module(step, state)
        outputs.append(output)
    assert_same_with_gradients((torch.cat(outputs), state), module(x), [x, *module.parameters()])


@pytest.mark.parametrize("lengths", [None, [700, 3, 1500, 1, 431]], ids=str)
@each_kind
def test_long_cpu_inference_in_pieces_equals_training(kind, lengths):
    module = kind(3, 1539, bidirectional=True, **({"proj_size": 7} if kind is QuasiLSTM else {}))
    x = (
        torch.randn(561, 5, 3)
        if lengths is None
        else pack_sequence([torch.randn(n, 3) for n in lengths], False)
    )
    hx = quasi_state(module, 5, dtype=torch.float32)[0]
    with torch.no_grad():
        actual = module(x, hx)
    assert_close(actual, module(x, hx))


@pytest.mark.parametrize(("kind", "theirs"), [(QuasiLSTM, nn.LSTM), (QuasiGRU, nn.GRU)])
def test_it_looks_like_torchs_layer(kind, theirs):
    ours, torchs = (own(3, 6, 2, True, True, 0.1, True) for own in (kind, theirs))
    x = torch.randn(2, 5, 3)
    for given in (x, x[0], pack_sequence([x[0], x[1, :2]])):
        shapes = [[part.shape for part in tensors(own(given))] for own in (ours, torchs)]
        assert shapes[0] == shapes[1]
    assert list(dict(ours.named_parameters())) == list(dict(torchs.named_parameters()))
    assert all(0.3 < own.abs().max() <= 6**-0.5 for own in ours.parameters() if own.dim() == 2)
    assert repr(ours) == f"Quasi{torchs!r}"


def test_a_grus_state_is_its_last_output():
    output, h = QuasiGRU(3, 7, 2)(torch.randn(5, 2, 3))
    assert_equal(h[-1], output[-1])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@each_kind
def test_huge_inputs_give_finite_gradients(device, kind, dtype):
    module = kind(4, 10, 2, device=device, dtype=dtype)
    x = (1e4 * torch.randn(20, 3, 4).sign()).to(device, dtype).requires_grad_()
    with decomposed():
        composed = module(x)
    for results in (module(x), composed):
        assert all(grad.isfinite().all() for grad in gradients(results, [x, *module.parameters()]))


def test_a_cell_that_forgets_nothing_keeps_its_length(device):
    module, x, hx = never_forgetting(device)
    with torch.no_grad():
        with decomposed():
            assert_keeps_its_length(module(x, hx)[1][1])
        assert_keeps_its_length(module(x, hx)[1][1])


@pytest.mark.parametrize("form", [nullcontext, decomposed])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_half_type_turns_by_the_unrounded_bias(device, dtype, autocast, form):
    def run(module, *arguments):
        with torch.autocast(torch.device(device).type, dtype, autocast), form():
            return module(*arguments)

    assert_turns_by_the_unrounded_bias(
        run, device=device, dtype=torch.float32 if autocast else dtype
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_padding_and_zoneout_hold_a_pair_exactly(device, dtype):
    module = QuasiLSTM(3, 9, zoneout=1, device=device, dtype=dtype)
    x, hx = (
        leaf(40, 3, 3, device=device, dtype=dtype),
        quasi_state(module, 3, device=device, dtype=dtype)[0],
    )
    for training in (True, False):
        assert_equal(module.train(training)(x, hx)[1], hx)
    module.zoneout = 0
    states = [module(x[:steps], hx, lengths=[5, 0, 5])[1] for steps in (5, 40)]
    assert_close(*states)
    assert_equal([part[:, 1] for part in states[1]], [part[:, 1] for part in hx])


def test_each_stage_has_a_zoneout_mask_for_each_pair(device):
    module = QuasiLSTM(3, 7, proj_size=5, zoneout=0.4, device=device, dtype=torch.float64)
    x = leaf(9, 1, 3, device=device)
    torch.manual_seed(1)
    masks = [x.new_empty(9, n, dtype=torch.bool).bernoulli_(0.6).cpu() for n in (4, 3)]
    torch.manual_seed(1)
    first, second, *biases = map(reference.exact, module.parameters())
    expected = reference.quasi(
        reference.exact(x[:, 0]), first, second, sum(biases), None, None, False,
        lambda t: [mask[t] for mask in masks],
    )[0]  # fmt: skip
    assert_same_with_gradients(module(x)[0][:, 0], expected, [x, *module.parameters()])


X = torch.ones(5, 2, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: QuasiGRU(3, 1), ValueError, "hidden_size must be at least 2"),
        (lambda: QuasiGRU(3, 4, proj_size=2), TypeError, "proj_size"),
        (lambda: QuasiLSTM(3, 4, proj_size=2.5), TypeError, "proj_size must be an integer"),
        (lambda: QuasiLSTM(3, 4, carry_history="False"), TypeError, "carry_history must be True"),
        (lambda: QuasiLSTM(3, 4, stages=2), TypeError, "stages"),
        (lambda: QuasiLSTM(3, 4, zoneout=2), ValueError, "zoneout must be a probability"),
        (lambda: QuasiLSTM(3, 4)(X, torch.ones(1, 2, 4)), TypeError,
         r"hx must be a tuple \(h, c\)"),
        (lambda: QuasiGRU(3, 4)(X, (X, X)), TypeError, "hx must be a tensor, got tuple"),
        (lambda: QuasiGRU(3, 4)(X, torch.ones(1, 2, 2)), RuntimeError,
         r"hx must have shape \[1, 2, 4\]"),
        (lambda: QuasiGRU(4, 4)(X), RuntimeError, "input must have 4 features"),
        (lambda: QuasiGRU(3, 4)(X.double()), ValueError, "input must have the weights' dtype"),
    ],
)  # fmt: skip
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
