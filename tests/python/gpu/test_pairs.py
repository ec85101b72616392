"""QuasiLSTM and QuasiGRU on each of a GPU's paths, and what only the small one does."""

import copy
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
    paths_taken,
    tensors,
)
from models import (
    assert_keeps_its_length,
    assert_turns_by_the_unrounded_bias,
    never_forgetting,
    quasi_state,
)
from torchqrnn_cpp import QuasiGRU, QuasiLSTM

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("path")]


@pytest.fixture(params=["portable", "fused", "small"])
def path(request, monkeypatch):
    monkeypatch.setenv("TORCHQRNN_PATH", request.param)
    return request.param


only_small = pytest.mark.parametrize("path", ["small"], indirect=True)


@pytest.mark.parametrize("form", ["whole", "lengths", "resets", "packed"])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("kind", [QuasiLSTM, QuasiGRU])
def test_pairs_equal_the_loop(path, precision, kind, bidirectional, form):
    draw, like = random.Random(f"{precision} {kind} {bidirectional} {form}"), placement(precision)
    features, units = draw.choice([8, 13, 72]), draw.choice([24, 67, 70, 96, 133, 160])
    steps, batch = draw.choice([(5, 11), (37, 3), (140, 2)])
    first, projection = draw.random() < 0.5, draw.choice([{}, {}, {"proj_size": 9}])
    module = kind(
        features, units, batch_first=first, bidirectional=bidirectional, window=draw.randint(1, 3),
        zoneout=draw.choice([0, 0.2]), carry_history=not bidirectional,
        **(projection if kind is QuasiLSTM else {}), **like,
    ).eval()  # fmt: skip
    x, lengths, resets = draw_batch(draw, form, steps, batch, features, first, like)
    hx, state = quasi_state(module, batch, **like)
    if path == "small" and "history" in state:
        state["history"].requires_grad_(False)
    sources = [x, *(part for part in state.values() if part.requires_grad)]
    if form == "packed":
        actual = call_packed(partial(call, module, precision), x, lengths, hx, batch_first=first)
    else:
        actual = call(module, precision, x, hx, lengths=lengths, resets=resets)
    twin = exact_twin(module)
    expected = reference.drop_in_lstm(twin, x, lengths=lengths, resets=resets, **state)
    # A turn's error adds up over the steps that a cell remembers.
    tolerance = 4 * EPSILON[precision]
    assert_near_with_gradients(actual, expected, sources, (module, twin), tolerance)


@pytest.mark.parametrize("units", [64, 75])
def test_zoneout_in_training_holds_the_pairs_that_were_drawn(path, precision, units):
    like = placement(precision)
    module, x = QuasiLSTM(24, units, zoneout=0.4, **like), leaf(43, 9, 24, **like)
    twin = copy.deepcopy(module).double()
    torch.manual_seed(1)
    with decomposed():
        expected = twin(x.double())
    torch.manual_seed(1)
    actual = call(module, precision, x)
    assert_near_with_gradients(actual, expected, [x], (module, twin), 4 * EPSILON[precision])


def test_a_cell_that_forgets_nothing_keeps_its_length(path):
    torch.backends.cudnn.allow_tf32 = True
    module, x, hx = never_forgetting("cuda")
    assert_keeps_its_length(call(module, "tf32", x, hx)[1][1])


@pytest.mark.parametrize("backward", ["same", "portable"])
@pytest.mark.parametrize("half", ["float16", "bfloat16", "autocast"])
def test_a_half_type_turns_by_the_unrounded_bias(path, half, backward, monkeypatch):
    def run(module, *arguments):
        results = call(module, half, *arguments)
        if backward == "portable":
            monkeypatch.setenv("TORCHQRNN_PATH", backward)
        return results

    assert_turns_by_the_unrounded_bias(run, **placement(half))


def test_pairs_cross_many_tiles_and_repeat_bitwise(path, precision):
    like = placement(precision)
    module, x = QuasiLSTM(8, 36, bidirectional=True, **like), leaf(5000, 2, 8, **like)
    with torch.no_grad():
        for bias in (module.bias_ih_l0, module.bias_ih_l0_reverse):
            bias[36:54] += 3
        for weight in (module.weight_ih_l0, module.weight_ih_l0_reverse):
            weight.copy_(weight.bfloat16())
    twin, sources = copy.deepcopy(module).double(), [x, *module.parameters()]
    with decomposed():
        expected = twin(x.double())
    actual = call(module, precision, x)
    assert_near_with_gradients(actual, expected, [x], (module, twin), 16 * EPSILON[precision])
    first, second = (call(module, precision, x) for _ in range(2))
    assert_equal((first, gradients(first, sources)), (second, gradients(second, sources)))


@only_small
@pytest.mark.parametrize("form", ["whole", "lengths", "resets", "packed"])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", [QuasiLSTM, QuasiGRU])
def test_a_whole_stack_in_one_launch_equals_the_loop(precision, kind, seed, form):
    draw, like = random.Random(f"{precision} {kind} {seed} {form}"), placement(precision)
    features, units = draw.choice([1, 13, 40]), draw.choice([5, 18, 32, 51])
    steps, batch = draw.choice([(1, 37), (7, 41), (17, 9), (45, 5), (131, 2)])
    layers, first = draw.randint(2, 4), draw.random() < 0.5
    projection = draw.choice([0, 0, 3]) if kind is QuasiLSTM else 0
    module = kind(
        features, units, layers, draw.random() < 0.8, first, bidirectional=draw.random() < 0.5,
        window=draw.choice([1, 1, 3]), **({"proj_size": projection} if projection else {}), **like,
    )  # fmt: skip
    x, lengths, resets = draw_batch(draw, form, steps, batch, features, first, like)
    hx, state = quasi_state(module, batch, **like) if module.window == 1 else (None, {})
    if form == "packed":
        actual = call_packed(partial(call, module, precision), x, lengths, hx, batch_first=first)
    else:
        actual = call(module, precision, x, hx, lengths=lengths, resets=resets)
    twin = exact_twin(module)
    expected = reference.drop_in_lstm(twin, x, lengths=lengths, resets=resets, **state)
    tolerance = 4 * layers * EPSILON[precision]
    assert_near_with_gradients(actual, expected, [x, *state.values()], (module, twin), tolerance)


@only_small
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", [QuasiLSTM, QuasiGRU])
def test_dropout_in_one_launch_with_more_jobs_than_blocks(precision, kind, packed):
    draw, like = random.Random(0), placement(precision)
    module = kind(21, 75, 3, dropout=0.3, bidirectional=True, zoneout=0.2, **like)
    x, lengths, _ = draw_batch(draw, "packed" if packed else "whole", 23, 701, 21, False, like)
    twin, sources = copy.deepcopy(module).double(), [x, *module.parameters()]

    def run(layer, x):
        torch.manual_seed(1)
        return call_packed(layer, x, lengths) if packed else layer(x)

    with decomposed():
        expected = run(twin, x.double())
    actual, first, second = (run(partial(call, module, precision), x) for _ in range(3))
    assert_near_with_gradients(actual, expected, [x], (module, twin), 12 * EPSILON[precision])
    assert_equal((first, gradients(first, sources)), (second, gradients(second, sources)))


@only_small
def test_any_one_tensor_or_result_alone_gets_its_gradient():
    like, tolerance = placement("float16"), 8 * EPSILON["float16"]
    module, x = QuasiLSTM(5, 19, 2, bidirectional=True, **like), leaf(21, 3, 5, **like)
    hx, state = quasi_state(module, 3, **like)
    twin, sources = exact_twin(module), [x, *hx, *module.parameters()]
    for index in range(3):
        expected = reference.drop_in_lstm(twin, x, **state)[index]
        actual = tensors(call(module, "float16", x, hx))[index]
        assert_near(gradients(actual, [x, *hx]), gradients(expected, [x, *hx]), tolerance)
    expected = gradients(reference.drop_in_lstm(twin, x, **state), [x, *hx, *twin.parameters()])
    for source, wanted in zip(sources, expected, strict=True):
        assert_near(gradients(call(module, "float16", x, hx), [source]), [wanted], tolerance)


@only_small
@pytest.mark.parametrize("form", ["lengths", "packed"])
def test_the_portable_backward_takes_over_for_a_historys_gradient(precision, form):
    like = placement(precision)
    module = QuasiLSTM(13, 21, 2, window=3, carry_history=True, **like)
    x, lengths, _ = draw_batch(random.Random(0), form, 45, 7, 13, False, like)
    hx, state = quasi_state(module, 7, **like)
    run = partial(call, module, precision)
    actual = call_packed(run, x, lengths, hx) if form == "packed" else run(x, hx, lengths=lengths)
    twin = exact_twin(module)
    expected = reference.drop_in_lstm(twin, x, lengths=lengths, **state)
    with torch.autograd.set_multithreading_enabled(False), on_path("portable"):
        grads = gradients(actual, [x, *hx, *module.parameters()])
    wanted = gradients(expected, [x, *hx, *twin.parameters()])
    assert_near((actual, grads), (expected, wanted), 8 * EPSILON[precision])


@only_small
def test_a_stack_too_deep_for_one_launch_takes_several():
    like = placement("float16")
    module, x = QuasiLSTM(8, 8, 5, bidirectional=True, **like), leaf(9, 2, 8, **like)
    with paths_taken() as passes:
        actual = module(x)
    assert passes == ["small_forward"] * 2 or available("small") == "portable"
    twin = exact_twin(module)
    expected = reference.drop_in_lstm(twin, x)
    assert_near_with_gradients(actual, expected, [x], (module, twin), 20 * EPSILON["float16"])


def test_a_graph_replays_a_training_step():
    like = placement("float16")
    module, x = QuasiLSTM(24, 70, 2, **like), leaf(40, 3, 24, **like)
    lengths = torch.tensor([40, 9, 0]).cuda()

    def step():
        output = module(x, lengths=lengths)[0]
        return output.detach(), torch.autograd.grad(output, [x, *module.parameters()], output)

    with on_the_forced_path():
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    x.detach().normal_()
    lengths.copy_(lengths.flip(0))
    graph.replay()
    assert_equal(results, step())
