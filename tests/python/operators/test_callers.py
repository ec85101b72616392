"""Whoever calls a layer gets the operator pair's kernels, as the profiler shows."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import reference
from gpu_paths import available
from helpers import assert_close, assert_equal, decomposed, gradients, leaf, on_path, paths_taken
from shipping import needs_torchscript
from torchqrnn_cpp import QRNN, DropInLSTM, QRNNDecoder, QRNNLayer, QuasiGRU, QuasiLSTM

pytestmark = pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")


@pytest.fixture(
    params=[("cpu", "portable")]
    + [
        pytest.param(("cuda", path), marks=pytest.mark.cuda)
        for path in ("portable", "fused", "small")
    ],
    ids="-".join,
)
def place(request, monkeypatch):
    """Options for tensors and modules, and the path that they must take."""
    device, path = request.param
    monkeypatch.setenv("TORCHQRNN_PATH", path)
    torch.compiler.reset()
    path = available(path) if device == "cuda" else path
    return {"device": device, "dtype": torch.float32 if device == "cpu" else torch.float16}, path


class AnyMode(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **kwargs or {})


class Holder(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


def under(mode):
    def wrap(module, x):
        def call(x):
            with mode():
                return module(x)

        return call

    return wrap


def exported(module, x):
    free = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    return torch.export.export(module, (x,), dynamic_shapes=(free,))


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(file).module()


CALLERS = {
    "compile": lambda module, x: torch.compile(module, backend="aot_eager", fullgraph=True),
    "dynamic": lambda module, x: torch.compile(module, backend="aot_eager", dynamic=True),
    "export": lambda module, x: exported(module, x).module(),
    "lowered": lambda module, x: reloaded(exported(module, x).run_decompositions()),
    "script": lambda module, x: torch.jit.script(Holder(module)),
    "trace": lambda module, x: torch.jit.trace(module, x, check_trace=False),
    "any mode": under(AnyMode),
}
MODULES = {
    "QRNN": lambda **like: QRNN(13, 21, 2, window=2, **like),
    "two stages": lambda **like: DropInLSTM(13, 21, 2, bidirectional=True, stages=2, **like),
    "QuasiLSTM": lambda **like: QuasiLSTM(13, 21, 2, bidirectional=True, **like),
    "QuasiGRU": lambda **like: QuasiGRU(13, 21, 2, window=2, **like),
}


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize(
    "caller",
    [
        pytest.param(name, marks=[needs_torchscript] * (name in ("script", "trace")))
        for name in CALLERS
    ],
)
def test_each_caller_gets_the_eager_kernels_and_bits(place, caller, name):
    like, path = place
    path = "portable" if path == "small" and not name.startswith("Quasi") else path
    launches = 1 if path == "small" else 2
    module, x = MODULES[name](**like), leaf(37, 5, 13, **like)
    called = CALLERS[caller](module, x)
    own = list((called if caller == "lowered" else module).parameters())
    with torch.no_grad():
        called(x)
        with on_path(path):
            assert_equal(called(x), module(x))
    gradients(called(x), [x])
    with paths_taken() as passes:
        results = called(x)
        grads = gradients(results, [x, *own])
    assert passes == [f"{path}_forward"] * launches + [f"{path}_backward"] * launches
    expected = module(x)
    assert_equal(results, expected)
    assert_close(grads, gradients(expected, [x, *module.parameters()]))


@pytest.mark.cuda
@pytest.mark.parametrize("switched", ["before forward", "before backward"])
@pytest.mark.parametrize(
    ("kind", "path"), [(DropInLSTM, "fused"), (QuasiLSTM, "fused"), (QuasiLSTM, "small")]
)
def test_a_compiled_graph_is_right_after_tf32_is_switched_off(monkeypatch, kind, path, switched):
    monkeypatch.setenv("TORCHQRNN_PATH", path)
    torch.compiler.reset()
    module = kind(13, 21, 2, window=2, device="cuda")
    x = leaf(37, 5, 13, device="cuda", dtype=torch.float32)
    compiled, sources = torch.compile(module, backend="aot_eager"), [x, *module.parameters()]
    torch.backends.cudnn.allow_tf32 = True
    gradients(compiled(x), sources)
    torch.backends.cudnn.allow_tf32 = switched == "before backward"
    results = compiled(x)
    torch.backends.cudnn.allow_tf32 = False
    with on_path("portable"):
        grads = gradients(results, sources)
    precision = torch.float32 if switched == "before forward" else torch.float16
    assert_close(grads, gradients(reference.drop_in_lstm(module, x), sources), precision)


DERIVATIONS = {
    "weight norm": parametrizations.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "old weight norm": nn.utils.weight_norm,
    "old spectral norm": nn.utils.spectral_norm,
    "pruning": lambda linear: prune.random_unstructured(linear, "weight", 0.5),
    "weight drop": lambda linear: parametrize.register_parametrization(
        linear, "weight", nn.Dropout(0.5)
    ),
}


@pytest.mark.parametrize("kind", [QRNN, QRNNLayer, QRNNDecoder])
@pytest.mark.parametrize("derivation", DERIVATIONS)
def test_a_derived_weight_is_computed_once_on_either_route(derivation, kind):
    x, results = leaf(9, 2, 4, dtype=torch.float32), []
    for hooked in (False, True):
        torch.manual_seed(1)
        module = kind(4, 4, 4, 2) if kind is QRNNDecoder else kind(4, 4, window=2)
        linear = next(own for own in module.modules() if isinstance(own, nn.Linear))
        DERIVATIONS[derivation](linear)
        if hooked:
            linear.register_forward_hook(lambda *_: None)
        with torch.no_grad():
            for parameter in linear.parameters():
                parameter.mul_(1.5)
        with paths_taken() as passes:
            output = module(x, x, x[:2]) if kind is QRNNDecoder else module(x)
        is_called = kind is QRNNDecoder or linear._forward_pre_hooks or hooked
        assert passes == ([] if is_called else ["portable_forward"])
        results.append([output, gradients(output, [x, *module.parameters()]), [*module.buffers()]])
    assert_close(*results)


def test_weight_norm_keeps_the_kernels_in_a_graph(place):
    like, path = place
    module, x = QRNN(13, 21, 2, **like), leaf(37, 5, 13, **like)
    for layer in module.layers:
        parametrizations.weight_norm(layer.linear)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    compiled(x)
    with paths_taken() as passes:
        assert_close(compiled(x), module(x))
    assert passes == ["fused_forward" if path == "fused" else "portable_forward"] * 4


def test_a_global_hook_sees_each_linear_and_leaves_an_lstm_its_kernels():
    x, seen = torch.randn(5, 2, 4), []
    with nn.modules.module.register_module_forward_hook(lambda own, *_: seen.append(type(own))):
        QRNN(4, 4)(x)
        with on_path("portable"):
            DropInLSTM(4, 4)(x)
    assert seen == [nn.Linear, QRNNLayer, QRNN, DropInLSTM]


@pytest.mark.parametrize("frozen", ["", "input", "input _l0", "weight_ih_l1"])
@pytest.mark.parametrize("stages", [1, 2])
def test_flops_are_those_of_the_decomposition(stages, frozen):
    module = DropInLSTM(3, 5, 2, bidirectional=True, window=2, stages=stages)
    x = torch.randn(7, 4, 3)
    for name, source in (("input", x), *module.named_parameters()):
        source.requires_grad_(not any(part in name for part in frozen.split()))

    def count(module, x):
        with FlopCounterMode(display=False) as counter:
            module(x)[0].sum().backward()
        return counter.get_total_flops()

    with on_path("portable"):
        actual = count(module, x)
    with decomposed():
        assert actual == count(copy.deepcopy(module).double(), x.double()) > 0
