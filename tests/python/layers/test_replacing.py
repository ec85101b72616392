"""replace_lstm carries over what a user did to an LSTM, or names it in a warning."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from helpers import assert_close, assert_equal, leaf
from torchqrnn_cpp import DropInLSTM, replace_lstm

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X = torch.linspace(-1, 1, 30).view(5, 2, 3)


def test_options_and_sharing_are_kept(device):
    shared = nn.LSTM(3, 4, 2, False, True, 0.5, True, 2, device, torch.float64).eval()
    model = nn.ModuleDict({"a": shared, "b": shared, "c": nn.Sequential(shared, nn.LSTM(2, 2))})
    with pytest.raises(ValueError, match="carry_history"):
        replace_lstm(model, carry_history=True)
    assert isinstance(model.c[1], nn.LSTM)
    assert replace_lstm(model, window=2) is model
    assert model.a is model.b is model.c[0]
    assert (model.a.training, model.c[1].training, model.c[1].window) == (False, True, 2)
    x = leaf(2, 5, 3, device=device)
    assert model.a(x)[0].shape == (2, 5, 4)
    assert (model.a.bias, model.a.dropout) == (False, 0.5)
    assert isinstance(replace_lstm(shared), DropInLSTM)


def test_hooks_are_carried_over_and_their_handles_still_remove_them():
    lstm, seen = nn.LSTM(3, 4), []
    handles = [
        lstm.register_forward_pre_hook(
            lambda _, args, kwargs: ((2 * args[0],), kwargs), with_kwargs=True
        ),
        lstm.register_forward_hook(lambda _, args, result: result[0]),
        lstm.register_full_backward_pre_hook(lambda module, _: seen.append(module)),
        lstm.register_full_backward_hook(lambda module, *_: seen.append(module)),
    ]
    new = replace_lstm(lstm)
    output = new(X.clone().requires_grad_())
    output.sum().backward()
    assert seen == [new, new]
    for handle in handles:
        handle.remove()
    assert_equal(output, new(2 * X)[0])


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def test_parametrizations_are_carried_over():
    lstm = parametrizations.weight_norm(nn.LSTM(3, 4), "weight_hh_l0")
    parametrizations.spectral_norm(lstm, "weight_ih_l0", n_power_iterations=200)
    parametrize.register_parametrization(lstm, "bias_ih_l0", Doubled())
    new = replace_lstm(lstm, stages=2)
    assert_equal(new.bias_ih_l0, 2 * new.parametrizations.bias_ih_l0.original)
    assert_close(new.weight_hh_l0.norm(dim=1), new.parametrizations.weight_hh_l0.original0[:, 0])
    assert_close(torch.linalg.matrix_norm(new.weight_ih_l0, 2), torch.tensor(1.0))
    new(X)[0].sum().backward()
    assert all(parameter.grad.any() for parameter in new.parameters())


def test_a_checkpoint_from_when_parametrizations_were_dropped_loads_without_them():
    stored = DropInLSTM(3, 4)
    new = replace_lstm(parametrizations.weight_norm(nn.LSTM(3, 4), "weight_ih_l0"))
    parametrize.remove_parametrizations(new, "weight_ih_l0")
    new.load_state_dict(stored.state_dict())
    assert_equal(new(X), stored(X))


def frozen_names(module):
    return [name for name, parameter in module.named_parameters() if not parameter.requires_grad]


def test_frozen_parameters_stay_frozen():
    whole = parametrizations.weight_norm(nn.LSTM(3, 4, 2), "weight_ih_l0").requires_grad_(False)
    assert not any(parameter.requires_grad for parameter in replace_lstm(whole).parameters())
    partly = nn.LSTM(3, 4, 2)
    partly.weight_ih_l1.requires_grad = partly.bias_hh_l0.requires_grad = False
    assert frozen_names(replace_lstm(partly, stages=2)) == ["bias_hh_l0", "weight_ih_l1"]
    with pytest.warns(UserWarning, match="lacks the frozen bias_hh_l0"):
        assert frozen_names(replace_lstm(partly)) == ["weight_ih_l1"]


class Adapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.change = nn.Parameter(torch.zeros(16, 3))

    def forward(self, weight):
        return weight + self.change


def test_a_frozen_weight_under_a_trained_adapter_stays_frozen():
    lstm = nn.LSTM(3, 4)
    lstm.weight_ih_l0.requires_grad = False
    new = replace_lstm(
        parametrize.register_parametrization(lstm, "weight_ih_l0", Adapter()), stages=2
    )
    assert frozen_names(new) == ["parametrizations.weight_ih_l0.original"]


class OutputOnly(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update({"rnn": OutputOnly(3, 4)}), "class OutputOnly with its forward"),
        (lambda m: setattr(m.rnn, "forward", print), "attributes forward"),
        (lambda m: m.rnn.register_buffer("first", torch.ones(1)), "attributes first"),
        (lambda m: m.rnn.add_module("norm", nn.LayerNorm(4)), "attributes norm"),
        (lambda m: nn.utils.weight_norm(m.rnn, "weight_ih_l0"), "hook WeightNorm"),
        (
            lambda m: prune.random_unstructured(m.rnn, "weight_ih_l0", 0.5),
            "hook RandomUnstructured",
        ),
        (
            lambda m: parametrizations.weight_norm(m.rnn, "weight_hh_l0"),
            "_WeightNorm of weight_hh_l0",
        ),
        (
            lambda m: parametrizations.spectral_norm(m.rnn, "weight_ih_l0"),
            "_SpectralNorm of weight_ih_l0",
        ),
        (
            lambda m: parametrizations.orthogonal(m.rnn, "weight_ih_l0", use_trivialization=False),
            "_Orthogonal of weight_ih_l0",
        ),
        (lambda m: m.rnn.register_state_dict_pre_hook(lambda *_: None), "checkpoint hook <lambda>"),
        (lambda m: m.rnn.bias_ih_l0.register_hook(torch.neg), "gradient hooks of bias_ih_l0"),
        (lambda m: setattr(m.head, "weight", m.rnn.weight_ih_l0), "tie of weight_ih_l0"),
        (
            lambda m: setattr(m, "opt", torch.optim.Adam(m.parameters())),
            "place in 'opt'.*optimizer",
        ),
        (lambda m: setattr(m.head, "parts", {"first": [m.rnn]}), "place in 'head.parts'"),
        (lambda m: setattr(m, "run", m.rnn.forward), "place in 'run'"),
    ],
)
def test_what_cannot_be_carried_over_is_named(change, message):
    model = nn.ModuleDict({"rnn": nn.LSTM(3, 4), "head": nn.Linear(3, 16)})
    change(model)
    with pytest.raises(UserWarning):
        replace_lstm(model)
    assert isinstance(model.rnn, nn.LSTM)
    with pytest.warns(UserWarning, match=f"replaces 'rnn' lacks .*{message}") as caught:
        replace_lstm(model)
    assert [warning.filename for warning in caught] == [__file__]
    assert model.rnn(X)[0].shape == (5, 2, 4)


@pytest.mark.slow
def test_a_compiled_call_of_the_old_lstm_is_named():
    wrapped, in_place = torch.compile(nn.LSTM(3, 4), backend="eager"), nn.LSTM(3, 4)
    in_place.compile(backend="eager")
    with pytest.warns(UserWarning, match="place in '0.forward'.*compiled wrapper"):
        replace_lstm(nn.ModuleList([wrapped]))
    with pytest.warns(UserWarning, match=r"effect of compile\(\)"):
        replace_lstm(in_place)


def test_other_recurrent_layers_are_named():
    model = nn.ModuleDict({"a": nn.LSTM(3, 4), "b": nn.GRU(4, 4), "c": nn.LSTMCell(4, 4)})
    with pytest.warns(UserWarning, match="does not replace GRU or LSTMCell, and left 'b', 'c'"):
        assert isinstance(replace_lstm(model).a, DropInLSTM)


def test_a_spectral_norm_holds_in_eval():
    torch.manual_seed(0)
    lstm = parametrizations.spectral_norm(nn.LSTM(30, 40), "weight_ih_l0").eval()
    assert 1 <= torch.linalg.matrix_norm(replace_lstm(lstm, stages=2).weight_ih_l0, 2) < 1.05


def test_the_frozen_half_of_a_weight_norm_stays_frozen():
    lstm = parametrizations.weight_norm(nn.LSTM(3, 4), "weight_ih_l0")
    lstm.parametrizations.weight_ih_l0.original0.requires_grad = False
    assert frozen_names(replace_lstm(lstm)) == ["parametrizations.weight_ih_l0.original0"]


@pytest.mark.parametrize(
    "derive",
    [
        parametrizations.weight_norm,
        nn.utils.weight_norm,
        lambda module, name: prune.identity(module, name),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_resetting_derived_weights_starts_them_as_plain_ones(derive):
    module = DropInLSTM(3, 16, forget_bias=5)
    for name in ("weight_ih_l0", "bias_ih_l0"):
        derive(module, name)
    module.reset_parameters()
    # The hooks derive a weight at each call.
    module(X)
    means = torch.tensor([0.0, 5, 0]).repeat_interleave(16)
    assert (module.bias_ih_l0 - means).abs().max() <= 0.25
    assert 0.11 < module.weight_ih_l0.std() < 0.18


def test_finding_nothing_warns():
    with pytest.warns(UserWarning, match="no nn.LSTM in this Sequential.*GRU or LSTMCell"):
        replace_lstm(nn.Sequential(nn.GRU(3, 4), nn.LSTMCell(4, 4)))
