"""The CPU's GEMM and its fused layer. test_forget_mult.py runs them on each instruction set."""

import copy
import random

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import reference
from helpers import assert_close, assert_equal, gradients, leaf, on_path, with_nan_padding
from torchqrnn_cpp import QRNN, DropInLSTM, QRNNState, QuasiGRU, QuasiLSTM

product = torch.ops.torchqrnn._linear


@pytest.fixture(params=[1, 3], ids="{} threads".format)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def integers(lines, terms, layout="rows"):
    """A part of a larger matrix, so that a read beyond it shows."""
    sizes = (terms, lines) if layout == "columns" else (lines, terms)
    step = 2 if layout == "gaps" else 1
    own = torch.full((sizes[0] + 2, step * sizes[1] + 5), torch.nan)[1:-1, 3:-2:step]
    own.copy_(torch.randint(-8, 9, sizes))
    return own.T if layout == "columns" else own


def test_sums_of_integers_are_exact(threads):
    draw = random.Random(0).choice
    for rows in (1, 2, 3, 4, 5, 8, 9, 17, 47, 49, 127, 193, 700):
        for terms in (1, 7, 67, 515, 1030):
            columns = draw([1, 3, 17, 50, 201, 401])
            layouts = [draw(["rows", "rows", "rows", "columns", "columns", "gaps"]) for _ in "lr"]
            left, right = integers(rows, terms, layouts[0]), integers(columns, terms, layouts[1])
            bias = draw([None, integers(1, columns, draw(["rows", "gaps"]))[0]])
            expected = left.double() @ right.double().T + (0 if bias is None else bias)
            assert_equal(product(left, right, bias), expected.float())


def test_int8_sums_are_exact(threads):
    draw = random.Random(0).choice
    for rows in (1, 2, 3, 5, 33, 70):
        for terms in (2, 15, 32, 67, 515):
            columns = draw([1, 3, 4, 17, 1001])
            # With these ends, a token's steps are 1.
            left = torch.randint(-27, 101, (rows, terms)).float()
            left[:, 0], left[:, -1] = -27, 100
            right = torch.randint(-128, 128, (columns, terms))
            left[0, 1:], right[0] = 100, -128
            scales, bias = 2.0 ** torch.randint(-2, 1, (columns,)), integers(1, columns)[0]
            coefficients = torch.stack([scales, right.sum(1), bias])
            actual = torch.ops.torchqrnn._int8_linear(left, right.to(torch.int8), coefficients)
            assert_equal(actual, (left.double() @ right.double().T * scales + bias).float())


def test_training_adds_a_second_stage_to_its_gates(threads):
    module = QuasiLSTM(130, 130, bidirectional=True)
    exact, x = copy.deepcopy(module).double(), leaf(30, 47, 130, dtype=torch.float32)
    actual, expected = module(x)[0], exact(x.double())[0]
    assert_close(actual, expected)
    assert_close(
        gradients(actual, [x, *module.parameters()]), gradients(expected, [x, *exact.parameters()])
    )


#: Blocks have 192 tokens for each thread that shares them. These batches end on a block's edge,
#: have empty sequences there, share out evenly among threads, or have one sequence too long to. The
#: last ones have whole sequences.
LENGTHS = [
    [1], [0, 0], [192, 0, 192, 5], [0, 191, 2, 0], [70, 69, 71], [600, 3, 1], [1] * 30 + [2] * 85,
    [230], [45] * 7, [2] * 195,
]  # fmt: skip


@pytest.mark.parametrize("lengths", LENGTHS, ids=lambda lengths: str(lengths[:4]))
@pytest.mark.parametrize("kind", [QuasiLSTM, QuasiGRU, DropInLSTM, QRNN])
def test_the_fused_layer_equals_the_loop(monkeypatch, kind, lengths, threads):
    monkeypatch.setenv("TORCHQRNN_PATH", "fused")
    draw = random.Random(f"{kind.__name__}{lengths}{torch.get_num_threads()}").choice
    units, window, both_ways = draw([2, 7, 35]), draw([1, 2, 3]), draw([False, False, True])
    options = {"batch_first": draw([False, True]), "zoneout": draw([0, 0.25]), "window": window}
    if kind is QRNN:
        options |= draw([{"output_gate": False}, {}, {"input_gate": True}])
    else:
        options["carry_history"] = not both_ways
    dtype = draw([torch.float32, torch.float32, torch.float32, torch.float64])
    module = kind(5, units, bidirectional=both_ways, dtype=dtype, **options).eval()

    steps, batch = max(*lengths, 1), len(lengths)
    x = with_nan_padding(torch.randn(steps, batch, 5, dtype=dtype), lengths)
    resets = draw([None, None, torch.rand(steps, batch) < 0.1])
    if module.batch_first:
        x, resets = x.transpose(0, 1), None if resets is None else resets.T
    h, c = torch.randn(2, 1 + both_ways, batch, units, dtype=dtype)
    history = None if both_ways else torch.randn(1, batch, 5 * (window - 1), dtype=dtype)
    if kind is QRNN:
        state = c if both_ways else QRNNState(c, history)
        expected = reference.qrnn(module, x, c, history, lengths, resets)[: 3 - both_ways]
    else:
        state = (*([c] if kind is QuasiGRU else [h, c]), *([] if both_ways else [history]))
        state = state[0] if len(state) == 1 else state
        expected = reference.drop_in_lstm(module, x, c, lengths, resets, h, history)

    with torch.no_grad(), on_path("fused_cpu"):
        given = None if min(lengths) == steps else lengths
        assert_close(module(x, state, lengths=given, resets=resets), expected)
        if resets is None and min(lengths) > 0:
            packed = pack_padded_sequence(x, lengths, module.batch_first, enforce_sorted=False)
            output, last = module(packed, state)
            assert_close((pad_packed_sequence(output, module.batch_first)[0], last), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("batch", [1, 6])
def test_threads_share_wide_blocks(monkeypatch, batch, dtype, threads):
    monkeypatch.setenv("TORCHQRNN_PATH", "fused")
    module = QRNN(260, 131, window=2, dtype=dtype)
    x = torch.randn(1200 // batch, batch, 260, dtype=dtype)
    with torch.no_grad(), on_path("fused_cpu"):
        assert_close(module(x), reference.qrnn(module, x)[:2])
