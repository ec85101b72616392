"""The CPU's float32 products, through either library."""

import copy
import random

import pytest
import torch

from helpers import assert_close, assert_equal, gradients, leaf
from torchqrnn_cpp import QuasiLSTM

product = torch.ops.torchqrnn._linear


@pytest.fixture(params=["blas", "onednn"])
def library(request, monkeypatch):
    monkeypatch.setenv("TORCHQRNN_ONEDNN", str(int(request.param == "onednn")))
    return request.param


def integers(lines, terms, transposed=False):
    """A part of a larger matrix, so that a read beyond it shows."""
    sizes = (terms, lines) if transposed else (lines, terms)
    own = torch.full((sizes[0] + 2, sizes[1] + 5), torch.nan)[1:-1, 3:-2]
    own.copy_(torch.randint(-8, 9, sizes))
    return own.T if transposed else own


def test_sums_of_integers_are_exact(library):
    draw = random.Random(0).choice
    for rows in (1, 31, 127, 128, 129, 1023, 1500, 4096 + 4096 + 300):
        left, right = (integers(lines, 300, draw([False, False, True])) for lines in (rows, 500))
        bias = draw([None, integers(1, 500)[0]])
        expected = left.double() @ right.double().T + (0 if bias is None else bias)
        assert_equal(product(left, right, bias), expected.float())


def test_a_second_stage_adds_to_its_gates(library):
    module = QuasiLSTM(130, 130, bidirectional=True)
    exact, x = copy.deepcopy(module).double(), leaf(30, 47, 130, dtype=torch.float32)
    actual, expected = module(x)[0], exact(x.double())[0]
    assert_close(actual, expected)
    assert_close(
        gradients(actual, [x, *module.parameters()]), gradients(expected, [x, *exact.parameters()])
    )


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs x86")
def test_onednn_meets_few_shapes_however_many_lengths_there_are(library):
    weight, x = torch.randn(512, 512), torch.randn(400, 512)
    with torch.profiler.profile(record_shapes=True) as profile:
        for rows in range(1, 400, 7):
            product(x[:rows], weight, None)
    events = [event for event in profile.events() if event.name == "mkldnn::_linear_pointwise"]
    rows = {event.input_shapes[0][0] for event in events}
    assert rows == ({64, 128, 256} if library == "onednn" else set())
