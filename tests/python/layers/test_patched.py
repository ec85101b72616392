"""`patched`, with small stand-ins for what libraries do to their layers."""

import asyncio
import copy
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import reference
from gpu_paths import EPSILON, assert_near, available
from helpers import assert_close, assert_equal, on_path
from shipping import needs_torchscript
from torchqrnn_cpp import QuasiGRU, QuasiLSTM, convert, patched

pytestmark = pytest.mark.filterwarnings("error:patched", "error:convert", "error:Quantization")
X = torch.linspace(-1, 1, 30).view(5, 2, 3)
KINDS = (nn.LSTM, nn.GRU, nn.RNN, nn.RNNBase, nn.RNNCellBase)


@pytest.fixture(autouse=True)
def torch_is_left_as_it_was():
    before = [dict(vars(kind)) for kind in KINDS]
    yield
    assert [vars(kind)["__init__"] for kind in KINDS] == [own["__init__"] for own in before]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru, self.head = nn.LSTM(3, 8, 2), nn.GRU(8, 6), nn.Linear(6, 2)

    def forward(self, x):
        return self.head(self.gru(self.lstm(x)[0])[0])


def by_the_reference(model, x):
    for rnn in (model.lstm, model.gru):
        x = reference.drop_in_lstm(rnn, x)[0]
    return model.head(x.to(model.head.weight))


def test_a_loader_that_builds_the_model_itself(device):
    with patched(window=2):
        trained = Model().to(device)
    optimizer = torch.optim.Adam(trained.parameters(), 0.1)
    trained(X.to(device)).sum().backward()
    optimizer.step()
    torch.save(trained.state_dict(), file := io.BytesIO())

    @patched(window=2)
    def load():
        model = Model().to(device)
        model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        return model

    loaded = load()
    for rnn, kinds in [(loaded.lstm, (QuasiLSTM, nn.LSTM)), (loaded.gru, (QuasiGRU, nn.GRU))]:
        assert all(isinstance(rnn, kind) for kind in kinds)
        assert rnn.window == 2
    assert_close(loaded(X.to(device)), by_the_reference(trained, X))


def test_a_layer_is_as_after_convert():
    torch.manual_seed(1)
    expected = convert(nn.LSTM(3, 6, 2, proj_size=3, dropout=0.5), keep_class=True)
    torch.manual_seed(1)
    with patched():
        actual = nn.LSTM(3, 6, 2, proj_size=3, dropout=0.5)
    assert (type(actual), repr(actual)) == (type(expected), repr(expected))
    assert_equal(actual.state_dict(), expected.state_dict())


class StartsAfterwards(nn.LSTM):
    def __init__(self):
        super().__init__(3, 4)
        nn.init.constant_(self.weight_hh_l0, 0.75)


class StartsInResetParameters(nn.LSTM):
    def __init__(self):
        super().__init__(3, 4)

    def reset_parameters(self):
        super().reset_parameters()
        nn.init.constant_(self.weight_hh_l0, 0.75)


@pytest.mark.parametrize("kind", [StartsAfterwards, StartsInResetParameters])
def test_a_subclass_keeps_its_own_start(kind):
    with patched():
        rnn = kind()
    assert isinstance(rnn, kind)
    assert_equal(rnn.weight_hh_l0, torch.full((8, 8), 0.75))
    assert_close(pickle.loads(pickle.dumps(rnn))(X), reference.drop_in_lstm(rnn, X))


def test_a_wrapper_that_takes_a_weight_away_and_sets_it_at_each_call():
    """As fastai's weight dropout does."""
    with patched():
        rnn = nn.LSTM(3, 4)
    expected, raw = reference.drop_in_lstm(rnn, X), rnn.weight_hh_l0
    del rnn.weight_hh_l0
    rnn.weight_hh_l0 = raw.clone()
    assert_close(rnn(X), expected)
    assert torch.autograd.grad(rnn(X)[0].sum(), raw)[0].any()


def test_a_loader_that_builds_on_the_meta_device():
    with patched():
        saved = Model()
        with torch.device("meta"):
            model = Model()
    model.load_state_dict(saved.state_dict(), assign=True)
    assert_close(model(X), by_the_reference(saved, X))


def window_of_a_new_layer():
    return getattr(nn.LSTM(3, 4), "window", None)


def test_scopes_nest_and_end_on_an_exception():
    outer = patched(window=2)
    with outer:
        with patched(window=3), outer:
            assert window_of_a_new_layer() == 2
        with pytest.raises(KeyError), patched(window=3):
            raise KeyError(window_of_a_new_layer())
        with patched():
            assert window_of_a_new_layer() == 1
        assert window_of_a_new_layer() == 2
    assert window_of_a_new_layer() is None


def test_a_scope_belongs_to_its_thread():
    inside = threading.Barrier(3)

    def build(window):
        with patched(window=window):
            inside.wait()
            found = window_of_a_new_layer()
            inside.wait()
        return found

    with ThreadPoolExecutor(2) as pool:
        windows = pool.map(build, (2, 3))
        inside.wait()
        outside = window_of_a_new_layer()
        inside.wait()
    assert [*windows, outside] == [2, 3, None]


def test_a_scope_belongs_to_its_task_and_ends_for_those_that_it_started():
    async def build(turns=1):
        for _ in range(turns):
            await asyncio.sleep(0)
        return window_of_a_new_layer()

    async def main():
        with patched(window=3):
            late = asyncio.create_task(build())
        return await asyncio.gather(patched(window=2)(build)(5), build(), late)

    assert asyncio.run(main()) == [2, None, None]


def test_copying_or_unpickling_a_real_lstm_gives_a_real_one():
    real = nn.LSTM(3, 4)
    with patched():
        copies = [copy.deepcopy(real), pickle.loads(pickle.dumps(real))]
    for own in copies:
        assert type(own) is nn.LSTM
        assert_equal(own(X), real(X))


def test_one_warning_names_what_stays_torchs():
    with (
        pytest.warns(UserWarning, match="every GRUCell and LSTMCell and RNN as") as caught,
        patched(),
    ):
        nn.ModuleList([nn.LSTMCell(3, 4), nn.LSTMCell(3, 4), nn.GRUCell(3, 4), nn.RNN(3, 4)])
    assert [warning.filename for warning in caught] == [__file__]


def test_a_librarys_own_class_is_told_from_torchs_in_the_warning():
    class LSTM(nn.RNNBase):
        pass

    with pytest.warns(UserWarning, match=f"every {__name__}.LSTM as"), patched():
        LSTM("LSTM", 3, 4)


def test_bad_uses():
    with pytest.raises(TypeError, match="patched takes the options"):
        patched(stages=2)
    with pytest.raises(ValueError, match="window must be at least 1"), patched(window=0):
        nn.LSTM(3, 4)
    with pytest.raises(TypeError, match="cannot decorate a generator"):
        patched()(lambda: (yield))


TOOLS = {
    "compile": lambda model: torch.compile(model, backend="aot_eager"),
    "export": lambda model: torch.export.export(model, (X,)).module(),
    "script": lambda model: torch.jit.script(model),
    "fx": lambda model: torch.fx.symbolic_trace(model),
}


@pytest.mark.parametrize(
    "tool", [pytest.param(own, marks=[needs_torchscript] * (own == "script")) for own in TOOLS]
)
def test_torchs_tools_reach_our_kernels(tool):
    torch.compiler.reset()
    with patched():
        model = Model()
    program = TOOLS[tool](model)
    program(X)
    with on_path("portable"):
        actual = program(X)
    assert_close(actual, by_the_reference(model, X))


@pytest.mark.cuda
@pytest.mark.parametrize("path", ["small", "fused"])
def test_a_gpu_gives_it_the_tuned_kernels(monkeypatch, path):
    monkeypatch.setenv("TORCHQRNN_PATH", path)
    torch.backends.cudnn.allow_tf32 = True
    with patched():
        model = Model().cuda()
    with torch.autograd.set_multithreading_enabled(False), on_path(available(path)):
        (actual := model(X.cuda())).sum().backward()
    assert_near(actual, by_the_reference(model, X), 4 * EPSILON["tf32"])


@pytest.mark.parametrize("named", [None, {QuasiLSTM, QuasiGRU}, {nn.LSTM, nn.GRU}, {"lstm", "gru"}])
def test_int8_by_our_names_or_by_torchs(named):
    with patched():
        model = Model()
    small = torch.ao.quantization.quantize_dynamic(model, named)
    assert [type(small.lstm).__name__, type(small.gru).__name__] == [
        "QuantizedQuasiLSTM",
        "QuantizedQuasiGRU",
    ]
    assert (small(X) - by_the_reference(model, X)).abs().max() < 0.05


def test_int8_leaves_a_layer_that_is_not_named_or_is_excluded():
    with patched():
        model = Model()
    dynamic = torch.ao.quantization.default_dynamic_qconfig
    for named in ({nn.Linear}, {nn.LSTM: dynamic, "lstm": None}):
        with pytest.warns(UserWarning, match="Quantization leaves"):
            assert isinstance(torch.ao.quantization.quantize_dynamic(model, named).lstm, QuasiLSTM)
