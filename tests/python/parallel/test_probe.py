"""DataParallel runs a user's model once, and its probe is rare, right and leaves no trace."""

import copy
import pickle
import random
import re

import numpy as np
import pytest
import torch
from torch import nn

from cpu_replicas import OnCpus
from helpers import assert_close, assert_equal, gradients, leaf
from shipping import needs_torchscript
from torchqrnn_cpp import QRNN, DropInLSTM, QuasiGRU, QuasiLSTM, parallel

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Cells(nn.Module):
    """A recurrent layer that the wrapper knows nothing of."""

    def __init__(self, inputs, units, batch_first=False):
        super().__init__()
        self.cell, self.time = nn.GRUCell(inputs, units), int(batch_first)

    def forward(self, x):
        states = [None]
        for step in x.unbind(self.time):
            states.append(self.cell(step, states[-1]))
        return torch.stack(states[1:], self.time), None


LAYERS = [QuasiLSTM, QuasiGRU, DropInLSTM, QRNN, nn.LSTM, nn.GRU, nn.RNN, Cells]

#: Each takes (T, B, H), and comes with the dimension in which its result has the batch.
HEADS = [
    (lambda y: y, 1),
    (lambda y: y.transpose(0, 1), 0),
    (lambda y: y.permute(2, 0, 1), 2),
    (lambda y: y[-1], 0),
    (lambda y: y.mean(0).T, 1),
    (lambda y: y.amax(0).log_softmax(1), 0),
]


class Drawn(nn.Module):
    """A small model of a user's, in which sizes tend to coincide."""

    def __init__(self, draw, sizes):
        super().__init__()
        self.inputs, units = draw.choices(sizes, k=2)
        self.takes_batch_first, self.layer_is_batch_first, self.edits, normalizes = (
            draw.random() < 0.5 for _ in range(4)
        )
        self.rnn = draw.choice(LAYERS)(self.inputs, units, batch_first=self.layer_is_batch_first)
        self.norm = nn.BatchNorm1d(units) if normalizes else nn.Identity()
        self.heads = {mode: draw.choice(HEADS) for mode in (True, False)}

    def forward(self, x):
        x = x.div_(10) if self.edits else x
        y = self.rnn(
            x.transpose(0, 1) if self.takes_batch_first != self.layer_is_batch_first else x
        )[0]
        y = self.norm(y.transpose(1, 2) if self.layer_is_batch_first else y.permute(1, 2, 0))
        return self.heads[self.training][0](y.permute(2, 0, 1))


def expected_of(model, x, devices):
    """One device's result, but BatchNorm trains on each shard and keeps the first's numbers."""
    if not model.training or isinstance(model.norm, nn.Identity):
        return model(x.clone())
    first, *others = x.tensor_split(devices, 0 if model.takes_batch_first else 1)
    results = [model(first.clone())]
    for shard in others:
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        results.append(torch.func.functional_call(model, buffers, shard.clone()))
    return torch.cat(results, model.heads[True][1])


def check_a_drawn_model(seed, wrap, devices, device):
    """Returns whether the wrapper had to be told where the batch is."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    shard = draw.randint(2, 4)
    batch = devices * shard + draw.choice([0, 0, 1])
    sizes = [shard, shard, 3, 4, batch]
    model = Drawn(draw, sizes).double().to(device)
    alone, wrapper, steps = copy.deepcopy(model), wrap(model), draw.choice(sizes)
    shape = (batch, steps) if model.takes_batch_first else (steps, batch)
    was_told = False
    for training in (True, False, True):
        x = 10 * leaf(*shape, model.inputs, device=device).detach()
        wrapper.train(training), alone.train(training)
        try:
            actual = wrapper(x.clone())
        except ValueError as error:
            assert not was_told and wrapper.batch_first != model.takes_batch_first  # noqa: PT018
            was_told = True
            wrapper = wrap(
                model, batch_first=re.search(r"batch_first=(\w+)", str(error))[1] == "True"
            )
            actual = wrapper(x.clone())
        expected = expected_of(alone, x, devices)
        assert_close(actual, expected)
        assert_close(
            gradients(actual, list(model.parameters())),
            gradients(expected, list(alone.parameters())),
        )
        torch.testing.assert_close(list(model.buffers()), list(alone.buffers()))
    return was_told


@pytest.mark.parametrize("devices", [2, 3])
def test_drawn_models_equal_one_device_or_get_advice_that_works(devices):
    def wrap(model, **options):
        return OnCpus(model, devices, **options)

    told = [check_a_drawn_model(seed, wrap, devices, "cpu") for seed in range(devices, 200, 2)]
    assert 20 < sum(told) < 80


@pytest.mark.two_gpus
def test_drawn_models_on_two_devices(monkeypatch):
    # cuDNN has no backward in eval mode.
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    told = [check_a_drawn_model(seed, parallel.DataParallel, 2, "cuda") for seed in range(30)]
    assert 0 < sum(told) < 30


@pytest.mark.two_gpus
@pytest.mark.parametrize("kind", [QuasiLSTM, QuasiGRU, QRNN, nn.LSTM])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
@pytest.mark.filterwarnings("ignore:RNN module weights")
def test_rounding_is_not_taken_for_a_cut_in_time(kind, dtype):
    for steps, units in [(37, 48), (300, 200), (1500, 520)]:
        model = Around(
            lambda m, x: m.rnn(x)[0], kind(units, units, 3, dropout=0.2, bidirectional=True)
        )
        x = torch.randn(steps, 6, units, device="cuda")
        with torch.autocast("cuda", dtype, dtype is not None):
            assert parallel.DataParallel(model.cuda())(x).shape == (steps, 6, 2 * units)
            with pytest.raises(ValueError, match="batch_first=False"):
                parallel.DataParallel(model, batch_first=True)(x)


class Around(nn.Module):
    """`function(model, input, ...)` is its forward."""

    def __init__(self, function, rnn=None):
        super().__init__()
        self.function, self.rnn = function, rnn or QuasiLSTM(4, 6)

    def forward(self, x, *args, **kwargs):
        return self.function(self, x, *args, **kwargs)

    def last(self, x):
        return self.rnn(x)[0][-1]


def with_its_runs(function):
    """Returns a model, and a list of each run's batch size and grad mode."""

    def noting(model, x, *args, **kwargs):
        runs.append((x.size(1), torch.is_grad_enabled()))
        return function(model, x, *args, **kwargs)

    runs = []
    return Around(noting), runs


def test_only_the_first_call_of_a_kind_is_probed():
    model, runs = with_its_runs(lambda m, x, step: m.rnn(x)[0])
    wrapper = OnCpus(model)
    for training in (True, False):
        wrapper.train(training)(torch.randn(7, 8, 4), 0)
    assert [size for size, has_grad in runs if has_grad] == [4] * 4
    runs.clear()
    for step, (steps, batch) in enumerate([(7, 8), (9, 15), (3, 20)]):
        wrapper.train(step == 1)(torch.randn(steps, batch, 4), step)
    assert runs == [(size, True) for size in (4, 4, 8, 7, 10, 10)]


def test_a_counter_stops_causing_probes_where_sizes_coincide():
    model, runs = with_its_runs(lambda m, x, step: m.last(x))
    wrapper = OnCpus(model)
    for step in range(9):
        runs.clear()
        wrapper(torch.randn(7, 12, 4), step)
    assert runs == [(6, True)] * 2


def test_nothing_else_runs_when_the_wrapper_is_told():
    model, runs = with_its_runs(Around.last)
    OnCpus(model, batch_first=False, output_dims=0)(torch.randn(7, 9, 4))
    assert runs == [(5, True), (4, True)]


@pytest.mark.parametrize("choices", [(False, True), (0, 1), ("time", "batch")], ids=str)
@pytest.mark.parametrize("is_attribute", [False, True])
def test_a_layout_that_changes_is_followed(choices, is_attribute):
    def chosen(model, x, choice):
        output = model.rnn(x)[0]
        return (
            output
            if (model.choice if is_attribute else choice) == choices[0]
            else output.transpose(0, 1)
        )

    model, x = Around(chosen), torch.randn(5, 10, 4)
    wrapper = OnCpus(model)
    for choice in choices * 2:
        model.choice = choice if is_attribute else None
        given = None if is_attribute else choice
        assert_close(wrapper(x, given), model(x, given))


def test_the_probe_leaves_no_trace():
    def meddles(model, x, steps, notes):
        steps += 1
        notes.seen.append(len(x))
        model.calls += 1
        model.tally += 1
        model.history.append(len(x))
        with torch.enable_grad():
            model.last(x.detach()).sum().backward()
        noise = random.random() + np.random.rand() + torch.rand((), generator=model.generator)
        return nn.functional.dropout(model.norm(model.last(x.div_(10)))) + noise

    def traces(**options):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model, x = Around(meddles), torch.randn(7, 8, 4)
        model.norm, model.generator = nn.BatchNorm1d(6), torch.Generator().manual_seed(0)
        model.calls, model.tally, model.history = 0, torch.zeros(()), []
        steps, notes = torch.zeros(()), Notes()
        result = OnCpus(model, **options)(x, steps, notes)
        grads = [parameter.grad for parameter in model.rnn.parameters()]
        tensors = [result, x, steps, model.tally, *model.buffers(), *grads, torch.rand(1)]
        return tensors, (model.calls, model.history, notes.seen, random.random(), np.random.rand())

    probed, told = traces(), traces(batch_first=False, output_dims=0)
    assert_equal(probed[0], told[0])
    assert probed[1] == told[1]
    assert probed[1][:3] == (1, [7], [7, 7])


class Notes:
    def __init__(self):
        self.seen = []


def test_the_probe_leaves_no_cast_without_a_gradient():
    model = Around(lambda m, x: m.head(m.last(x)))
    model.head = nn.Linear(6, 3)
    with torch.autocast("cpu", torch.bfloat16):
        OnCpus(model)(torch.randn(7, 8, 4)).sum().backward()
    assert model.head.weight.grad.any()


def test_the_models_errors_reach_the_caller_and_teach_nothing():
    def fails(model, x):
        if x.isnan().any() or (torch.is_grad_enabled() and failures):
            raise failures.pop() if failures else FloatingPointError("always")
        return model.rnn(x.transpose(0, 1) if x.size(0) == 3 else x)[0]

    failures = [torch.OutOfMemoryError("once")]
    wrapper = OnCpus(Around(fails, Cells(4, 6)))
    with pytest.raises(torch.OutOfMemoryError, match="once"):
        wrapper(torch.randn(7, 8, 4))
    with pytest.raises(FloatingPointError, match="always"):
        wrapper(torch.full((7, 8, 4), torch.nan))
    with pytest.raises(ValueError, match="batch_first=True"):
        wrapper(torch.randn(3, 8, 4))


CUTS = {
    "under dropout": lambda y: nn.functional.dropout(y),
    "the last step": lambda y: y[-1],
    "classes": lambda y: y.argsort(2),
    "masked scores": lambda y: y.index_fill(2, torch.tensor(0), -torch.inf),
    "a list of steps": list,
    "lists of numbers": lambda y: y.transpose(0, 1).tolist(),
}


@pytest.mark.parametrize("head", CUTS)
@pytest.mark.parametrize("kind", [QuasiLSTM, nn.LSTM, Cells])
def test_a_cut_in_time_shows_in_any_result(kind, head):
    torch.manual_seed(0)
    model = Around(lambda m, x: CUTS[head](m.rnn(x.transpose(0, 1))[0]), kind(4, 6))
    with pytest.raises(ValueError, match="batch_first=True"):
        OnCpus(model)(torch.randn(5, 8, 4))


@pytest.mark.parametrize("kind", [QuasiLSTM, QRNN, nn.GRU])
def test_a_cut_in_time_shows_behind_a_loss(kind):
    model = Around(lambda m, x: m.last(x.transpose(0, 1)).mean(), kind(4, 6))
    with pytest.raises(ValueError, match="batch_first=True"):
        OnCpus(model)(torch.randn(5, 8, 4))


def test_a_cut_in_time_shows_in_a_constant_input():
    model = Around(lambda m, x: m.rnn(x.transpose(0, 1))[0], Cells(4, 6))
    with pytest.raises(ValueError, match="batch_first=True"):
        OnCpus(model)(torch.ones(5, 8, 4))


def test_a_cut_in_time_shows_between_equal_ends():
    torch.manual_seed(0)
    model = Around(lambda m, x: 100 + m.rnn(x.transpose(0, 1))[0], Cells(4, 6))
    with pytest.raises(ValueError, match="batch_first=True"):
        OnCpus(model)(nn.functional.pad(torch.randn(5, 6, 4), (0, 0, 1, 1)))


@needs_torchscript
def test_scripted_and_lazy_parts():
    model, x = Around(lambda m, x: m.norm(m.last(x))), torch.randn(7, 8, 4)
    model.norm = torch.jit.script(nn.BatchNorm1d(6))
    OnCpus(model)(x)
    assert (model.norm.training, model.norm.num_batches_tracked) == (True, 1)
    model.norm = nn.LazyLinear(3)
    with pytest.raises(RuntimeError, match="lazy module once"):
        OnCpus(model)(x)


def test_a_wrapper_that_has_probed_can_be_pickled():
    wrapper, x = OnCpus(Around(Around.last)), torch.randn(7, 8, 4)
    expected = wrapper(x)
    assert_equal(pickle.loads(pickle.dumps(wrapper))(x), expected)
