"""What a GPU's fast arithmetic can lose without a sign: tokens, small values and precision."""

import copy
import random
import sys

import pytest
import torch
from torch import nn

import reference
from gpu_paths import available, kernels_of, lost_token_probe
from helpers import gradients, leaf, on_path, run
from torchqrnn_cpp import DropInLSTM, QRNNDecoder, QRNNLayer

pytestmark = pytest.mark.cuda

HALVES = [torch.float16, torch.bfloat16]


def relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(
    ("weights", "products"),
    [(half, half) for half in HALVES] + [(torch.float32, own) for own in (*HALVES, "tf32", "ieee")],
    ids=str,
)
def test_every_token_reaches_the_weights_in_any_batch_shape(weights, products):
    torch.backends.cudnn.allow_tf32 = products == "tf32"
    draw, lost = random.Random(0), []
    shapes = [(draw.randint(1, 500), draw.randint(1, 64)) for _ in range(1000)]
    for features, units in [(128, 128), (320, 320), (304, 64)]:
        autocast = products if products in HALVES else None
        loses_a_token = lost_token_probe(features, units, autocast, device="cuda", dtype=weights)
        lost += [(features, *own) for own in [(97, 33), (417, 33), *shapes] if loses_a_token(*own)]
    assert lost == []


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("steps", [97, 417])
def test_the_last_token_reaches_the_weights_under_torch_func(dtype, steps):
    module = DropInLSTM(128, 128, device="cuda", dtype=dtype)
    x = torch.zeros(steps, 33, 128, device="cuda", dtype=dtype)
    x[-1, -1] = 1

    def grad(module, x):
        def loss(weight):
            return torch.func.functional_call(module, {"weight_ih_l0": weight}, x)[0][-1].sum()

        return torch.func.grad(loss)(module.weight_ih_l0.detach())

    assert relative_error(grad(module, x), grad(copy.deepcopy(module).double(), x.double())) < 2**-6


def hooked_layer():
    layer = QRNNLayer(128, 128)
    layer.linear.register_forward_hook(lambda module, args, gates: None)
    return layer


def wrapped_layer():
    layer = QRNNLayer(128, 128)
    layer.linear = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 384, bias=False))
    return layer


@pytest.mark.parametrize("tool", ["half", "autocast", "compiled"])
@pytest.mark.parametrize(
    "build", [hooked_layer, wrapped_layer, lambda: QRNNDecoder(128, 128, 128, window=1)]
)
def test_the_last_token_reaches_a_linear_that_is_called(build, tool):
    dtype = torch.float16 if tool == "half" else torch.float32
    module = build().to("cuda", dtype)
    lengths = (97, 5, 1) if isinstance(module, QRNNDecoder) else (97,)
    inputs = [torch.randn(steps, 33, 128, device="cuda", dtype=dtype) for steps in lengths]
    exact = copy.deepcopy(module).double()
    exact(*(x.double() for x in inputs))[0][-1, -1].sum().backward()
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    with torch.autocast("cuda", torch.float16, tool != "half"):
        output = (compiled if tool == "compiled" else module)(*inputs)[0]
    output[-1, -1].float().sum().backward()
    for got, wanted in zip(module.parameters(), exact.parameters(), strict=True):
        assert relative_error(got.grad, wanted.grad) < 2**-6


@pytest.mark.parametrize(("dtype", "name"), [(torch.float16, "fp16"), (torch.bfloat16, "bf16")])
def test_torchs_switch_against_split_k(dtype, name):
    module = DropInLSTM(64, 64, device="cuda", dtype=dtype)
    x = leaf(512, 64, 64, device="cuda", dtype=dtype)

    def splits():
        return (
            "splitk" in kernels_of(lambda: gradients(module(x)[0], [module.weight_ih_l0])).lower()
        )

    assert splits()
    switch = f"allow_{name}_reduced_precision_reduction"
    setattr(torch.backends.cuda.matmul, switch, (False, False))
    try:
        assert not splits()
    finally:
        setattr(torch.backends.cuda.matmul, switch, True)


@pytest.mark.parametrize(("override", "least", "most"), [("0", 0, 3e-6), ("1", 3e-5, 2e-3)])
def test_nvidias_switch_against_tf32(override, least, most):
    program = """
import torch, torchqrnn_cpp
module, x = torchqrnn_cpp.DropInLSTM(128, 128).cuda(), torch.randn(64, 32, 128).cuda()
actual, expected = module(x)[0], module.double()(x.double())[0]
print(((actual - expected).norm() / expected.norm()).item())
"""
    env = {"NVIDIA_TF32_OVERRIDE": override, "TORCHQRNN_PATH": "fused"}
    assert least < float(run(sys.executable, "-c", program, env=env).stdout) < most


@pytest.mark.parametrize(("path", "steps"), [("portable", 32), ("fused", 32), ("step", 1)])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("gate", ["Z", "O"])
def test_small_gates_keep_their_relative_precision(monkeypatch, gate, dtype, path, steps):
    path = available(path)
    monkeypatch.setenv("TORCHQRNN_PATH", "auto" if path == "step" else path)
    module = DropInLSTM(64, 64, device="cuda", dtype=dtype).requires_grad_(False)
    # Down to where the output would be a denormal.
    small = torch.logspace(-3.5 if dtype == torch.float16 else -9, -0.5, 64)
    z, o = (small, torch.full((64,), 9)) if gate == "Z" else (torch.ones(64), small.logit())
    module.bias_ih_l0.copy_(torch.cat([z, torch.full((64,), -9), o]))
    x = torch.zeros(steps, 2, 64, device="cuda", dtype=dtype)
    expected = reference.drop_in_lstm(module, x)[0]
    with on_path(path):
        actual = reference.exact(module(x)[0])
    torch.testing.assert_close(actual, expected, rtol=torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_wide_window_is_as_precise_as_a_narrow_one(monkeypatch, dtype):
    monkeypatch.setenv("TORCHQRNN_PATH", "portable")

    def errors(window):
        layer = QRNNLayer(1024, 128, window=window, device="cuda", dtype=dtype)
        x, results = leaf(96, 32, 1024, device="cuda", dtype=dtype), []
        for module, given in ((layer, x), (copy.deepcopy(layer).double(), x.double())):
            output = module(given)[0]
            results.append([output, *gradients(output, [given])])
        return [relative_error(*pair) for pair in zip(*results, strict=True)]

    for wide, narrow in zip(errors(18), errors(1), strict=True):
        assert wide < 1.3 * narrow
