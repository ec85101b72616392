"""DataParallel gives one device's result, or says why it cannot."""

import collections
import dataclasses
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence

from cpu_replicas import OnCpus
from helpers import assert_close, assert_same_with_gradients, leaf, tensors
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

two_gpus = pytest.mark.two_gpus
ORDERS = [pytest.param(order, marks=two_gpus, id=str(order)) for order in ([0, 1], [1, 0], [1])]


def assert_wrapper_matches(wrapper, module, *args, **kwargs):
    given = [
        tensor for tensor in tensors((args, kwargs)) if tensor.is_leaf and tensor.requires_grad
    ]
    sources = [*given, *module.parameters()]
    assert_same_with_gradients(wrapper(*args, **kwargs), module(*args, **kwargs), sources)


@two_gpus
def test_the_original_report():
    module = QRNN(1024, 1024, 3).cuda()
    x = leaf(32, 10, 1024, device="cuda", dtype=torch.float32)
    wrapper = nn.DataParallel(module, dim=1)
    assert_wrapper_matches(wrapper, module, x)
    wrapper(x)[0].sum().backward()
    assert all(parameter.grad.any() for parameter in module.parameters())


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "kind", [QRNN, DropInLSTM, partial(DropInLSTM, stages=2), QuasiLSTM, QuasiGRU]
)
def test_stock_data_parallel_with_a_state(kind, order):
    module = kind(3, 4, 2, bidirectional=True).to(order[0]).double()
    x, cell = leaf(6, 5, 3, device=order[0]), leaf(4, 5, 4, device=order[0])
    wrapper = nn.DataParallel(module, order, dim=1)
    assert_wrapper_matches(wrapper, module, x, cell if kind in (QRNN, QuasiGRU) else (cell, cell))


def calls(batch, batch_first, device):
    """Modules, each with the arguments of one call."""
    lengths = [6, 5, 4, 1, 1][:batch]
    x = leaf(*((batch, 6) if batch_first else (6, batch)), 4, device=device)
    memory = leaf(batch, batch, 4, device=device)
    packed = pack_sequence([leaf(n, 4, device=device).detach() for n in lengths[::-1]], False)
    packed.data.requires_grad_()
    cell, history = leaf(4, batch, 4, device=device), leaf(4, batch, 4, device=device)
    options = {"batch_first": batch_first}
    yield QRNN(4, 4, 2, bidirectional=True, window=2, **options), (x, cell), {"lengths": lengths}
    yield QRNN(4, 4, 2, bidirectional=True, **options), (packed,), {"hidden": cell}
    yield QRNN(4, 4, 4, window=2, save_prev_x=True, **options), (x, QRNNState(cell, history)), {}
    yield (
        QRNN(4, 4, **options),
        (),
        {"input": x, "hidden": QRNNState(), "lengths": torch.tensor(lengths)},
    )
    yield QRNN(4, 4, 4, **options), (x, list(cell.unbind())), {}
    yield QRNNLayer(4, **options), (x, leaf(batch, 4, device=device)), {}
    yield DropInLSTM(4, 4, 4, **options), (x, [history, cell]), {}
    yield DropInLSTM(4, 4, 2, bidirectional=True, **options), (packed, (history, cell)), {}
    yield (
        DropInLSTM(4, 4, 2, bidirectional=True, stages=2, **options),
        (packed, (history, cell)),
        {},
    )
    yield QuasiLSTM(4, 4, 2, bidirectional=True, **options), (packed, (history, cell)), {}
    yield QuasiGRU(4, 4, 4, **options), (x, cell), {"lengths": lengths}
    yield QuasiGRU(4, 4, **options), (leaf(6, 4, device=device),), {}
    yield DropInLSTM(4, 4, **options), (leaf(6, 4, device=device),), {}
    yield nn.LSTM(4, 4, 4, **options), (x, (history, cell)), {}
    yield convert(nn.GRU(4, 4, 4, **options), keep_class=True), (x, cell), {}
    yield weight_norm(QuasiLSTM(4, 4, **options), "weight_ih_l0"), (x,), {"lengths": tuple(lengths)}
    resets = torch.rand(x.shape[:2]) < 0.3
    yield QRNNLayer(4, window=3, **options), (memory,), {"resets": memory[..., 0] > 0}
    yield QRNN(4, 4, 2, bidirectional=True, window=2, **options), (x, cell), {"resets": resets}
    yield DropInLSTM(4, 4, window=2, **options), (x,), {"lengths": lengths, "resets": resets}
    yield QRNNDecoder(4, 4, 4, 4, **options), (x, memory, cell), {"memory_lengths": [1] * batch}


@pytest.mark.parametrize("order", ["cpu", *ORDERS])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("batch", [1, 4, 5])
def test_data_parallel(batch, batch_first, order):
    device = "cpu" if order == "cpu" else order[0]
    for module, args, kwargs in calls(batch, batch_first, device):
        module.to(device).double()
        wrapper = OnCpus(module, 3) if order == "cpu" else parallel.DataParallel(module, order)
        assert_wrapper_matches(wrapper, module, *args, **kwargs)


class FirstResult(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x):
        return self.rnn(x)[0]


@two_gpus
def test_torchs_data_parallel_refuses_a_scripted_save_prev_x_before_any_wrong_result():
    module, x = QRNN(3, 4, window=2, save_prev_x=True).cuda(), torch.randn(5, 4, 3).cuda()
    wrapper = nn.DataParallel(torch.jit.script(FirstResult(module)), dim=1)
    # The first call has no history to lose. Whether it is refused depends on the replicas' timing.
    with pytest.raises(Exception, match="replica has lost prevX"):
        [wrapper(x) for _ in range(2)]


@two_gpus
def test_data_parallel_refusals():
    module, x = QRNN(3, 4, window=2, save_prev_x=True).cuda(), torch.randn(5, 4, 3).cuda()
    for wrapper in (nn.DataParallel(module, dim=1), parallel.DataParallel(module)):
        with pytest.raises(RuntimeError, match="stream"):
            wrapper(x)
    assert module.layers[0].prevX is None
    with pytest.raises(ValueError, match="hidden must have a batch of 4"):
        parallel.DataParallel(module)(x, torch.ones(1, 3, 4).cuda())


class Model(nn.Module):
    """`function(model, tokens, extra)` is its forward. Its layer may have the other layout."""

    def __init__(
        self, function, width=4, classes=10, layers=1, batch_first=False, transposes=False
    ):
        super().__init__()
        self.embed = nn.Embedding(30, width)
        self.rnn = QuasiLSTM(width, width, layers, batch_first=batch_first != transposes)
        self.head = nn.Linear(width, classes)
        self.function, self.transposes, self.dim = function, transposes, int(not batch_first)
        self.double()

    def forward(self, tokens, extra=None):
        return self.function(self, tokens) if extra is None else self.function(self, tokens, extra)

    def run(self, tokens, state=None, **options):
        output, state = self.rnn(
            self.embed(tokens.T if self.transposes else tokens), state, **options
        )
        return output.transpose(0, 1) if self.transposes else output, state

    def steps(self, tokens):
        return self.head(self.run(tokens)[0])

    def last(self, tokens, state=None, **options):
        return self.head(self.run(tokens, state, **options)[1][0][-1])


def from_packing(model, tokens, lengths):
    packed = pack_padded_sequence(model.embed(tokens), lengths, model.dim == 0, False)
    return model.head(model.rnn(packed)[1][0][-1])


def next_word_loss(model, tokens):
    steps = tokens.size(1 - model.dim)
    given, targets = (tokens.narrow(1 - model.dim, first, steps - 1) for first in (0, 1))
    scores = model.steps(given).flatten(0, 1)
    return nn.functional.cross_entropy(scores, targets.flatten() % scores.size(1), reduction="sum")


@dataclasses.dataclass
class Scored:
    steps: torch.Tensor
    last: torch.Tensor


#: Each has a forward. From the model, the batch size and the number of steps, it then gives the
#: extra argument, its true entry of input_dims, and the true output_dims.
PROGRAMS = {
    "last": (Model.last, lambda m, b, t: (None, None, 0)),
    "classes first": (
        lambda m, x: m.steps(x).permute(2, 0, 1), lambda m, b, t: (None, None, m.dim + 1)
    ),
    "nested": (
        lambda m, x: {"all": m.run(x), "nothing": None, "y": [m.last(x)]},
        lambda m, b, t: (None, None, {"all": (m.dim, 1), "nothing": None, "y": -2}),
    ),
    "loss": (next_word_loss, lambda m, b, t: (None, None, None)),
    "lengths": (
        lambda m, x, n: m.last(x, lengths=n),
        lambda m, b, t: (torch.randint(t, (b,)).tolist(), 0, 0)
    ),
    "state": (
        Model.last,
        lambda m, b, t: (tuple(leaf(2, m.rnn.num_layers, b, m.rnn.hidden_size)), 1, 0),
    ),
    "context": (
        lambda m, x, c: m.last(x) + m.head(c), lambda m, b, t: (leaf(b, m.rnn.hidden_size), 0, 0)
    ),
    "shared table": (
        lambda m, x, table: m.last(x) @ table.T,
        lambda m, b, t: (leaf(b, m.head.out_features), None, 0),
    ),
    "shared list": (
        lambda m, x, scales: m.last(x) * sum(scales), lambda m, b, t: (list(range(b)), None, 0)
    ),
    "a tensor for each sequence": (
        lambda m, x, own: m.last(x) * torch.stack([one.sum() for one in own])[:, None],
        lambda m, b, t: ([leaf(b) for _ in range(b)], 0, 0),
    ),
    "a list of batches": (
        lambda m, x, own: m.last(x) * sum(own)[:, None],
        lambda m, b, t: ([leaf(b) for _ in range(b)], [0] * b, 0),
    ),
    "a structure": (
        lambda m, x, own: m.last(x) * own["each"][1, :, None] + own["all"].sum(),
        lambda m, b, t: (
            collections.UserDict(each=leaf(b, b), all=leaf(b, b)), {"all": None, "each": 1}, 0
        ),
    ),
}  # fmt: skip


def draw_program(kind, draw):
    """Sizes coincide with the batch's and a shard's as often as not."""
    devices, shard = draw.randint(2, 3), draw.randint(1, 3)
    batch = devices * shard + draw.choice([0, 0, 0, 1])
    steps, width, classes, layers = draw.choices([shard, shard, shard + 1, batch], k=4)
    steps, batch_first = max(steps, 2), draw.random() < 0.5
    function, describe = PROGRAMS[kind]
    model = Model(function, width, classes, layers, batch_first, draw.random() < 0.5)
    tokens = torch.randint(30, (batch, steps) if batch_first else (steps, batch))
    extra, input_dim, output_dims = describe(model, batch, steps)
    options = {"batch_first": batch_first}
    options |= {} if extra is None else {"input_dims": {"extra": input_dim}}
    options |= {} if output_dims is None else {"output_dims": output_dims}
    return model, devices, (tokens, extra), options


@pytest.mark.parametrize("kind", PROGRAMS)
def test_a_model_equals_one_device_when_told_and_is_refused_when_not(kind):
    draw = random.Random(kind)
    for _ in range(25):
        model, devices, args, options = draw_program(kind, draw)
        wrapper = OnCpus(model, devices, **options)
        actual = wrapper(*args)
        assert wrapper.runs == [devices]
        actual = actual.sum() if kind == "loss" else actual
        assert_same_with_gradients(actual, model(*args), list(model.parameters()))

        missing = draw.choice(list(options))
        del options[missing]
        wrapper = OnCpus(model, devices, **options)
        named = {"batch_first": "tokens", "input_dims": "extra", "output_dims": "result"}[missing]
        with pytest.raises(ValueError, match=f"not told where {named}.* Add {missing}="):
            wrapper(*args)
        assert wrapper.runs == ([devices] if missing == "output_dims" else [])


@pytest.mark.parametrize("order", ORDERS)
def test_a_model_of_ones_own_on_two_devices(order):
    class Packing(Model):
        def forward(self, tokens, lengths):
            return from_packing(self, tokens, lengths)

    tokens, lengths = torch.randint(30, (7, 20), device=order[0]), torch.tensor([7, 2, 5, 1] * 5)
    model = Packing(None).to(order[0])
    options = {"batch_first": False, "input_dims": {"lengths": 0}, "output_dims": 0}
    assert_wrapper_matches(parallel.DataParallel(model, order, **options), model, tokens, lengths)


def told(model, **options):
    return OnCpus(model, **{"batch_first": False, "output_dims": 0, **options})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: m.steps(x).flatten(0, 1), "output_dims puts the batch of result in dim"),
        (lambda m, x: m.last(x).sum(0), "output_dims puts the batch of result in dim"),
        (lambda m, x: m.last(x) @ m.last(x).T, "output_dims puts the batch of result in dim"),
        (lambda m, x: (m.last(x), x.size(0)), r"cannot join result\[1\], of type int"),
        (lambda m, x: ["noun"] * 3, r"cannot join result\[0\], of type str"),
        (lambda m, x: list(m.last(x)), "result differs in structure"),
        (lambda m, x: pack_sequence([torch.ones(1)] * x.size(1)), "packed as its input is"),
    ],
)
def test_a_result_that_cannot_be_joined_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        told(Model(function))(torch.randint(30, (7, 5)))


@pytest.mark.parametrize(
    ("extra", "dim", "message"),
    [
        (torch.ones(3, 5), 0, "extra must have a batch of 5 in dimension 0"),
        (torch.ones(5), 1, "extra must have a batch of 5 in dimension 1"),
        ([1, 2, 3], 0, "extra must have a batch of 5 in dimension 0, got list"),
        ([1] * 5, 1, "extra must have a batch of 5 in dimension 1, got list"),
        ([torch.ones(5)] * 2, 0, "state a list with a dimension for each"),
        ((torch.ones(5), torch.ones(4)), 0, r"extra\[1\] must have a batch of 5"),
        ((torch.ones(5), torch.ones(5)), (0, 0, 0), "input_dims must have the structure of extra"),
        (QRNNState(torch.ones(5, 4, 2)), 0, "extra.cell must have a batch of 5 in dimension 1"),
        (pack_sequence([torch.ones(1)] * 4), 0, "got a PackedSequence of 4"),
    ],
)
def test_a_size_that_contradicts_a_statement_is_refused_before_the_model_runs(extra, dim, message):
    wrapper = told(Model(None), input_dims={"extra": dim})
    with pytest.raises(ValueError, match=message):
        wrapper(torch.randint(30, (7, 5)), extra)
    assert wrapper.runs == []


def test_other_refusals():
    tokens, model = torch.randint(30, (7, 4)), Model(Model.last)
    with pytest.raises(TypeError, match="tokens must be a tensor or a PackedSequence"):
        told(model)(list(tokens))
    with pytest.raises(TypeError, match="needs an input to split"):
        told(model)()
    with pytest.raises(ValueError, match="batch_first puts the batch of tokens in dimension 1"):
        told(model)(tokens[0])
    with pytest.raises(TypeError, match="input_dims must map"):
        told(model, input_dims=[0])
    with pytest.raises(ValueError, match="contradicts the layer's own"):
        OnCpus(QRNN(3, 4), batch_first=True)
    with pytest.raises(ValueError, match="resets must have a batch of 4"):
        OnCpus(QRNN(3, 4))(torch.ones(2, 4, 3), resets=torch.ones(4, 2, dtype=torch.bool))


def test_a_hooked_layer_is_no_bare_one():
    layer = QuasiLSTM(4, 4)
    layer.register_forward_pre_hook(lambda _, args: args[0].transpose(0, 1))
    with pytest.raises(ValueError, match="batch_first"):
        OnCpus(layer)(torch.randn(4, 4, 4))


def test_a_call_that_is_not_split_needs_no_statement():
    model = Model(lambda m, x, n: (m.last(x, lengths=n), "name"))
    assert_wrapper_matches(OnCpus(model, 1), model, torch.randint(30, (7, 3)), [3, 2, 7])
    assert_wrapper_matches(OnCpus(model, batch_first=False), model, torch.randint(30, (7, 1)), [3])


def test_states_and_packed_sequences_know_their_own_batch():
    model = Model(lambda m, packed, state: m.stack(packed, state))
    model.stack = QRNN(4, 4, 4, window=2).double()
    packed = pack_sequence([leaf(n, 4).detach() for n in (2, 7, 1, 4)], False)
    wrapper = OnCpus(model)
    assert_wrapper_matches(wrapper, model, packed, QRNNState(leaf(4, 4, 4), leaf(4, 4, 4)))
    assert wrapper.runs == [2]


def test_variadic_parameters_flags_and_scalars():
    class Variadic(Model):
        def forward(self, tokens, *terms, scale, **others):
            return self.last(tokens) * scale + sum(terms) + others["shift"] * others["sign"]

    model, tokens = Variadic(None), torch.randint(30, (7, 10))
    wrapper = told(model, input_dims={"terms": (0, None), "shift": 0})
    keywords = {"scale": torch.tensor(2.0), "shift": leaf(10, 10), "sign": -1}
    assert_wrapper_matches(wrapper, model, tokens, leaf(10, 10), leaf(10), **keywords)


@pytest.mark.parametrize("kind", [list, tuple, torch.tensor, lambda n: torch.tensor(n).numpy()])
def test_lengths_of_any_type_are_split_in_order(kind):
    model, tokens, lengths = Model(from_packing), torch.randint(30, (7, 5)), [7, 2, 5, 1, 3]
    assert_close(
        told(model, input_dims={"extra": 0})(tokens, kind(lengths)), model(tokens, lengths)
    )
    with pytest.raises(ValueError, match="not told where extra"):
        told(model)(tokens, kind(lengths))


def test_output_dims():
    model, tokens = Model(lambda m, x: Scored(m.steps(x), m.last(x))), torch.randint(30, (10, 20))
    for dims in [(1, 0), [-2, 0], Scored(1, 0)]:
        result = told(model, output_dims=dims)(tokens)
        assert_close((result.steps, result.last), (model.steps(tokens), model.last(tokens)))
    with pytest.raises(ValueError, match=r"output_dims puts the batch of result\.last in dim"):
        told(model, output_dims=1)(tokens[:, :8])
    with pytest.raises(ValueError, match="output_dims must have the structure"):
        told(model, output_dims=(1, 0, 0))(tokens)


def test_a_model_may_view_its_input_and_its_errors_reach_the_caller():
    model, tokens = Model(lambda m, x: m.last(x.view(-1).view(7, 5))), torch.randint(30, (7, 10))
    assert_close(told(model)(tokens), model.last(tokens))
    with pytest.raises(RuntimeError, match="invalid for input of size 28"):
        told(model)(tokens[:, :8].contiguous())


def test_threads_share_a_wrapper_and_leave_the_model_alone():
    model, tokens = Model(Model.last), torch.randint(30, (7, 6))
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(told(model), [tokens] * 4)), [model(tokens)] * 4)
    assert all(module.training for module in model.modules())


def test_a_pickled_wrapper_keeps_its_statements():
    options = {"batch_first": False, "input_dims": {"extra": 1}, "output_dims": 0}
    wrapper = pickle.loads(pickle.dumps(parallel.DataParallel(Model(Model.last), **options)))
    assert {name: getattr(wrapper, name) for name in options} == options
