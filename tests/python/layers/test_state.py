"""A state is carried whole and unrounded, or the call is refused."""

import copy
from functools import partial

import pytest
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import reference
from helpers import assert_close, assert_equal, gradients, leaf, tensors
from shipping import needs_torchscript
from torchqrnn_cpp import (
    QRNN,
    DropInLSTM,
    QRNNDecoder,
    QRNNLayer,
    QRNNState,
    QuasiGRU,
    QuasiLSTM,
    convert,
    parallel,
)


class WithPair(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x: Tensor, h: Tensor):
        return self.rnn(x, (h, h))[0]


class WithOne(WithPair):
    def forward(self, x: Tensor, h: Tensor):
        return self.rnn(x, h)[0]


def quantized(model, example):
    return torch.ao.quantization.quantize_dynamic(model, {QuasiLSTM, QuasiGRU, DropInLSTM})


TOOLS = {
    "eager": lambda model, example: model,
    "compile": lambda model, example: torch.compile(model, backend="aot_eager"),
    "fullgraph": lambda model, example: torch.compile(model, backend="aot_eager", fullgraph=True),
    "export": lambda model, example: torch.export.export(model, example).module(),
    "strict export": lambda model, args: torch.export.export(model, args, strict=True).module(),
    "fx": lambda model, example: torch.fx.symbolic_trace(model),
    "script": lambda model, example: torch.jit.script(model),
    "trace": lambda model, example: torch.jit.trace(model, example),
    "int8": quantized,
    "scripted int8": lambda model, example: torch.jit.script(quantized(model, example)),
}


def tools(*names):
    marks = {name: [needs_torchscript] * ("script" in name or name == "trace") for name in names}
    return pytest.mark.parametrize("tool", [pytest.param(n, marks=marks[n]) for n in names])


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


@tools(*TOOLS)
@pytest.mark.parametrize("kind", [QuasiLSTM, QuasiGRU, DropInLSTM])
def test_a_window_never_loses_its_history_unasked(kind, tool):
    example = torch.randn(5, 3, 4), torch.randn(1, 3, 6)
    holder = WithOne if kind is QuasiGRU else WithPair
    with pytest.raises(Exception, match=r"carry_history=True to carry.*carry_history=False"):
        TOOLS[tool](holder(kind(4, 6, window=2)), example)(*example)

    rnn = kind(4, 6, window=2, carry_history=False).eval()
    state = {"cell": example[1], **({} if kind is QuasiGRU else {"h": example[1]})}
    actual = TOOLS[tool](holder(rnn), example)(*example)
    expected = reference.drop_in_lstm(rnn, example[0], **state)[0]
    assert (actual - expected).abs().max() < (0.05 if "int8" in tool else 1e-5)


@tools("eager", "compile", "export", "int8")
@pytest.mark.parametrize(("kind", "holder"), [(QuasiLSTM, WithPair), (QuasiGRU, WithOne)])
def test_a_state_without_the_history_that_was_asked_for_is_refused(kind, holder, tool):
    example = torch.randn(5, 3, 4), torch.randn(1, 3, 6)
    with pytest.raises(ValueError, match="without a history"):
        TOOLS[tool](holder(kind(4, 6, window=2, carry_history=True)), example)(*example)


def test_calls_that_lose_no_history_need_no_option():
    x, h = torch.randn(5, 3, 4), torch.randn(2, 3, 6)
    for rnn, state in [
        (QuasiGRU(4, 6, 2, window=2), None),
        (QuasiGRU(4, 6, 2), h),
        (QuasiGRU(4, 6, 2, carry_history=True), h),
        (QuasiGRU(4, 6, window=2, bidirectional=True), h),
    ]:
        assert_close(rnn(x, state)[0], reference.drop_in_lstm(rnn, x, cell=state)[0])
    with pytest.raises(ValueError, match="carry_history"):
        convert(nn.GRU(4, 6, 2), window=2)(x, h)


def hooked(qrnn):
    for layer in qrnn.modules():
        if isinstance(layer, QRNNLayer):
            layer.linear.register_forward_hook(lambda module, args, gates: None)
    return qrnn


class Decoding(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = QRNNDecoder(4, 4, 4, 2, window=3)

    def forward(self, x, state=None):
        memory = x.new_ones(2, x.size(1), 4)
        return self.decoder(x, memory, memory, state)


#: Each has a module, and what asks it for a first state.
LAYERS = {
    "QuasiLSTM": (lambda: QuasiLSTM(4, 6, 2), None),
    "QuasiLSTM history": (lambda: QuasiLSTM(4, 6, 2, window=3, carry_history=True), None),
    "QuasiGRU": (lambda: QuasiGRU(4, 7, 2, bidirectional=True), None),
    "one stage": (lambda: DropInLSTM(4, 6, 2, proj_size=3), None),
    "two stages": (lambda: DropInLSTM(4, 6, stages=2, carry_history=True), None),
    "QRNN": (lambda: QRNN(4, 6, 2), None),
    "QRNN hooked": (lambda: hooked(QRNN(4, 6, 2)), None),
    "QRNNLayer": (lambda: QRNNLayer(4, 6), None),
    "stream": (lambda: QRNN(4, 6, 2, window=[1, 3]), QRNNState()),
    "stream hooked": (lambda: hooked(QRNN(4, 6, 2, window=[1, 3])), QRNNState()),
    "decoder": (Decoding, QRNNState()),
    "Pipeline": (lambda: QuasiLSTM(4, 6, 2, window=2, carry_history=True), None),
}


def built(name, **like):
    module = LAYERS[name][0]().to(**like)
    return parallel.Pipeline(module, [like["device"]] * 2) if name == "Pipeline" else module


def mapped(function, state):
    return torch.utils._pytree.tree_map(function, state)


def dtypes(results):
    return [tensor.dtype for tensor in tensors(results)]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("steps", [1, 9])
def test_under_autocast_the_state_is_float32(name, steps, device):
    module, x = built(name, device=device), torch.randn(steps, 3, 4, device=device)
    with torch.autocast(device, torch.bfloat16):
        output, first = module(x, LAYERS[name][1])
        second = module(x.bfloat16(), mapped(Tensor.bfloat16, first))[1]
    assert output.dtype == torch.bfloat16
    assert set(dtypes((first, second))) == {torch.float32}


@pytest.mark.parametrize("name", LAYERS)
def test_a_half_precision_module_returns_a_state_as_precise_as_it_got(name, device):
    like = {"device": device, "dtype": torch.bfloat16}
    module, x = built(name, **like), torch.randn(1, 3, 4, **like)
    first = module(x, LAYERS[name][1])[1]
    half = [torch.bfloat16] * len(tensors(first))
    # The cell of a QRNNState is always float32.
    expected = [torch.float32, torch.bfloat16] if isinstance(first, QRNNState) else half
    assert dtypes(first) == dtypes(module(x, mapped(Tensor.bfloat16, first))[1]) == expected
    output, state = module(x, mapped(Tensor.float, first))
    assert dtypes((output, state)) == [torch.bfloat16] + [torch.float32] * len(half)


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "decoder"])
def test_a_sequence_without_steps_returns_its_float32_state_bit_for_bit(name, device):
    module, x = built(name, device=device), torch.randn(5, 3, 4, device=device)
    # The zeros that pad a narrow layer's history stay zeros.
    given = mapped(lambda part: part.detach() * 1.001, module(x, LAYERS[name][1])[1])
    with torch.autocast(device, torch.bfloat16):
        state = module(x, given, lengths=[0, 5, 0])[1]
    assert_equal(*(mapped(lambda part: part[:, ::2], own) for own in (state, given)))


@pytest.mark.parametrize("kind", [QuasiLSTM, QuasiGRU, partial(DropInLSTM, stages=2), QRNN])
@pytest.mark.parametrize("trains", [False, True])
def test_steps_under_autocast_follow_the_whole_sequence(kind, trains, device):
    """Each cell moves by about a fiftieth a step, which a state in bfloat16 would round away."""
    module = kind(32, 64, device=device)
    with torch.no_grad():
        if kind is QRNN:
            module.layers[0].linear.bias[64:128] -= 4
        else:
            module.bias_ih_l0[len(module.bias_ih_l0) * 3 // 4 :][
                : 16 if kind is QuasiGRU else 32
            ] += 4
    x, state = torch.randn(1, 2, 32, device=device).expand(300, 2, 32), None
    with torch.autocast(device, torch.bfloat16), torch.set_grad_enabled(trains):
        whole = module(x)[0][-1].float()
        for step in x.split(1):
            output, state = module(step, state)
    assert (output[0] - whole).norm() < 2**-7 * whole.norm()


class Holder(nn.Module):
    def __init__(self, resets=False, replaced=False):
        super().__init__()
        self.rnn, self.resets = QRNN(4, 6, window=2, save_prev_x=True), resets
        if replaced:
            self.rnn.layers[0].linear = nn.Sequential(self.rnn.layers[0].linear)

    def forward(self, x):
        if self.resets:
            self.rnn.reset()
        return self.rnn(x)[0]


@tools("export", "strict export", "trace")
def test_save_prev_x_is_refused_by_a_program_that_cannot_keep_it(tool):
    model = Holder()
    with pytest.raises(Exception, match=r"save_prev_x=True, an exported or traced.*QRNNState"):
        TOOLS[tool](model, (torch.randn(5, 3, 4),))
    assert model.rnn.layers[0].prevX is None


@tools("eager", "fullgraph", "script", "fx")
def test_save_prev_x_is_kept_by_the_other_tools(tool):
    model, x = Holder(), torch.randn(9, 3, 4)
    call = TOOLS[tool](model, None)
    assert_close(call(x[:4]), reference.qrnn(model.rnn, x[:4])[0])
    assert_close(call(x[4:]), reference.qrnn(model.rnn, x[4:], None, x[3:4])[0])


@tools("eager", "compile", "fullgraph", "script")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("replaced", [False, True])
def test_checkpointing_refuses_save_prev_x(replaced, reentrant, tool):
    model, x = Holder(replaced=replaced), leaf(5, 3, 4, dtype=torch.float32)
    model.rnn.layers[0].prevX = torch.zeros(1, 3, 4)
    output = checkpoint(TOOLS[tool](model, None), x, use_reentrant=reentrant)
    with pytest.raises(Exception, match=r"(?i)activation checkpointing.*QRNNState"):
        output.sum().backward()


@tools("eager", "fullgraph")
def test_checkpointing_takes_a_function_that_resets_prev_x_itself(tool):
    model, x = Holder(resets=True), leaf(5, 3, 4, dtype=torch.float32)
    twin, call = copy.deepcopy(model), TOOLS[tool](model, None)
    for _ in range(2):
        actual = gradients(checkpoint(call, x, use_reentrant=False), list(model.parameters()))
        assert_close(actual, gradients(twin(x), list(twin.parameters())))


@pytest.mark.cuda
@tools("eager", "compile", "script")
@pytest.mark.parametrize("replaced", [False, True])
def test_a_cuda_graph_refuses_save_prev_x(replaced, tool):
    call = TOOLS[tool](Holder(replaced=replaced).cuda(), None)
    x = torch.randn(5, 3, 4, device="cuda")
    call(x)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(Exception, match="CUDA graph"):
        call(x + 1)


@needs_torchscript
def test_a_scripted_replica_never_runs_without_the_prev_x_that_an_earlier_one_lost():
    def replica(module):
        copied = module._replicate_for_data_parallel()
        for name, child in module.named_children():
            setattr(copied, name, replica(child))
        for name, parameter in module.named_parameters(recurse=False):
            setattr(copied, name, parameter)
        return copied

    model, x = torch.jit.script(Holder()), torch.randn(5, 3, 4)
    replica(model)(x)
    with pytest.raises(Exception, match=r"replica has lost prevX.*QRNNState"):
        replica(model)(x)
