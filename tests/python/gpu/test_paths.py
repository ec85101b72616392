"""Each way that a GPU runs a layer, against float64, at sizes that are no multiple of a tile."""

import copy
import itertools
import random
from functools import partial

import pytest
import torch

import reference
from gpu_paths import (
    EPSILON,
    assert_near,
    assert_near_with_gradients,
    available,
    call,
    draw_batch,
    exact_twin,
    kernels_of,
    on_the_forced_path,
    placement,
)
from helpers import (
    assert_equal,
    call_packed,
    decomposed,
    gradients,
    leaf,
    on_path,
    tensors,
    with_nan_padding,
)
from torchqrnn_cpp import QRNN, DropInLSTM, QRNNLayer, QRNNState, QuasiGRU, QuasiLSTM

pytestmark = pytest.mark.cuda

POOLINGS = {"f": {"output_gate": False}, "fo": {}, "ifo": {"input_gate": True}}
DIRECTIONS = [{}, {"reverse": True}, {"bidirectional": True}]


def remember_long(module):
    """So that a cell must cross many tiles."""
    with torch.no_grad():
        for layer in module.all_layers():
            layer.linear.bias[layer.hidden_size : 2 * layer.hidden_size] -= torch.linspace(
                0, 5, layer.hidden_size
            ).cuda()
    return module


@pytest.mark.parametrize("form", ["whole", "lengths", "resets", "packed"])
@pytest.mark.parametrize("pooling", POOLINGS)
def test_a_random_stack_equals_the_loop(path, precision, pooling, form):
    draw = random.Random(f"{precision} {pooling} {form}")
    features, units = draw.choice([8, 13, 72, 150]), draw.choice([24, 67, 72, 130])
    steps, batch = draw.choice([(5, 19), (37, 7), (150, 3), (300, 2)])
    layers, window, like = draw.randint(1, 2), draw.randint(1, 3), placement(precision)
    module = QRNN(
        features, units, layers, window=window, **draw.choice(DIRECTIONS),
        batch_first=draw.random() < 0.5, zoneout=draw.choice([0, 0.2]), **POOLINGS[pooling], **like,
    )  # fmt: skip
    remember_long(module).eval()
    first = module.batch_first
    lengths = resets = None
    x = leaf(*((batch, steps) if first else (steps, batch)), features, **like)
    if form != "whole":
        lengths = [steps] + [draw.randint(form == "packed", steps) for _ in range(batch - 1)]
        lengths[-1] = 0 if form == "lengths" else lengths[-1]
        with_nan_padding(x, lengths, first)
    if form == "resets":
        resets = torch.rand(x.shape[:2]) < 0.03
    state = [leaf(len(module.all_layers()), batch, units, **like)]
    if not module.bidirectional:
        widest = max(layer.input_size for layer in module.layers) * (window - 1)
        state.append(leaf(layers, batch, widest, **like))
    given = state[0] if module.bidirectional else QRNNState(*state)

    if form == "packed":
        output, last = call_packed(
            partial(call, module, precision), x, lengths, given, batch_first=first
        )
    else:
        output, last = call(module, precision, x, given, lengths=lengths, resets=resets)
    actual = [output, *tensors(last)]
    twin = exact_twin(module)
    expected = reference.qrnn(twin, x, *state, lengths=lengths, resets=resets)[: len(actual)]
    assert_near_with_gradients(
        actual, expected, [x, *state], (module, twin), layers * EPSILON[precision]
    )


@pytest.mark.parametrize("form", ["whole", "lengths", "packed"])
def test_an_lstms_last_outputs_and_their_gradients(path, precision, form):
    like = placement(precision)
    module = DropInLSTM(20, 70, bias=form != "lengths", bidirectional=True, **like)
    x, lengths = leaf(45, 5, 20, **like), None if form == "whole" else [45, 33, 32, 16, 1]
    if form == "packed":
        output, state = call_packed(
            partial(call, module, precision), x, lengths, enforce_sorted=True
        )
    else:
        output, state = call(module, precision, x, lengths=lengths)
    twin = exact_twin(module)
    expected = reference.drop_in_lstm(twin, x, lengths=lengths)
    assert_near_with_gradients((output, state), expected, [x], (module, twin), EPSILON[precision])
    state = call(module, precision, x, lengths=lengths)[1]
    expected = reference.drop_in_lstm(twin, x, lengths=lengths)
    assert_near_with_gradients(state[0], expected[1], [x], (module, twin), EPSILON[precision])


@pytest.mark.parametrize("form", ["whole", "lengths", "resets", "packed"])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_two_stages_equal_the_loop(path, precision, bidirectional, form):
    draw, like = random.Random(f"{precision} {bidirectional} {form}"), placement(precision)
    features, units = draw.choice([8, 13, 72]), draw.choice([24, 67, 70, 136])
    steps, batch = draw.choice([(5, 19), (37, 7), (150, 3)])
    window, first = draw.randint(1, 3), draw.random() < 0.5
    module = DropInLSTM(
        features, units, batch_first=first, bidirectional=bidirectional,
        proj_size=draw.choice([0, 0, 9]), stages=2, window=window, zoneout=draw.choice([0, 0.2]),
        carry_history=not bidirectional, **like,
    ).eval()  # fmt: skip
    x, lengths, resets = draw_batch(draw, form, steps, batch, features, first, like)
    sizes = [module.proj_size or units, units, (window - 1) * features][: 3 - bidirectional]
    h, c, *history = state = [leaf(1 + bidirectional, batch, size, **like) for size in sizes]
    if form == "packed":
        output, last = call_packed(
            partial(call, module, precision), x, lengths, state, batch_first=first
        )
    else:
        output, last = call(module, precision, x, state, lengths=lengths, resets=resets)
    twin = exact_twin(module)
    expected = reference.drop_in_lstm(twin, x, c, lengths, resets, h, *history)
    assert_near_with_gradients(
        (output, last), expected, [x, *state], (module, twin), EPSILON[precision]
    )


@pytest.mark.parametrize("kind", [partial(DropInLSTM, stages=2), QuasiLSTM])
@pytest.mark.parametrize(
    ("steps", "batch", "units"), [(53, 44, 530), (17, 12, 1030), (41, 51, 516)]
)
def test_two_large_stages_with_shifts_and_transposes(path, precision, kind, steps, batch, units):
    like = placement(precision)
    module, x = (
        kind(5, units, bidirectional=True, **like),
        leaf(steps, batch, 5, **like),
    )
    twin = copy.deepcopy(module).double()
    with decomposed():
        expected = twin(x.double())
    assert_near_with_gradients(
        call(module, precision, x),
        expected,
        [x],
        (module, twin),
        EPSILON[precision] * (4 if kind is QuasiLSTM else 1),
    )


@pytest.mark.parametrize("form", ["lengths", "resets", "packed"])
@pytest.mark.parametrize("kind", ["dense", "projection"])
def test_reversed_layers_that_get_a_node_each(path, kind, form):
    like, lengths = placement("float16"), [45, 33, 32, 16, 1]
    if kind == "dense":
        module, loop = QRNN(20, 70, 2, bidirectional=True, dense=True, **like), reference.qrnn
    else:
        module = DropInLSTM(20, 70, 2, bidirectional=True, proj_size=9, **like)
        loop = reference.drop_in_lstm
    x, resets = leaf(45, 5, 20, **like), torch.rand(45, 5) < 0.1 if form == "resets" else None
    if form == "packed":
        output, state = call_packed(
            partial(call, module, "float16"), x, lengths, enforce_sorted=True
        )
    else:
        output, state = call(
            module, "float16", x, lengths=torch.tensor(lengths).cuda(), resets=resets
        )
    actual, twin = tensors((output, state)), exact_twin(module)
    expected = loop(twin, x, lengths=lengths, resets=resets)[: len(actual)]
    assert_near_with_gradients(actual, expected, [x], (module, twin), 2 * EPSILON["float16"])


def whole_rows(layer, x, scale=None):
    """One QRNNLayer, all sequences at once."""
    x, weight = reference.exact(x), reference.exact(layer.linear.weight)
    x = x.flip(0) if layer.reverse else x
    taps = [torch.cat([x[:lag] * 0, x[: len(x) - lag]]) for lag in range(layer.window)]
    gates = torch.cat(taps, 2) @ weight.T + reference.exact(layer.linear.bias)
    cell, count = x.new_zeros(1, x.size(1), layer.hidden_size), len(weight) // layer.hidden_size
    return reference.pool(
        gates.flip(0) if layer.reverse else gates, count, cell, torch.full((x.size(1),), len(x)),
        torch.ones(len(x)) if scale is None else scale, layer.reverse, False,
    )[:2]  # fmt: skip


@pytest.mark.parametrize("pooling", POOLINGS)
def test_zoneout_in_training_stops_the_units_that_were_drawn(path, precision, pooling):
    like = placement(precision)
    layer = QRNNLayer(24, 75, zoneout=0.4, reverse=pooling == "fo", **POOLINGS[pooling], **like)
    x = leaf(43, 9, 24, **like)
    torch.manual_seed(1)
    mask = torch.empty(43, 9, 75, dtype=torch.bool, device="cuda").bernoulli_(0.6)
    torch.manual_seed(1)
    assert_near_with_gradients(
        call(layer, precision, x),
        whole_rows(layer, x, mask),
        [x],
        (layer, layer),
        EPSILON[precision],
    )


@pytest.mark.parametrize(
    ("steps", "batch", "features", "units", "window", "reverse"),
    [(53, 44, 301, 270, 2, False), (21, 36, 1030, 168, 3, True), (67, 75, 68, 1100, 1, False)],
)
def test_large_products_with_shifts_transposes_and_more_jobs_than_blocks(
    path, precision, steps, batch, features, units, window, reverse
):
    like = placement(precision)
    layer = QRNNLayer(features, units, window=window, reverse=reverse, **like)
    x = leaf(steps, batch, features, **like)
    sources = [x, *layer.parameters()]
    assert_near_with_gradients(
        call(layer, precision, x), whole_rows(layer, x), [x], (layer, layer), EPSILON[precision]
    )
    first, second = (call(layer, precision, x) for _ in range(2))
    assert_equal((first, gradients(first, sources)), (second, gradients(second, sources)))


def test_a_long_bfloat16_run_with_a_tiny_forget_gate_does_not_drift(path):
    steps, layer = 100_000, QRNNLayer(8, 8, output_gate=False, **placement("bfloat16"))
    with torch.no_grad():
        layer.linear.weight.zero_()
        layer.linear.bias.copy_(torch.cat([torch.ones(8), torch.linspace(-12, -8.5, 8)]))
        output = call(layer, "bfloat16", layer.linear.weight.new_ones(steps, 1, 8))[0]
    z, f = reference.exact(layer.linear.bias).chunk(2)
    expected = z.tanh() * (1 - (1 - f.sigmoid()) ** torch.arange(1, steps + 1)[:, None, None])
    torch.testing.assert_close(reference.exact(output), expected, rtol=2**-7, atol=0)


@pytest.mark.parametrize(
    ("kind", "path"),
    [*itertools.product([DropInLSTM, QuasiLSTM], ["portable", "fused"]), (QuasiLSTM, "small")],
    indirect=["path"],
)
def test_a_nan_stays_in_its_piece_and_its_sequence(path, kind):
    module = kind(16, 70, bidirectional=True, window=2, **placement("bfloat16"))
    x, resets = torch.randn(400, 3, 16).cuda().bfloat16(), torch.zeros(400, 3, dtype=torch.bool)
    resets[[37, 290], 1] = True
    clean = call(module, "bfloat16", x, resets=resets)[0]
    x[150, 1] = torch.nan
    output = call(module, "bfloat16", x, resets=resets)[0]
    assert output[37:290, 1].isnan().any(1).all()
    output[37:290, 1] = clean[37:290, 1]
    assert_equal(output, clean)


@pytest.mark.parametrize("path", ["portable", "fused", "small"], indirect=True)
def test_calls_on_two_streams_finish_with_the_same_bits(path):
    layer = (QuasiLSTM if path == "small" else QRNNLayer)(64, 512, **placement("bfloat16"))
    x = leaf(6000, 8, 64, **placement("bfloat16"))

    def work():
        output = layer(x)[0]
        return output, torch.autograd.grad(output, x, output)

    with on_the_forced_path():
        expected, results = work(), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream(), torch.cuda.Stream(priority=-1)] * 4:
        with torch.cuda.stream(stream):
            results.append(work())
    torch.cuda.synchronize()
    assert_equal(results, [expected] * len(results))


def test_more_than_2_to_the_31_gates(path):
    like = placement("bfloat16")
    layer = QRNNLayer(16, 4104, output_gate=False, **like)
    x = leaf(4100, 64, 16, **like)
    output = call(layer, "bfloat16", x)[0]
    assert 2 * output.numel() > 2**31
    actual = output[:, -1:], torch.autograd.grad(output, x, output)[0][:, -1:]
    expected = whole_rows(layer, x[:, -1:])[0]
    grad = torch.autograd.grad(expected, x, expected)[0][:, -1:]
    assert_near(actual, (expected, grad), EPSILON["bfloat16"])
    del output, actual
    torch.cuda.empty_cache()


def test_a_graph_replays_either_path(path):
    layer = QRNNLayer(24, 70, window=2, **placement("float16")).requires_grad_(False)
    x, lengths = torch.randn(200, 3, 24).cuda().half(), torch.tensor([200, 9, 0]).cuda()
    call(layer, "float16", x, lengths=lengths)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = layer(x, lengths=lengths)
    x.normal_()
    lengths.copy_(lengths.flip(0))
    graph.replay()
    assert_equal(results, layer(x, lengths=lengths))


@pytest.mark.parametrize("pooling", POOLINGS)
def test_single_steps_equal_the_loop(precision, pooling):
    like = placement(precision)
    module = QRNN(37, 50, 2, window=[3, 2], zoneout=0.1, **POOLINGS[pooling], **like).eval()
    x, state, outputs = torch.randn(6, 3, 37, **like), None, []
    with torch.no_grad():
        for step in x.split(1):
            output, state = call(module.stream, precision, step, state)
            outputs.append(output)
        assert_near((torch.cat(outputs), state), reference.qrnn(module, x), 2 * EPSILON[precision])


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize(
    "kind",
    [partial(DropInLSTM, proj_size=21, stages=2), partial(QuasiLSTM, proj_size=21), QuasiGRU],
)
def test_single_steps_of_two_stages_equal_the_loop(precision, kind, window):
    like = placement(precision)
    module = kind(37, 50, 2, window=window, carry_history=True, **like)
    x, state, outputs = torch.randn(6, 3, 37, **like), None, []
    with torch.no_grad():
        for step in x.split(1):
            output, state = call(module, precision, step, state)
            outputs.append(output)
        expected = reference.drop_in_lstm(module, x)
        assert_near((torch.cat(outputs), state), expected, 2 * EPSILON[precision])


@pytest.mark.parametrize("kind", [QRNN, QuasiGRU])
def test_a_single_step_drops_what_its_decomposition_does(kind):
    module = kind(13, 21, 3, dropout=0.4, bidirectional=True, device="cuda").double()
    x, results = torch.randn(1, 5, 13).cuda().double(), []
    for taken in (on_path("step"), decomposed()):
        torch.manual_seed(1)
        with torch.no_grad(), taken:
            results.append(module(x))
    assert_near(*results, 1e-12)


def test_the_plan_and_the_switch_choose_the_kernels(monkeypatch):
    module = DropInLSTM(128, 128, **placement("bfloat16"))
    exact = copy.deepcopy(module).float()
    many = leaf(64, 256, 128, **placement("bfloat16"))
    has_fused = torch.cuda.get_device_capability() == (9, 0)

    def launched(layer, x, path="auto"):
        monkeypatch.setenv("TORCHQRNN_PATH", path)
        with torch.no_grad():
            return kernels_of(lambda: layer(x))

    assert ("fused_layer" in launched(module, many)) == has_fused
    assert "scan_forward" in launched(module, many, "portable")
    assert "scan_forward" in launched(exact, many.float(), "fused")
    assert "scan_forward" in launched(module, many.new_ones(200_000, 1, 128))
    quasi = QuasiLSTM(128, 128, 3, **placement("bfloat16"))
    assert available("small") + "_forward" in launched(quasi, many[:30, :16]).replace(
        "scan", "portable"
    )
    assert "small_forward" not in launched(quasi, many.new_ones(2000, 256, 128))
    assert "::step<" in launched(module, many[:1, :2])
    with pytest.raises(
        ValueError, match="TORCHQRNN_PATH must be auto, portable, fused or small, got 'on'"
    ):
        launched(module, many, "on")
