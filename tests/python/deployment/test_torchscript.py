"""TorchScript and torch.fx, beyond the table of test_stock_tools.py."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import release_cases
from helpers import BIN, assert_close, assert_equal, assert_same_with_gradients, run
from shipping import HOLDERS, needs_torchscript, saved_and_loaded
from torchqrnn_cpp import QRNN, DropInLSTM, QRNNLayer, QRNNState, QuasiGRU, QuasiLSTM, forget_mult


class Model(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x):
        return self.rnn(x)


class Packs(Model):
    def forward(self, x, lengths):
        output, state = self.rnn(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return pad_packed_sequence(output)[0], state


class Streams(Model):
    def forward(self, x, state: QRNNState | None = None):
        return self.rnn.stream(x, state)


class CarriesHistory(Model):
    def forward(self, x, state: tuple[Tensor, Tensor, Tensor] | None = None):
        return self.rnn(x, state)


def script(model):
    return saved_and_loaded(torch.jit.script(model))


@needs_torchscript
@pytest.mark.parametrize(
    "kind",
    [
        partial(QRNN, batch_first=True, bidirectional=True),
        partial(DropInLSTM, stages=2, bidirectional=True),
        partial(DropInLSTM, carry_history=True),
    ],
)
def test_packing_inside_forward(device, kind):
    model = Packs(kind(4, 3, 2, window=2)).to(device)
    x, lengths = torch.randn(6, 3, 4, device=device, requires_grad=True), torch.tensor([2, 6, 4])
    assert_same_with_gradients(script(model)(x, lengths), model(x, lengths), [x])
    assert_close(torch.jit.freeze(torch.jit.script(model.eval()))(x, lengths), model(x, lengths))


@needs_torchscript
@pytest.mark.parametrize("kind", [QRNN, DropInLSTM])
def test_a_scripted_model_trains_and_draws_new_masks(kind):
    class Twice(Model):
        def forward(self, x):
            return self.rnn(x, lengths=[5, 2])[0], self.rnn(x, lengths=[5, 2])[0]

    model, x = Twice(kind(4, 3, 2, dropout=0.5, zoneout=0.5)), torch.randn(5, 2, 4)
    scripted = script(model)
    for _ in range(3):
        assert not torch.equal(*scripted(x))
    for module in (model.eval(), scripted.eval()):
        module(x)[0].sum().backward()
        torch.optim.SGD(module.parameters(), 1).step()
    assert_close(scripted(x), model(x))
    assert_close(scripted.double()(x.double()), model(x), torch.float32)


@needs_torchscript
@pytest.mark.parametrize("replaced", [False, True])
def test_saved_history_and_reset(replaced):
    class Resets(Model):
        def forward(self, x, afresh: bool):
            if afresh:
                self.rnn.reset()
            return self.rnn(x)

    layers = [QRNNLayer(4, 3, window=3, save_prev_x=True), QRNNLayer(3, 3, batch_first=True)]
    if replaced:
        layers[0].linear = nn.Sequential(layers[0].linear, nn.Tanh())
    model = Resets(QRNN(4, 3, layers=layers))
    scripted = script(model)
    for afresh in (False, False, True, False):
        x = torch.randn(2, 5, 4)
        assert_close(scripted(x, afresh), model(x, afresh))


@needs_torchscript
@pytest.mark.parametrize("replaced", [False, True])
def test_a_wrong_state_is_refused(replaced):
    model = HOLDERS["QRNN stream"]("all")
    if replaced:
        model.rnn.layers[0].linear = nn.Sequential(model.rnn.layers[0].linear)
    scripted, (*given, c, history) = script(model), model.example(5, 2)
    assert_close(scripted(*given, c, history), model(*given, c, history))
    for state in [
        (c.repeat(2, 1, 1), history),
        (c[:, :1], history),
        (c, history.repeat(1, 1, 2)),
        (c, history[:, :1]),
    ]:
        with pytest.raises((RuntimeError, torch.jit.Error), match="must have"):
            scripted(*given, *state)


@needs_torchscript
def test_scripting_leaves_the_model_as_it_was():
    model, x = Model(DropInLSTM(4, 3)), torch.randn(5, 2, 4)
    layer, keys = model.rnn, list(model.state_dict())
    assert list(torch.jit.script(model).state_dict()) == keys
    assert model.rnn is layer
    layer.weight_ih_l0 = nn.Parameter(torch.randn(9, 4))
    assert_equal(script(model)(x), pickle.loads(pickle.dumps(model))(x))


@needs_torchscript
@pytest.mark.parametrize("name", ["DropInLSTM", "QRNN"])
def test_a_released_pickle_scripts(name):
    records = torch.load(release_cases.RELEASES / "0.1.0" / "modules.pt", weights_only=False)
    model = Model(pickle.loads(records[name]["pickle"]))
    x = torch.randn(5, 5, model.rnn.input_size)
    assert_close(script(model)(x), model(x))


class Renamed(DropInLSTM):
    pass


class Doubled(DropInLSTM):
    def forward(self, x):
        output, state = super().forward(x)
        return 2 * output, state


class StreamsDoubled(QRNN):
    def stream(self, x, state):
        return super().stream(2 * x, state)


class Idle(QRNN):
    def forward(self, x):
        return x


def hooked(kind):
    module = kind(4, 3)
    module.register_forward_hook(lambda _, args, results: (results[0] + 1, results[1]))
    return module


@needs_torchscript
@pytest.mark.parametrize(
    "make", [DropInLSTM, QuasiLSTM, QuasiGRU, partial(QRNN, window=2, save_prev_x=True)]
)
def test_a_script_module_holds_a_layer(make):
    class Encoder(torch.jit.ScriptModule):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        @torch.jit.script_method
        def forward(self, steps):
            return self.layer(steps)

    layer, x = make(4, 6), torch.randn(5, 3, 4)
    encoder = Encoder(layer)
    assert_close([encoder(x), encoder(x)], [layer(x), layer(x)])

    def hook(module, args: tuple[Tensor]) -> None:
        raise AssertionError

    # The typed forms would go around the hook, so torch meets the eager forward, and refuses it.
    layer.register_forward_pre_hook(hook)
    with pytest.raises(RuntimeError, match="Unknown type name|Unknown type constructor"):
        Encoder(layer)


@needs_torchscript
def test_script_drops_nothing_silently():
    x, renamed = torch.randn(5, 2, 4), Model(Renamed(4, 3))
    assert_close(script(renamed)(x), renamed(x))
    with pytest.raises(RuntimeError, match="super"):
        script(Model(Doubled(4, 3)))
    with pytest.raises(torch.jit.frontend.NotSupportedError, match="keyword-only"):
        script(Streams(Idle(4, 3)))
    with pytest.raises(RuntimeError, match="hooks of a QRNN"):
        script(Model(hooked(QRNN)))


@needs_torchscript
def test_forget_mult_in_a_scripted_function():
    def both_ways(f: Tensor, x: Tensor):
        return forget_mult(f, x), forget_mult(f, x, reverse=True, batch_first=True)

    f, x = torch.rand(2, 5, 3, 4)
    assert_equal(torch.jit.script(both_ways)(f, x), both_ways(f, x))


@needs_torchscript
def test_a_trace_takes_a_qrnn_state():
    model, x = Streams(QRNN(4, 3, 2, window=2)), torch.randn(5, 2, 4)
    traced = torch.jit.trace(model, (x, model(x)[1]))
    x = torch.randn(3, 4, 4)
    assert_close(traced(x, model(x)[1]), model(x, model(x)[1]))


@needs_torchscript
@pytest.mark.parametrize(
    "build",
    [
        lambda: Streams(QRNN(4, 3, 2, window=3)),
        lambda: CarriesHistory(DropInLSTM(4, 3, 2, stages=2, window=2, carry_history=True)),
    ],
)
def test_cpp_streams_a_scripted_model_without_python(device, build, tmp_path):
    model, x = build().eval(), torch.randn(9, 2, 4)
    torch.jit.save(torch.jit.script(model), tmp_path / "model.pt")
    torch.save({"x": x}, tmp_path / "in.pt")
    assert "libpython" not in run("ldd", BIN / "stream_scripted").stdout
    files = [tmp_path / "in.pt", tmp_path / "out.pt"]
    run(
        BIN / "stream_scripted",
        tmp_path / "model.pt",
        device,
        *files,
        env={"NVIDIA_TF32_OVERRIDE": "0"},
    )
    assert_close(torch.load(tmp_path / "out.pt"), model(x)[0])


@pytest.mark.parametrize("kind", [QRNN, QRNNLayer, DropInLSTM])
def test_fx_keeps_a_layer_whole(kind):
    model, x = Model(kind(4, 3, zoneout=0.5)), torch.randn(5, 2, 4)
    traced = torch.fx.symbolic_trace(model)
    assert [node.op for node in traced.graph.nodes] == ["placeholder", "call_module", "output"]
    assert_equal(traced.eval()(x), model.eval()(x))
    with pytest.raises(RuntimeError, match="a model that holds"):
        torch.fx.symbolic_trace(model.rnn)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Model(Doubled(4, 3)),
        lambda: Model(hooked(QRNN)),
        lambda: Model(parametrizations.weight_norm(DropInLSTM(4, 3), "weight_ih_l0")),
        lambda: Streams(QRNN(4, 3, window=2)),
        lambda: Streams(StreamsDoubled(4, 3)),
    ],
)
def test_fx_runs_hooks_and_subclasses_once(build):
    model, x = build(), torch.randn(5, 2, 4)
    assert_equal(copy.deepcopy(torch.fx.symbolic_trace(model))(x), model(x))
