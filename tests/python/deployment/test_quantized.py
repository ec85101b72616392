"""`quantize_dynamic`, against the float layer and against a loop over torch's quantized Linear."""

import copy
import io
import sys

import pytest
import torch
from torch import nn
from torch.ao.quantization import quantize_dynamic
from torch.nn.utils.rnn import pack_sequence

from helpers import assert_close, assert_equal, run, tensors
from shipping import HOLDERS, needs_torchscript, saved_and_loaded
from torchqrnn_cpp import QRNN, DropInLSTM, QRNNLayer, QuasiGRU, QuasiLSTM

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")

MODULES = [name for name in HOLDERS if name != "ForgetMult"]


def quantized(model, **options):
    return quantize_dynamic(model, {DropInLSTM, QRNN, QRNNLayer, QuasiLSTM, QuasiGRU}, **options)


def assert_near(actual, expected, share):
    for got, wanted in zip(tensors(actual), tensors(expected), strict=True):
        assert got.dtype == torch.float32
        assert (got - wanted).norm() <= share * wanted.norm()


@pytest.mark.parametrize(("dtype", "share"), [(torch.qint8, 0.03), (torch.float16, 0.001)])
@pytest.mark.parametrize("module", MODULES)
def test_results_are_near_the_float_ones(module, dtype, share):
    model = HOLDERS[module]("all")
    small = quantized(model, dtype=dtype)
    assert not list(small.parameters())
    for size in [(19, 5), (1, 1), (0, 2)]:
        arguments = model.example(*size)
        assert_near(small(*arguments), model(*arguments), share)


def test_only_the_products_are_quantized():
    lstm, x = DropInLSTM(4, 3, stages=2), torch.randn(6, 2, 4)
    first, second = nn.Linear(4, 12), nn.Linear(6, 6, bias=False)
    first.weight, second.weight = lstm.weight_ih_l0, lstm.weight_hh_l0
    first.bias = nn.Parameter(lstm.bias_ih_l0 + lstm.bias_hh_l0)
    first, second = quantize_dynamic(nn.Sequential(first, second))

    def pooled(gates):
        cells = [torch.zeros(2, 3)]
        for z, f in zip(*gates.chunk(2, 2), strict=True):
            cells.append(f.sigmoid() * cells[-1] + (1 - f.sigmoid()) * z.tanh())
        return torch.stack(cells)

    lower, upper = first(x).chunk(2, 2)
    c = pooled(lower)
    h = pooled(upper + second(torch.cat([c[1:], c[:-1]], 2)))
    assert_close(quantized(nn.Sequential(lstm))(x), [h[1:], h[-1:], c[-1:]])


@pytest.mark.parametrize("kind", [QRNN, DropInLSTM])
def test_a_packed_batch(kind):
    model = nn.Sequential(kind(4, 8, 2, bidirectional=True, window=2))
    packed = pack_sequence([torch.randn(length, 4) for length in (2, 7, 4)], enforce_sorted=False)
    assert_near(quantized(model)(packed), model(packed), 0.03)


@pytest.mark.parametrize("module", MODULES)
def test_it_saves_loads_and_copies(module):
    small, other = (quantized(HOLDERS[module]("all")) for _ in range(2))
    arguments = small.example(7, 3)
    torch.save(small.state_dict(), weights := io.BytesIO())
    other.load_state_dict(torch.load(io.BytesIO(weights.getvalue())))
    torch.save(small, whole := io.BytesIO())
    loaded = torch.load(io.BytesIO(whole.getvalue()), weights_only=False)
    for twin in (other, loaded, copy.deepcopy(small)):
        assert_equal(twin(*arguments), small(*arguments))


@needs_torchscript
@pytest.mark.parametrize("module", MODULES)
def test_it_scripts_and_freezes(module):
    small = quantized(HOLDERS[module]("all"))
    scripted, arguments = torch.jit.script(small), small.example(7, 3)
    for form in (scripted, torch.jit.freeze(scripted)):
        assert_close(saved_and_loaded(form)(*arguments), small(*arguments))


@pytest.mark.parametrize("kind", [QRNN, DropInLSTM])
def test_it_is_small(kind):
    def size(model):
        torch.save(model.state_dict(), file := io.BytesIO())
        return file.tell()

    model = nn.Sequential(kind(256, 256, 2))
    assert size(quantized(model)) < 0.3 * size(model)


def test_naming_the_lstm_alone_warns():
    with pytest.warns(UserWarning, match="name its class"):
        model = quantize_dynamic(nn.Sequential(DropInLSTM(4, 3)), {nn.LSTM, nn.Linear})
    assert type(model[0]) is DropInLSTM


def test_wrong_input_and_wrong_checkpoints_are_refused():
    small, x = quantized(nn.Sequential(DropInLSTM(4, 3)))[0], torch.randn(5, 2, 4)
    before = small(x)
    with pytest.raises(RuntimeError, match="float32 on the CPU"):
        small(x.double())
    with pytest.raises(RuntimeError, match="must have 4 features"):
        small(x[..., :3])
    for other in (DropInLSTM(4, 3), quantized(nn.Sequential(DropInLSTM(4, 6)))[0]):
        with pytest.raises(RuntimeError, match="weight_ih_l0"):
            small.load_state_dict(other.state_dict())
    assert_equal(small(x), before)


def test_importing_needs_neither_quantization_nor_the_old_exporter():
    program = """
import sys, torch
sys.modules["torch.ao.quantization.quantization_mappings"] = None
sys.modules["torch.onnx._internal.torchscript_exporter.registration"] = None
import torchqrnn_cpp
print(torchqrnn_cpp.DropInLSTM(2, 3)(torch.ones(4, 2))[0].shape)
"""
    assert run(sys.executable, "-c", program).stdout == "torch.Size([4, 3])\n"
