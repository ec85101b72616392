"""int8, against the float layer and against a float64 loop that rounds each token."""

import copy
import io
import sys
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.ao.quantization import quantize_dynamic
from torch.nn.utils.rnn import pack_sequence
from torch.overrides import TorchFunctionMode

import reference
import torchqrnn_cpp
from helpers import assert_close, assert_equal, assert_near, on_path, run, tensors, with_nan_padding
from shipping import HOLDERS, needs_torchscript, saved_and_loaded
from torchqrnn_cpp import QRNN, DropInLSTM, QRNNLayer, QuasiGRU, QuasiLSTM

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")

MODULES = [name for name in HOLDERS if name != "ForgetMult"]


def quantized(model, **options):
    return quantize_dynamic(model, {DropInLSTM, QRNN, QRNNLayer, QuasiLSTM, QuasiGRU}, **options)


@pytest.mark.parametrize(("dtype", "share"), [(torch.qint8, 0.03), (torch.float16, 0.001)])
@pytest.mark.parametrize("module", MODULES)
def test_results_are_near_the_float_ones(module, dtype, share):
    model = HOLDERS[module]("all")
    small = quantized(model, dtype=dtype)
    assert not list(small.parameters())
    for size in [(19, 5), (1, 1), (0, 2)]:
        arguments = model.example(*size)
        assert_near(small(*arguments), model(*arguments), share)


def rounded(tokens):
    """Each token gets one of 128 evenly spaced values, of which 0 is one."""
    low, high = tokens.aminmax(dim=-1, keepdim=True)
    step = ((high.clamp_min(0) - low.clamp_max(0)) / 127).clamp_min(1e-30)
    return (tokens / step).round() * step


class RoundsTokens(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.matmul:
            # The reference multiplies a weight by one token, or tokens by a transposed weight.
            left, right = args
            args = (left, rounded(right)) if right.dim() == 1 else (rounded(left), right)
        return func(*args, **(kwargs or {}))


def with_int8_values(module):
    """Gives the module weights that int8 holds exactly, with a scale for each row."""
    for name, weight in module.named_parameters():
        if "weight" in name:
            codes = torch.randint(-127, 128, weight.shape)
            codes[:, 0] = 127
            weight.data = codes * (1 + torch.rand(len(weight), 1)) / (200 * weight.size(1) ** 0.5)
    return module.eval()


LAYERS = {
    "QuasiLSTM": lambda: QuasiLSTM(67, 35, 2, window=2, proj_size=9, zoneout=0.25),
    "QuasiGRU": lambda: QuasiGRU(67, 7, 2, bidirectional=True, bias=False),
    "DropInLSTM": lambda: DropInLSTM(67, 13, 2, proj_size=5, bidirectional=True),
    "two stages": lambda: DropInLSTM(67, 3, stages=2, window=3),
    "QRNN": lambda: QRNN(67, 11, 2, window=[2, 1], dense=True, input_gate=True),
}


@pytest.mark.parametrize("route", ["kernel", "export"])
@pytest.mark.parametrize("name", LAYERS)
def test_only_the_products_round_and_each_token_by_itself(name, route):
    module, lengths = with_int8_values(LAYERS[name]()), [9, 0, 3, 1, 9] * 9
    x = with_nan_padding(torch.randn(9, 45, 67) * torch.logspace(-2, 1, 45)[:, None], lengths)
    given = {"lengths": torch.tensor(lengths), "resets": torch.rand(9, 45) < 0.1}
    with RoundsTokens():
        loop = reference.qrnn if name == "QRNN" else reference.drop_in_lstm
        expected = loop(module, x, lengths=lengths, resets=given["resets"])
    small = torchqrnn_cpp.quantize(module)
    if route == "export":
        small = torch.export.export(small, (x,), given).run_decompositions().module()
    with on_path("fused_cpu") if route == "kernel" else nullcontext():
        actual = tensors(small(x, **given))
    # Float32 rounds a value to the other neighbour where it lies within 1e-5 steps of the middle.
    errors = [
        (got - wanted).abs().amax((0, 2)) for got, wanted in zip(actual, expected, strict=False)
    ]
    worst_by_sequence = torch.stack(errors).amax(0)
    assert (worst_by_sequence > 1e-5).sum() <= 2
    assert worst_by_sequence.max() < 0.01


WAYS_IN = {
    "quantize": torchqrnn_cpp.quantize,
    "quantize_dynamic": quantized,
    "torch's default set": quantize_dynamic,
}


@pytest.mark.parametrize(
    ("name", "way"),
    [
        *((name, way) for name in LAYERS for way in list(WAYS_IN)[:2]),
        ("QRNN", "torch's default set"),
    ],
)
def test_no_sequence_affects_another(name, way):
    small, x = WAYS_IN[way](nn.Sequential(LAYERS[name]()).eval()), torch.randn(6, 4, 67)
    x[2, 1, 0], x[3, 2, 5], x[0, 3, 66] = 1000, torch.nan, torch.inf
    output = small(x)[0]
    assert_equal(output[:, :1], small(x[:, :1])[0])
    assert output[3, 2].isnan().all()
    assert output[0, 3].isnan().all()


def test_a_stream_equals_one_long_call():
    small = torchqrnn_cpp.quantize(QuasiLSTM(5, 8, 2, window=2, carry_history=True))
    x, state, outputs = torch.randn(20, 2, 5), None, []
    for piece in x.split([1, 7, 1, 11]):
        output, state = small(piece, state)
        outputs.append(output)
    assert_close((torch.cat(outputs), state), small(x))


@pytest.mark.parametrize("part", ["layer", "linear"])
def test_inputs_whose_memory_does_not_hold_their_values(part):
    small, x = torchqrnn_cpp.quantize(QRNNLayer(5, 8)), torch.randn(6, 2, 5)
    small = small if part == "layer" else small.linear
    negated = torch.complex(x, -x).conj().imag
    assert negated.is_neg()
    assert_close(small(negated), small(x))
    assert_close(small(torch._neg_view(-x)), small(x))
    assert_close(small(torch._efficientzerotensor(6, 2, 5)), small(torch.zeros(6, 2, 5)))


def test_a_hook_on_an_int8_linear_is_called():
    small, x = torchqrnn_cpp.quantize(QRNNLayer(5, 8, window=2)), torch.randn(6, 2, 5)
    expected, shapes = small(x), []
    small.linear.register_forward_hook(lambda _, args, gates: shapes.append(gates.shape))
    assert_close(small(x), expected)
    assert shapes == [(6, 2, 24)]


def test_quantize_loses_nothing():
    class Doubled(QuasiGRU):
        def forward(self, x):
            return 2 * super().forward(x)[0]

    shared, hooked, broken = QuasiLSTM(3, 4), QuasiLSTM(3, 4), QRNN(3, 4)
    model = nn.ModuleList([shared, nn.Linear(4, 2), shared])
    small = torchqrnn_cpp.quantize(model)
    assert small[0] is small[2]
    assert (model[0], model.training, small.training) == (shared, True, False)
    assert_equal(small[1].weight, model[1].weight)
    hooked.register_forward_hook(print)
    nn.init.constant_(broken.layers[0].linear.weight, torch.nan)
    for other, message in [
        (nn.Sequential(Doubled(3, 4)), "Doubled '0' would lose"),
        (nn.Sequential(hooked), "QuasiLSTM '0' would lose"),
        (nn.LSTM(3, 4), "holds no QuasiLSTM"),
        (broken, "NaN or infinity"),
    ]:
        with pytest.raises(ValueError, match=message):
            torchqrnn_cpp.quantize(other)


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
def test_it_scripts_freezes_and_traces(module):
    small = quantized(HOLDERS[module]("all"))
    scripted, arguments = torch.jit.script(small), small.example(7, 3)
    for form in (scripted, torch.jit.freeze(scripted), torch.jit.trace(small, small.example(4, 2))):
        assert_close(saved_and_loaded(form)(*arguments), small(*arguments))


def test_a_single_unit_loads():
    small, other = (torchqrnn_cpp.quantize(QuasiLSTM(2, 1)) for _ in range(2))
    other.load_state_dict(small.state_dict())
    assert_equal(other(torch.ones(3, 2)), small(torch.ones(3, 2)))


@needs_torchscript
def test_float16_weights_script():
    small = quantized(HOLDERS["QuasiLSTM"]("all"), dtype=torch.float16)
    arguments = small.example(7, 3)
    assert_close(saved_and_loaded(torch.jit.script(small))(*arguments), small(*arguments))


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
    with pytest.raises(RuntimeError, match="Load float weights before quantizing"):
        quantized(QRNN(4, 3)).load_state_dict(QRNN(4, 3).state_dict(), strict=False)


def test_importing_needs_neither_quantization_nor_the_old_exporter():
    program = """
import sys, torch
sys.modules["torch.ao.quantization.quantization_mappings"] = None
sys.modules["torch.onnx._internal.torchscript_exporter.registration"] = None
import torchqrnn_cpp
print(torchqrnn_cpp.quantize(torchqrnn_cpp.DropInLSTM(2, 3))(torch.ones(4, 2))[0].shape)
"""
    assert run(sys.executable, "-c", program).stdout == "torch.Size([4, 3])\n"
