"""What the fused path's backward does by itself: the weights' gradients, and its saved gates."""

import copy
import random
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_map_only

from gpu_paths import (
    EPSILON,
    assert_near,
    assert_near_with_gradients,
    available,
    call,
    draw_batch,
    kernels_of,
    lost_token_probe,
    placement,
)
from helpers import assert_equal, call_packed, decomposed, gradients, leaf, on_path
from models import quasi_state
from torchqrnn_cpp import DropInLSTM, QuasiGRU, QuasiLSTM

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def fused(monkeypatch):
    monkeypatch.setenv("TORCHQRNN_PATH", "fused")


def assert_launches(work, is_launched):
    if available("fused") == "fused":
        kernels = kernels_of(work)
        assert {name: name in kernels for name in is_launched} == is_launched


@pytest.mark.parametrize("form", ["whole", "lengths", "resets", "packed"])
@pytest.mark.parametrize(
    ("kind", "steps", "batch", "features", "units", "is_split"),
    [
        (QuasiLSTM, 131, 29, 77, 151, True),
        (QuasiGRU, 99, 41, 141, 270, True),
        (QuasiLSTM, 9, 11, 1301, 645, False),
        (DropInLSTM, 131, 29, 77, 151, True),
    ],
)
def test_weight_gradients_over_several_tiles(
    precision, kind, steps, batch, features, units, is_split, form
):
    draw, like = random.Random(f"{precision} {kind} {units} {form}"), placement(precision)
    first, both_ways = draw.random() < 0.5, draw.random() < 0.5
    module = kind(
        features, units, batch_first=first, bidirectional=both_ways, window=draw.randint(1, 3),
        carry_history=not both_ways, **like,
    )  # fmt: skip
    x, lengths, resets = draw_batch(draw, form, steps, batch, features, first, like)
    hx = None if kind is DropInLSTM else quasi_state(module, batch, **like)[0]

    def run(layer, dtype=None):
        given = tree_map_only(torch.Tensor, lambda t: t.to(dtype), (x, hx))
        if form == "packed":
            return call_packed(layer, given[0], lengths, given[1], batch_first=first)[0]
        return layer(*given, lengths=lengths, resets=resets)[0]

    twin, weights = copy.deepcopy(module).double(), list(module.parameters())
    with decomposed():
        expected = run(twin, torch.float64)
    actual, again, third, fourth = (run(partial(call, module, precision)) for _ in range(4))
    tolerance = EPSILON[precision] * (1 if kind is DropInLSTM else 4)
    assert_near_with_gradients(actual, expected, [x], (module, twin), tolerance)
    assert_equal(gradients(again, weights), gradients(third, weights))
    assert_launches(
        partial(gradients, fourth, weights), {"weight_grads": True, "add_splits": is_split}
    )


@pytest.mark.parametrize("form", ["whole", "lengths", "resets", "packed"])
@pytest.mark.parametrize(
    ("kind", "units", "window", "both_ways"),
    [(QuasiLSTM, 1551, 2, False), (QuasiGRU, 3102, 1, True)],
)
def test_the_portable_path_borrows_the_kernel_for_padded_weights(
    precision, kind, units, window, both_ways, form, monkeypatch
):
    """A forced path never borrows, so these sizes are ones at which the planner chooses it."""
    monkeypatch.setenv("TORCHQRNN_PATH", "auto")
    draw, like = random.Random(form), placement(precision)
    module = kind(1301, units, window=window, bidirectional=both_ways, **like)
    x, lengths, resets = draw_batch(draw, form, 45, 29, 1301, False, like)

    def run(layer, given):
        if form == "packed":
            return call_packed(layer, given, lengths, None, batch_first=False)[0]
        return layer(given, lengths=lengths, resets=resets)[0]

    twin, sources = copy.deepcopy(module).double(), [x, *module.parameters()]
    with decomposed():
        expected = gradients(run(twin, x.double()), [x, *twin.parameters()])
    with torch.autocast("cuda", torch.bfloat16, precision == "autocast"), on_path("portable"):
        actual, again = run(module, x), run(module, x)
    assert_near(gradients(actual, sources), expected, 4 * EPSILON[precision])
    assert_launches(
        partial(gradients, again, sources), {"weight_grads": True, "fused_scan_backward": False}
    )


@pytest.mark.parametrize("kind", [QuasiLSTM, QuasiGRU])
def test_any_one_tensor_alone_gets_its_gradient(precision, kind):
    like = placement(precision)
    module, x = kind(5, 38, bidirectional=True, **like), leaf(21, 3, 5, **like)
    twin = copy.deepcopy(module).double()
    with decomposed():
        expected = gradients(twin(x.double())[0], [x, *twin.parameters()])
    for source, wanted in zip([x, *module.parameters()], expected, strict=True):
        actual = gradients(call(module, precision, x)[0], [source])
        assert_near(actual, [wanted], 4 * EPSILON[precision])


def test_every_token_reaches_the_weights_in_any_batch_shape(precision):
    draw, autocast = random.Random(0), torch.bfloat16 if precision == "autocast" else None
    loses_a_token = lost_token_probe(67, 45, autocast, **placement(precision))
    assert_launches(partial(loses_a_token, 97, 33), {"weight_grads": True})
    shapes = [(draw.randint(1, 500), draw.randint(1, 64)) for _ in range(500)]
    assert [shape for shape in shapes if loses_a_token(*shape)] == []


@pytest.mark.parametrize("precision", ["tf32", "bfloat16"], indirect=True)
@pytest.mark.parametrize("kind", [DropInLSTM, QuasiLSTM])
def test_products_and_biases_beyond_the_range_of_the_saved_gates(precision, kind):
    like = placement(precision)
    module, x = kind(8, 24, **like), leaf(40, 5, 8, **like)
    with torch.no_grad():
        # With few digits the products are exact, so that no huge gate can change its sign.
        x[::7] *= 2**30
        for tensor in (x, module.weight_ih_l0):
            tensor.copy_(tensor.bfloat16())
        module.bias_ih_l0[[0, 1, 2, 25, 26]] = torch.tensor(
            [torch.inf, -1e38, 3e4, torch.inf, -torch.inf], **like
        )
    twin = copy.deepcopy(module).double()
    with decomposed():
        expected = twin(x.double())[0]
    actual = call(module, precision, x)[0]
    assert_near(
        gradients(actual, [x, module.bias_ih_l0]),
        gradients(expected, [x, twin.bias_ih_l0]),
        4 * EPSILON[precision],
    )


@pytest.mark.parametrize("precision", ["tf32", "bfloat16"], indirect=True)
def test_small_products_keep_their_digits_in_the_saved_gates(precision):
    like = placement(precision)
    module, x = DropInLSTM(8, 24, bias=False, **like), 4e-6 * torch.randn(40, 5, 8, **like)
    twin = copy.deepcopy(module).double()
    with decomposed():
        (expected,) = gradients(twin(x.double())[0], [twin.weight_ih_l0])
    (actual,) = gradients(call(module, precision, x)[0], [module.weight_ih_l0])
    # The gradients of F and O are as small as Z is, so each gate is held to its own size.
    assert_near(actual.chunk(3), expected.chunk(3), 2 * EPSILON[precision])
