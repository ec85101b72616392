"""convert: in place, with subclasses, and with what users do to their layers."""

import copy
import pickle
from abc import ABC, abstractmethod

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import reference
from helpers import DTYPES, assert_close, assert_equal, on_path
from torchqrnn_cpp import QuasiGRU, QuasiLSTM, convert

pytestmark = pytest.mark.filterwarnings("error:convert", "ignore:`torch.nn.utils.weight_norm`")
each_kind = pytest.mark.parametrize(("theirs", "ours"), [(nn.LSTM, QuasiLSTM), (nn.GRU, QuasiGRU)])
X = torch.linspace(-1, 1, 30).view(5, 2, 3)


def assert_is_our_cell(module):
    names, ours = module._flat_weights_names, QuasiLSTM if module.mode == "LSTM" else QuasiGRU
    twin = ours(3, module.hidden_size, module.num_layers, module.bias, module.batch_first, 0,
                module.bidirectional, window=module.window,
                **({"proj_size": module.proj_size} if module.proj_size else {}))  # fmt: skip
    with torch.no_grad():
        for name in names:
            getattr(twin, name).copy_(getattr(module.eval(), name))
    assert_close(module(X)[0], reference.drop_in_lstm(twin, X)[0])


@pytest.mark.parametrize("keep_class", [False, True])
@each_kind
def test_modules_and_parameters_stay_the_same_objects(device, theirs, ours, keep_class):
    rnn = theirs(3, 7, 2, dropout=0.25, bidirectional=True, device=device)
    rnn.bias_hh_l1.requires_grad_(False)
    model, before, seen = nn.ModuleDict({"a": rnn, "b": rnn}), list(rnn.parameters()), []
    rnn.register_forward_hook(lambda *_: seen.append(1))
    optimizer, earlier = torch.optim.Adam(model.parameters()), rnn(X.to(device))
    assert convert(model, keep_class=keep_class, discard=True, window=2) is model
    assert model["a"] is model["b"] is rnn
    assert isinstance(rnn, ours)
    assert isinstance(rnn, theirs) == keep_class
    assert (rnn.window, rnn.dropout, rnn.training) == (2, 0.25, True)
    assert list(map(id, rnn.parameters())) == list(map(id, before))
    values = [parameter.clone() for parameter in before]
    rnn(X.to(device))[0].sum().backward()
    optimizer.step()
    moved = [not old.equal(new) for old, new in zip(values, before, strict=True)]
    assert moved == [parameter is not rnn.bias_hh_l1 for parameter in before]
    assert len(seen) == 2
    del earlier
    assert_is_our_cell(rnn.cpu())


def test_a_projection_becomes_the_second_stage():
    rnn = convert(nn.LSTM(3, 6, 2, proj_size=3))
    assert list(rnn.state_dict()) == list(QuasiLSTM(3, 6, 2, proj_size=3).state_dict())
    assert_is_our_cell(rnn)


def test_a_compiled_wrapper_follows():
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(3, 3), nn.LSTM(3, 4))
    compiled = torch.compile(model, backend="aot_eager")
    compiled(X)
    convert(compiled)
    with on_path("portable"):
        assert_close(compiled(X), model(X))


class Forecasting(ABC, nn.RNNBase):
    """A mixin before torch's class, as pytorch-forecasting has."""

    @abstractmethod
    def first_state(self, x): ...

    def forward(self, x, hx=None, doubles=True):
        output, state = super().forward(x, hx=self.first_state(x) if hx is None else hx)
        return output * (1 + doubles), state


class ForecastingGRU(Forecasting, nn.GRU):
    def first_state(self, x):
        return x.new_ones(self.num_layers, x.size(1), self.hidden_size)


class Scaled(nn.LSTM):
    def __init__(self, size):
        super().__init__(3, size)
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, x, hx=None):
        self.flatten_parameters()
        output, state = super().forward(x, hx)
        return self.scale * output, state


@pytest.mark.parametrize(
    ("build", "ours", "hx"),
    [
        (lambda: ForecastingGRU(3, 5), QuasiGRU, torch.ones(1, 2, 5)),
        (lambda: Scaled(5), QuasiLSTM, None),
    ],
)
def test_a_subclass_keeps_its_behaviour_and_is_copied_and_pickled(build, ours, hx):
    module = build()
    own = type(module)
    convert(module)
    plain = ours(3, 5)
    plain.load_state_dict(module.state_dict(), strict=False)
    for each in (
        module,
        copy.deepcopy(module),
        pickle.loads(pickle.dumps(module)),
        copy.deepcopy(module).double(),
    ):
        assert isinstance(each, own)
        assert_close(each(X.to(each.weight_ih_l0))[0], 2 * plain(X, hx)[0], torch.float32)
    assert isinstance(type(module)(*((5,) if own is Scaled else (3, 5))), ours)


@pytest.mark.parametrize(
    "derive",
    [
        lambda rnn: parametrizations.weight_norm(rnn, "weight_hh_l0"),
        lambda rnn: parametrizations.spectral_norm(rnn, "weight_ih_l0"),
        lambda rnn: parametrize.register_parametrization(rnn, "weight_hh_l0", nn.Dropout()),
    ],
)
def test_a_parametrization_that_fits_stays(derive):
    rnn = derive(nn.LSTM(3, 4)).eval()
    before = list(map(id, rnn.parameters()))
    convert(rnn)
    assert parametrize.is_parametrized(rnn)
    assert list(map(id, rnn.parameters())) == before
    assert torch.linalg.matrix_norm(rnn.weight_ih_l0, 2) < 2
    assert_is_our_cell(copy.deepcopy(rnn))


def test_weight_drop_keeps_its_raw_weight():
    rnn = nn.LSTM(3, 4)
    rnn.weight_hh_l0_raw = raw = rnn._parameters.pop("weight_hh_l0")
    rnn.weight_hh_l0 = raw.detach()
    convert(rnn)
    assert rnn.weight_hh_l0_raw is raw
    assert raw.shape == (8, 8)
    assert_is_our_cell(rnn)


def test_one_warning_names_all_that_is_left_or_removed():
    model = nn.ModuleDict(
        {
            "cell": nn.GRUCell(3, 4),
            "plain": nn.RNN(3, 4),
            "normed": parametrizations.spectral_norm(nn.LSTM(3, 4), "weight_hh_l0"),
            "old": nn.utils.weight_norm(nn.GRU(3, 4), "weight_ih_l0"),
            "pruned": prune.identity(nn.LSTM(3, 4), "bias_ih_l0"),
        }
    )
    with pytest.warns(UserWarning, match="convert") as caught:
        convert(model)
    (warning,) = caught
    assert warning.filename == __file__
    for words in (
        "GRUCell 'cell'",
        "RNN 'plain'",
        "SpectralNorm on weight_hh_l0 of 'normed'",
        "WeightNorm on weight_ih_l0 of 'old'",
        "Identity on bias_ih_l0 of 'pruned'",
    ):
        assert words in str(warning.message)
    for name in ("normed", "old", "pruned"):
        assert_is_our_cell(model[name])


def test_finding_nothing_warns_and_a_second_call_changes_nothing():
    rnn = convert(nn.LSTM(3, 4), keep_class=True)
    expected = rnn(X)
    with pytest.warns(UserWarning, match="found no nn.LSTM or nn.GRU"):
        convert(rnn)
    assert_equal(rnn(X), expected)


def trained():
    model = nn.Sequential(nn.LSTM(3, 4), nn.GRU(3, 16))
    optimizer = torch.optim.Adam(model[1].parameters(), 0.01)
    model[1](X)[0].sum().backward()
    optimizer.step()
    return model


def changed(change):
    def build():
        model = nn.Sequential(nn.LSTM(3, 4), nn.LSTM(3, 4))
        with torch.no_grad():
            change(model[1])
        return model

    return build


def tied():
    model = nn.Sequential(nn.LSTM(3, 4), nn.GRU(3, 4), nn.Linear(3, 12))
    model[2].weight = model[1].weight_ih_l0
    return model


@pytest.mark.parametrize(
    ("build", "options", "error", "message"),
    [
        (lambda: nn.Sequential(nn.LSTM(3, 4), nn.GRU(3, 1)), {}, ValueError, "at least 2"),
        (lambda: nn.Sequential(nn.LSTM(3, 4)), {"stages": 2}, TypeError, "takes the options"),
        (lambda: nn.Sequential(nn.LSTM(3, 4)), {"window": 0}, ValueError, "window must be"),
        (tied, {"discard": True}, ValueError, "weight_ih_l0 of '1' is tied"),
        (
            changed(lambda rnn: setattr(rnn, "bias_hh_l0", rnn.bias_ih_l0)),
            {},
            ValueError,
            "is tied",
        ),
        (changed(lambda rnn: rnn.bias_hh_l0.set_(rnn.bias_ih_l0)), {}, ValueError, "is tied"),
        (trained, {}, ValueError, r"of '1' lies outside.*patched\(\).*discard=True"),
        (
            changed(lambda rnn: rnn.bias_ih_l0[4:8].fill_(1)),
            {},
            ValueError,
            "bias_ih_l0 of '1' lies",
        ),
        (changed(lambda rnn: rnn.bias_ih_l0[0].fill_(torch.nan)), {}, ValueError, "lies outside"),
        (
            changed(lambda rnn: parametrizations.orthogonal(rnn, "weight_hh_l0")),
            {},
            ValueError,
            "lies outside",
        ),
        (changed(lambda rnn: rnn.bias_hh_l0.requires_grad_(False)), {}, ValueError, "is frozen"),
        (
            changed(lambda rnn: delattr(rnn, "weight_hh_l0")),
            {"discard": True},
            ValueError,
            r"no parameter.*patched",
        ),
        (
            changed(lambda rnn: setattr(rnn, "forward", rnn.forward)),
            {"discard": True},
            ValueError,
            "is wrapped",
        ),
    ],
)
def test_a_refused_call_changes_nothing(build, options, error, message):
    model = build()
    expected, values = model[0](X), [own.detach().nan_to_num() for own in model.parameters()]
    with pytest.raises(error, match=message):
        convert(model, **options)
    assert type(model[0]) is nn.LSTM
    assert_equal(
        [model[0](X), [own.nan_to_num() for own in model.parameters()]], [expected, values]
    )


def test_discard_gives_a_trained_layer_fresh_values():
    rnn = convert(trained(), discard=True)[1]
    assert max(parameter.abs().max() for parameter in rnn.parameters()) <= 0.25
    assert_is_our_cell(rnn)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_untrained_layer_is_taken_in_any_dtype_and_on_the_meta_device(dtype):
    for units in (3, 7, 150):
        assert convert(nn.LSTM(3, units).to(dtype)).weight_hh_l0.dtype == dtype
    assert convert(nn.LSTM(3, 4, device="meta", dtype=dtype)).weight_hh_l0.shape == (8, 8)


def test_parameters_in_shared_memory_stay_there():
    assert all(own.is_shared() for own in convert(nn.LSTM(3, 4).share_memory()).parameters())
    assert not any(own.is_shared() for own in convert(nn.LSTM(3, 4)).parameters())


def test_each_layer_costs_the_same_however_many_there_are():
    class Counted(nn.Sequential):
        visits = 0

        def named_modules(self, *args, **kwargs):
            Counted.visits += 1
            return super().named_modules(*args, **kwargs)

    counts = []
    for layers in (1, 30):
        convert(Counted(*(nn.GRU(2, 2) for _ in range(layers))))
        counts.append(Counted.visits - sum(counts))
    assert counts[0] == counts[1]


def by_the_kernel(self, x, weights):
    state = x.new_zeros(1, x.size(1), self.hidden_size)
    kernel, hx = (torch._VF.lstm, (state, state)) if self.mode == "LSTM" else (torch.gru, state)
    return kernel(x, hx, weights, True, 1, 0.0, False, False, False)


@pytest.mark.parametrize("theirs", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: getattr(nn, self.mode).forward(self, x),
        lambda self, x: by_the_kernel(self, x, self._flat_weights),
        lambda self, x: by_the_kernel(self, x, self.all_weights[0]),
    ],
)
def test_a_subclass_never_gets_torchs_recurrence_on_our_weights(theirs, forward):
    module = convert(type("Direct", (theirs,), {"forward": forward})(3, 4))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="torch's recurrence on them"):
            module(X)


def test_a_subclass_may_hold_one_of_torchs_cells():
    class WithCell(nn.GRU):
        def forward(self, x):
            return self.cell(super().forward(x)[0][-1])

    module, cell = convert(WithCell(3, 4)), nn.GRUCell(4, 2)
    expected = cell(reference.drop_in_lstm(module, X)[0][-1].float())
    module.cell = cell
    assert_close(module(X), expected)


def test_only_modules_are_converted():
    with pytest.raises(TypeError, match="nn.Module, got list"):
        convert([nn.LSTM(3, 4)])
