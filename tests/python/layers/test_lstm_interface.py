"""What nn.LSTM documents and what its users do. Every test runs on it and on our layers."""

import copy
import functools
import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

from helpers import assert_close, assert_equal, leaf
from torchqrnn_cpp import DropInLSTM, QuasiLSTM

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.fixture(
    params=[nn.LSTM, QuasiLSTM, DropInLSTM, functools.partial(DropInLSTM, stages=2)],
    ids=["LSTM", "QuasiLSTM", "one stage", "two stages"],
)
def kind(request):
    return request.param


@pytest.mark.parametrize(
    ("layers", "batch_first", "bidirectional", "proj_size", "batch"),
    list(itertools.product([1, 2], [False, True], [False, True], [0, 2], [(), (3,)])),
)
def test_shapes_and_last_states(kind, device, layers, batch_first, bidirectional, proj_size, batch):
    lstm = kind(4, 6, layers, True, batch_first, 0.0, bidirectional, proj_size, device)
    directions, size = 1 + bidirectional, proj_size or 6
    leading = (*batch, 5) if batch_first else (5, *batch)
    x = torch.randn(*leading, 4, device=device)
    output, (h_n, c_n) = result = lstm(x)
    assert output.shape == (*leading, directions * size)
    assert h_n.shape == (layers * directions, *batch, size)
    assert c_n.shape == (layers * directions, *batch, 6)
    steps = output.transpose(0, 1) if batch_first and batch else output
    assert_equal(h_n[-directions], steps[-1, ..., :size])
    if bidirectional:
        assert_equal(h_n[-1], steps[0, ..., size:])
    assert_close(lstm(x, [torch.zeros_like(h_n), torch.zeros_like(c_n)]), result)
    (output.sum() + h_n.sum() + c_n.sum()).backward()
    assert all(parameter.grad is not None for parameter in lstm.parameters())


@pytest.mark.parametrize("lengths", [(5, 3, 1), (2, 5, 3)])
@pytest.mark.parametrize("proj_size", [0, 2])
def test_packed_sequences_equal_each_alone(kind, device, lengths, proj_size):
    lstm = (
        kind(4, 6, 2, bidirectional=True, proj_size=proj_size, batch_first=True).to(device).double()
    )
    sequences = [leaf(length, 4, device=device) for length in lengths]
    h, c = leaf(4, 3, proj_size or 6, device=device), leaf(4, 3, 6, device=device)
    packed = pack_sequence(sequences, enforce_sorted=lengths[0] == 5)
    output, (h_n, c_n) = lstm(packed, (h, c))
    assert_equal(output.batch_sizes, packed.batch_sizes)
    for b, (sequence, actual) in enumerate(zip(sequences, unpack_sequence(output), strict=True)):
        alone = lstm(sequence, (h[:, b].contiguous(), c[:, b].contiguous()))
        assert_close((actual, (h_n[:, b], c_n[:, b])), alone)


@pytest.mark.parametrize("layers", [1, 2])
def test_a_language_model_carries_and_detaches_its_state(kind, device, layers):
    lstm = kind(4, 6, layers).to(device).double()
    x = leaf(3, 8, 4, device=device).detach().transpose(0, 1)
    weight = next(lstm.parameters())
    state = tuple(weight.new_zeros(lstm.num_layers, 3, lstm.hidden_size) for _ in range(2))
    outputs = []
    for piece in x.split([3, 1, 4]):
        lstm.flatten_parameters()
        output, state = lstm(piece, state)
        output.view(-1, 6).sum().backward()
        outputs.append(output)
        for part in state:
            part.detach_()
    assert_close((torch.cat(outputs), state), lstm(x))
    assert state[0].view(layers, 1, 3, 6).shape[1] == 1


def test_attributes_and_initialisation_loops(kind):
    lstm = kind(input_size=4, hidden_size=16, num_layers=2, dropout=0.25, bidirectional=True)
    names = (
        "mode input_size hidden_size num_layers bias batch_first dropout bidirectional proj_size"
    )
    assert [getattr(lstm, name) for name in names.split()] == [
        "LSTM",
        4,
        16,
        2,
        True,
        False,
        0.25,
        True,
        0,
    ]
    assert "4, 16, num_layers=2, dropout=0.25, bidirectional=True" in repr(lstm)
    assert 0.2 < lstm.weight_ih_l1_reverse.abs().max() <= 0.25
    assert lstm.all_weights[1][0] is lstm.weight_ih_l0_reverse
    assert lstm.weight_ih_l1.size(1) == 32
    for name, parameter in lstm.named_parameters():
        if "weight_ih" in name:
            nn.init.xavier_uniform_(parameter)
        elif "weight_hh" in name:
            nn.init.orthogonal_(parameter)
        else:
            nn.init.zeros_(parameter)
    assert not lstm(torch.zeros(3, 2, 4))[0].any()


def test_the_second_block_of_the_bias_keeps_the_cell(kind, device):
    lstm = kind(4, 6).to(device).requires_grad_(False)
    lstm.bias_ih_l0[6:12] = 50
    x, big = torch.randn(3, 2, 4, device=device), torch.full((1, 2, 6), 1000.0, device=device)
    # QuasiLSTM turns each pair of units, so it is the pair's length that is kept.
    assert (lstm(x, (big * 0, big))[1][1].view(-1, 2).norm(dim=1) > 990 * 2**0.5).all()


def test_dropout_only_in_training(kind, device):
    lstm, x = kind(4, 6, 2, dropout=0.5).to(device), torch.randn(5, 3, 4, device=device)
    assert not torch.equal(lstm(x)[0], lstm(x)[0])
    lstm.eval()
    assert_equal(lstm(x), lstm(x))
    with pytest.warns(UserWarning, match="num_layers=1"):
        kind(4, 6, dropout=0.5)


def test_copies_and_checkpoints(kind):
    lstm, x = kind(4, 6, 2, bias=False), torch.randn(5, 3, 4)
    loaded = kind(4, 6, 2, bias=False)
    loaded.load_state_dict(lstm.state_dict())
    for other in (loaded, copy.deepcopy(lstm), pickle.loads(pickle.dumps(lstm))):
        assert_equal(other(x), lstm(x))


def test_weight_drop_and_weight_norm(kind):
    lstm, x = kind(4, 6), torch.randn(5, 3, 4)
    expected = lstm(x)
    assert_close(
        nn.utils.parametrizations.weight_norm(copy.deepcopy(lstm), "weight_ih_l0")(x), expected
    )
    raw = lstm.weight_ih_l0
    del lstm._parameters["weight_ih_l0"]
    lstm.weight_ih_l0 = raw * 0
    assert_close(lstm(x), lstm(x * 0))


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda kind: kind(4, 0), ValueError),
        (lambda kind: kind(4, 6.0), TypeError),
        (lambda kind: kind(4, 6, 2, dropout=2), ValueError),
        (lambda kind: kind(4, 6, proj_size=6), ValueError),
        (lambda kind: kind(4, 6)(torch.ones(1, 5, 3, 4)), ValueError),
        (lambda kind: kind(4, 6)(torch.ones(5, 3, 4).double()), ValueError),
        (lambda kind: kind(4, 6)(torch.ones(5, 3, 2)), RuntimeError),
        (lambda kind: kind(4, 6)(torch.ones(5, 3, 4), (torch.ones(1, 1, 6),) * 2), RuntimeError),
        (lambda kind: kind(4, 6)(torch.ones(5, 4), (torch.ones(1, 1, 6),) * 2), RuntimeError),
    ],
)
def test_errors(kind, call, error):
    with pytest.raises(error):
        call(kind)
