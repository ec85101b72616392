"""DataParallel gives one device's result, or says why it cannot."""

import dataclasses
import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence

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
    forget_mult,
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


@two_gpus
def test_data_parallel_refusals():
    module, x = QRNN(3, 4, window=2, save_prev_x=True).cuda(), torch.randn(5, 4, 3).cuda()
    for wrapper in (nn.DataParallel(module, dim=1), parallel.DataParallel(module)):
        with pytest.raises(RuntimeError, match="stream"):
            wrapper(x)
    assert module.layers[0].prevX is None
    with pytest.raises(RuntimeError, match="hidden must have a batch of 4"):
        parallel.DataParallel(module)(x, torch.ones(1, 3, 4).cuda())


class Model(nn.Module):
    """`function(model, input, ...)` is its forward."""

    def __init__(self, function, width=4, classes=10, layers=1, batch_first=False):
        super().__init__()
        self.embed = nn.Embedding(30, width)
        self.rnn = DropInLSTM(width, width, layers, batch_first=batch_first)
        self.head = nn.Linear(width, classes)
        self.function = function
        self.double()

    def forward(self, tokens, *args, **kwargs):
        return self.function(self, tokens, *args, **kwargs)

    def steps(self, tokens, state=None):
        return self.head(self.rnn(self.embed(tokens), state)[0])

    def last(self, tokens, state=None):
        return self.head(self.rnn(self.embed(tokens), state)[1][0][-1])

    @property
    def batch_dim(self):
        return 0 if self.rnn.batch_first else 1


def from_lengths(model, tokens, lens):
    packed = pack_padded_sequence(model.embed(tokens), lens, model.rnn.batch_first, False)
    return model.head(model.rnn(packed)[1][0][-1])


def step_by_step(model, tokens):
    state = None
    for step in tokens.T.split(1, 1 - model.batch_dim):
        output, state = model.rnn(model.embed(step), state)
    return output


def with_context(model, tokens, context):
    return model.last(tokens) + model.head(context)


def with_targets(model, tokens, targets):
    return model.steps(tokens).gather(2, targets[..., None] % model.head.out_features)


RIGHT = {
    "last": Model.last,
    "steps": Model.steps,
    "classes first": lambda m, tokens: m.steps(tokens).permute(2, 0, 1),
    "batch last": lambda m, tokens: m.steps(tokens).movedim(m.batch_dim, 2),
    "nested": lambda m, tokens: {"all": m.rnn(m.embed(tokens)), "name": "x", "y": [m.last(tokens)]},
    "a list by sequence": lambda m, tokens: list(m.last(tokens)),
    "sequence by sequence": lambda m, tokens: torch.cat(
        [m.last(one) for one in tokens.split(1, m.batch_dim)]
    ),
    "lens": from_lengths,
    "state": lambda m, tokens, state: m.last(tokens, state),
    "context": with_context,
    "targets": with_targets,
}
REFUSABLE = {
    "flattened": lambda m, tokens: m.steps(tokens).flatten(0, 1),
    "without a batch": lambda m, tokens: m.last(tokens).sum(0),
    "pairs": lambda m, tokens: m.last(tokens) @ m.last(tokens).T,
    "a count": lambda m, tokens: (m.last(tokens), tokens.numel()),
    "transposes": lambda m, tokens: m.steps(tokens.T).transpose(0, 1),
    "transposes and steps": step_by_step,
    "transposes for forget_mult": lambda m, tokens: forget_mult(
        *[m.embed(tokens.T).sigmoid()] * 2, batch_first=m.rnn.batch_first
    ),
}


def result_or_message(call, *args):
    try:
        return call(*args), None
    except (RuntimeError, ValueError) as error:
        return None, str(error)


@pytest.mark.parametrize("kind", [*RIGHT, *REFUSABLE])
@pytest.mark.filterwarnings("ignore:DataParallel ran this call on one device")
def test_sizes_that_coincide_change_nothing(kind):
    generator, split = random.Random(kind), 0
    for _ in range(40):
        devices, shard = generator.randint(2, 3), generator.randint(1, 3)
        batch = devices * shard + generator.choice([0, 0, 0, 1])
        steps, width, classes, layers = generator.choices([shard, shard, shard + 1, batch], k=4)
        model = Model((RIGHT | REFUSABLE)[kind], width, classes, layers, generator.random() < 0.5)
        tokens = torch.randint(30, (batch, steps) if model.rnn.batch_first else (steps, batch))
        extra = {
            "lens": [[generator.randint(1, steps) for _ in range(batch)]],
            "state": [(leaf(layers, batch, width), leaf(layers, batch, width))],
            "context": [leaf(batch, width)],
            "targets": [torch.randint_like(tokens, 30)],
        }.get(kind, [])
        wrapper, expected = OnCpus(model, devices), model(tokens, *extra)
        actual, message = result_or_message(wrapper, tokens, *extra)
        if message is None:
            assert_same_with_gradients(actual, expected, list(model.parameters()))
        else:
            assert kind in REFUSABLE, message
            assert ("batch_first" if "transposes" in kind else "output_dims") in message
        split += wrapper.runs != [1]
    assert split >= 10


@pytest.mark.parametrize("order", ORDERS)
def test_a_model_of_ones_own_on_two_devices(order):
    tokens, lens = torch.randint(30, (7, 20), device=order[0]), [7, 2, 5, 1] * 5
    model = Model(from_lengths).to(order[0])
    assert_wrapper_matches(parallel.DataParallel(model, order), model, tokens, lens)
    model.function = REFUSABLE["transposes"]
    if len(order) > 1:
        with pytest.raises(ValueError, match="batch_first=True"):
            parallel.DataParallel(model, order)(tokens)
    assert_wrapper_matches(parallel.DataParallel(model, order, batch_first=True), model, tokens)


def test_a_batch_of_a_mean_loss_is_split_evenly():
    def with_loss(model, tokens):
        scores = model.last(tokens)
        return (scores.square().mean(), scores, list(scores)) if model.training else scores.T

    model, tokens = Model(with_loss), torch.randint(30, (7, 20))
    wrapper = OnCpus(model)
    for runs in (1, 2):
        loss, *rest = wrapper(tokens)
        assert (loss.shape, len(wrapper.runs)) == ((2,), runs)
        assert_close((loss.mean(), rest), model(tokens))
    assert_close(wrapper.eval()(tokens), model(tokens))


def test_a_model_that_squeezes_gets_no_shard_of_one():
    tokens, model = torch.randint(30, (7, 4)), Model(lambda m, own: m.last(own).squeeze())
    wrapper = OnCpus(model)
    assert_close(wrapper(tokens), model(tokens))
    with pytest.warns(UserWarning, match="on one device") as caught:
        assert_close(wrapper(tokens[:, :3]), model(tokens[:, :3]))
    assert (wrapper.runs, caught[0].filename) == ([2, 1], __file__)


def test_models_that_fix_their_batch_size_keep_working():
    tokens = torch.randint(30, (7, 10))
    for size, runs, message in [(5, [2], "unchecked"), (10, [1], "on one device")]:
        model = Model(lambda m, own, size: m.last(own.view(7, size)))
        wrapper = OnCpus(model)
        with pytest.warns(UserWarning, match=f"{message}.*RuntimeError: shape"):
            assert_close(wrapper(tokens, size), model.last(tokens))
        assert wrapper.runs == runs


def test_lengths_that_must_be_sorted_are_split():
    def packs(model, tokens, lens):
        return model.rnn(pack_padded_sequence(model.embed(tokens), lens))[1]

    model, tokens, lens = Model(packs), torch.randint(30, (7, 5)), [7, 5, 4, 2, 1]
    wrapper = OnCpus(model)
    assert_wrapper_matches(wrapper, model, tokens, lens)
    assert wrapper.runs == [2]


def test_a_model_of_ones_own_takes_and_returns_packed_sequences():
    model = Model(lambda m, packed, state: m.rnn(packed, state))
    packed = pack_sequence([leaf(n, 4).detach() for n in (2, 7, 1, 4)], False)
    wrapper = OnCpus(model)
    assert_wrapper_matches(wrapper, model, packed, (leaf(1, 4, 4), leaf(1, 4, 4)))
    assert wrapper.runs == [2]


def test_an_unbatched_call_runs_as_it_is():
    model, tokens = Model(lambda m, own: m.steps(own).sum()), torch.randint(30, (8,))
    assert_close(OnCpus(model)(tokens), model(tokens))


def test_cutting_time_before_packing_is_caught():
    def transposes_and_packs(model, tokens, lens):
        packed = pack_padded_sequence(model.embed(tokens.T), lens)
        return pad_packed_sequence(model.rnn(packed)[0], True, total_length=tokens.size(1))[0]

    with pytest.raises(ValueError, match="batch_first=True"):
        OnCpus(Model(transposes_and_packs))(torch.randint(30, (3, 8)), [3, 2, 2])


@dataclasses.dataclass
class Scored:
    steps: torch.Tensor
    last: torch.Tensor


@pytest.mark.parametrize("batch_first", [None, False])
def test_output_dims(batch_first):
    def scored(model, given):
        seen.append(given.size(1))
        return Scored(model.steps(given), model.last(given))

    seen, model, tokens = [], Model(scored), torch.randint(30, (10, 20))
    for dims in [(1, 0), [-2, 0], Scored(1, 0)]:
        result = OnCpus(model, batch_first=batch_first, output_dims=dims)(tokens)
        assert_close((result.steps, result.last), (model.steps(tokens), model.last(tokens)))
    assert set(seen) == ({3, 4, 10} if batch_first is None else {10})
    with pytest.raises(RuntimeError, match=r"output_dims puts the batch of result\.last in dim"):
        OnCpus(model, batch_first=batch_first, output_dims=1)(tokens[:, :8])
    with pytest.raises(ValueError, match="output_dims must have the structure"):
        OnCpus(model, batch_first=batch_first, output_dims=(1, 0, 0))(tokens)


def test_cutting_time_is_caught_in_even_shards_too():
    wrapper = OnCpus(Model(REFUSABLE["transposes"]), batch_first=False, output_dims=1)
    with pytest.raises(ValueError, match="batch_first=True"):
        wrapper(torch.randint(30, (6, 8)))


def test_an_argument_that_could_be_split_two_ways_is_named():
    model, tokens, context = Model(with_context), torch.randint(30, (7, 4)), leaf(4, 4)
    with pytest.warns(UserWarning, match="cannot tell where context has its batch of 4"):
        assert_wrapper_matches(OnCpus(model), model, tokens, context=context)
    with pytest.raises(RuntimeError, match="context must have a batch of 4"):
        OnCpus(model)(tokens, context=leaf(3, 5))
    with pytest.raises(TypeError, match="tokens must be a tensor or a PackedSequence"):
        OnCpus(model)(list(tokens))
    with pytest.raises(TypeError, match="needs an input to split"):
        OnCpus(model)()


@pytest.mark.parametrize("kind", [list, tuple, lambda lens: torch.tensor(lens).numpy()])
def test_any_list_with_an_entry_per_sequence_is_split(kind):
    model, tokens = Model(from_lengths), torch.randint(30, (7, 5))
    wrapper = OnCpus(model)
    assert_close(wrapper(tokens, kind([7, 2, 5, 1, 3])), model(tokens, [7, 2, 5, 1, 3]))
    assert wrapper.runs == [2]


def test_transposed_resets_and_a_result_packed_anew_are_refused():
    with pytest.raises(RuntimeError, match="resets must have a batch of 4"):
        OnCpus(QRNN(3, 4))(torch.ones(2, 4, 3), resets=torch.ones(4, 2, dtype=torch.bool))
    model = Model(lambda _, packed: pack_sequence([torch.ones(1)] * int(packed.batch_sizes[0])))
    with pytest.raises(TypeError, match="packed as its input is"):
        OnCpus(model)(pack_sequence([torch.ones(n) for n in (3, 2, 2)]))
