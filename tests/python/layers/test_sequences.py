"""Resets, lengths and packing: each piece of each sequence gives what it gives alone."""

import random
from functools import partial

import pytest
import torch
from torch import func, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import reference
from helpers import (
    DTYPES,
    assert_close,
    assert_equal,
    assert_same_with_gradients,
    call_packed,
    gradients,
    leaf,
    tensors,
    with_nan_padding,
)
from models import quasi_state, random_input, random_stack
from torchqrnn_cpp import QRNN, DropInLSTM, QRNNLayer, QRNNState, QuasiGRU, QuasiLSTM

FORMS = ["whole", "padded", "gathered", "packed"]
each_lstm = pytest.mark.parametrize("kind", [QuasiLSTM, DropInLSTM])


class Batch:
    """A random batch in one of the forms that the stack treats differently."""

    def __init__(self, draw, module, form, device):
        self.form, self.batch_first = form, module.batch_first
        self.steps, size = draw.choice([1, 2, 5, 19, 37]), draw.randint(1, 4)
        shortest = {"whole": self.steps, "packed": 1}.get(form, 0)
        self.lengths = [draw.randint(shortest, self.steps) for _ in range(size)]
        x = random_input(module, self.steps, self.lengths, device)
        self.x = x.detach().to(next(module.parameters()).dtype).requires_grad_()
        resets = torch.rand(self.x.shape[:2]) < draw.choice([0.05, 0.3, 1])
        self.resets = None if form == "packed" or draw.random() < 0.2 else resets
        self.places = [draw.choice(["cpu", device]) for _ in range(2)]

    def run(self, module, state):
        if self.form == "packed":
            return call_packed(module, self.x, self.lengths, state, batch_first=self.batch_first)
        x, resets, time = self.x, self.resets, int(self.batch_first)
        if self.form == "gathered":
            # So much more padding that the real steps are gathered, on any device.
            steps = 2**22 if x.is_cuda else 2**13
            more = (0, steps) if self.batch_first else (0, 0, 0, steps)
            x = nn.functional.pad(x, (0, 0, *more), value=torch.nan)
            resets = None if resets is None else nn.functional.pad(resets, more, value=True)
        output, state = module(
            x,
            state,
            lengths=None if self.form == "whole" else torch.tensor(self.lengths).to(self.places[0]),
            resets=None if resets is None else resets.to(self.places[1]),
        )
        assert not output.narrow(time, self.steps, output.size(time) - self.steps).any()
        return output.narrow(time, 0, self.steps), state


def slopes(results, sources):
    """Gradients that have their own, and so come from the decomposed operators."""
    loss = sum(result.square().sum().cpu() for result in tensors(results))
    return torch.autograd.grad(loss, sources, create_graph=True, materialize_grads=True)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("form", FORMS)
def test_qrnn_equals_its_pieces(device, form, seed):
    draw = random.Random(f"{form} {seed}")
    streams = seed % 2 == 1
    fixed = {"bidirectional": False, "reverse": seed % 4 == 1} if streams else {}
    module = random_stack(draw, device, **fixed)
    batch = Batch(draw, module, form, device)
    rows = (len(module.all_layers()), len(batch.lengths))
    cell = leaf(*rows, module.hidden_size, device=device) if draw.random() < 0.8 else None
    size = max(layer.history_size for layer in module.layers)
    history = leaf(*rows, size, device=device) if streams and draw.random() < 0.8 else None
    if seed % 6 >= 4:
        hooked = draw.choice(module.all_layers())
        draw.choice([hooked, hooked.linear]).register_forward_hook(lambda *_: None)
        # A hooked linear is called on all the padding.
        batch.form = "padded" if form == "gathered" else form

    def both():
        expected = reference.qrnn(module, batch.x, cell, history, batch.lengths, batch.resets)
        actual = batch.run(module, QRNNState(cell, history) if streams else cell)
        return actual, expected[: 2 + streams]

    sources = tensors([batch.x, cell, history, *module.parameters()])
    assert_same_with_gradients(*both(), sources)
    if seed % 3 == 0:
        assert_same_with_gradients(*(slopes(results, sources) for results in both()), sources)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", [QuasiLSTM, QuasiGRU, DropInLSTM])
def test_a_replacement_for_torchs_layer_equals_its_pieces(device, kind, form, seed):
    draw = random.Random(f"{form} {seed}")
    options = {"bias": draw.random() < 0.5, "batch_first": draw.random() < 0.5}
    options.update({draw.choice(["bidirectional", "carry_history"]): True})
    options.update(window=draw.randint(1, 4), zoneout=0.25)
    if kind is not QuasiGRU:
        options["proj_size"] = draw.choice([0, 3])
    like = {"device": device, "dtype": draw.choice([torch.float32, torch.float64])}
    module = kind(3, draw.choice([4, 5]), draw.randint(1, 2), **options, **like).eval()
    batch = Batch(draw, module, form, device)
    hx, state = quasi_state(module, len(batch.lengths), **like) if seed % 4 else (None, {})
    expected = reference.drop_in_lstm(
        module, batch.x, lengths=batch.lengths, resets=batch.resets, **state
    )
    sources = [batch.x, *state.values(), *module.parameters()]
    assert_same_with_gradients(batch.run(module, hx), expected, sources)


@each_lstm
def test_an_unbatched_sequence(device, kind):
    module = kind(3, 4, 2, window=2, bidirectional=True, batch_first=True).to(device).double()
    x, resets = leaf(9, 3, device=device), torch.arange(9) % 4 == 3
    output, h, c = reference.drop_in_lstm(module, x[None], None, [8], resets[None])
    for lengths in ([8], torch.tensor(8)):
        assert_close(module(x, lengths=lengths, resets=resets), (output[0], h[:, 0], c[:, 0]))


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_saved_history_is_the_last_pieces(device, reverse, hooked):
    layer = QRNNLayer(3, 4, True, window=4, reverse=reverse, batch_first=True).to(device).double()
    if hooked:
        layer.linear.register_forward_hook(lambda *_: None)
    stack, history = QRNN(3, 4, batch_first=True, layers=[layer]), None
    for _ in range(6):
        x, resets = leaf(5, 3, 3, device=device), torch.rand(5, 3) < 0.3
        lengths = torch.randint(0, 4, (5,)).tolist()
        *expected, history = reference.qrnn(stack, x, None, history, lengths, resets)
        assert_close(layer(x, lengths=lengths, resets=resets), expected)
        assert_close(layer.prevX.transpose(0, 1).flatten(1)[None], history)


def test_resets_anywhere_in_a_stream_of_pieces(device):
    module = QRNN(3, 4, 2, window=3, device=device).double()
    x, resets = leaf(12, 6, 3, device=device), torch.rand(12, 6) < 0.25
    outputs, state = [], None
    for piece, flags in zip(*(part.split([1, 1, 0, 3, 2, 5]) for part in (x, resets)), strict=True):
        output, state = module.stream(piece, state, resets=flags)
        outputs.append(output)
    expected = reference.qrnn(module, x, resets=resets)
    assert_same_with_gradients((torch.cat(outputs), state), expected, [x, *module.parameters()])


@pytest.mark.parametrize("path", ["fused", "decomposed"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("form", ["resets", "packed"])
@pytest.mark.parametrize("sizes", [(700, 8), (60, 7)], ids=str)
@pytest.mark.parametrize(
    "kind", [QuasiLSTM, partial(QRNN, input_gate=True)], ids=["QuasiLSTM", "QRNN"]
)
def test_nan_stays_in_its_piece(device, kind, sizes, form, poison, path):
    steps, units = sizes
    module = kind(3, units, 2, window=3, bidirectional=True, device=device)
    lengths = [steps, 33, 17, 16, 1]
    x, cell = torch.randn(steps, 5, 3, device=device), torch.randn(4, 5, units, device=device)
    resets = (torch.rand(steps, 5, device=device) < 0.1) & (form == "resets")
    resets[0] = form == "resets"
    pieces = resets.cumsum(0) + torch.arange(5, device=device)
    sick = (pieces % 2 == 0)[..., None]
    sick_cell = torch.zeros_like(cell, dtype=torch.bool)
    sick_cell[0::2] = True if form == "resets" else sick[0]
    sick_cell[1::2] = torch.stack([sick[length - 1, b] for b, length in enumerate(lengths)])

    def healthy_results(x, cell):
        state = (cell, cell) if kind is QuasiLSTM else cell

        def run(x):
            if form == "resets":
                return module(x, state, lengths=lengths, resets=resets)[0]
            return pad_packed_sequence(module(pack_padded_sequence(x, lengths), state)[0])[0]

        output = run(x.requires_grad_())
        weights = torch.full_like(output, 1).where(~sick, x.detach()[..., :1])
        (grad,) = torch.autograd.grad(output, x, weights, create_graph=path == "decomposed")
        if path == "decomposed" and form == "resets":
            output = func.vmap(run)(x[None])[0]
        return output.masked_fill(sick, 0), grad.masked_fill(sick, 0), output

    *expected, _ = healthy_results(x.clone(), cell)
    *actual, output = healthy_results(
        x.masked_fill(sick, poison), cell.masked_fill(sick_cell, poison)
    )
    assert output.isnan().any()
    assert_equal(actual, expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("pooling", ["f", "fo", "ifo"])
@pytest.mark.parametrize("shape", [(300, 3, 5), (1100, 2, 8), (50, 4, 36)], ids=str)
@pytest.mark.parametrize("ragged", [False, True])
def test_the_kernels_in_every_dtype(device, ragged, shape, pooling, dtype):
    """With a zoneout mask, and a ragged batch whose tokens lie in any order."""
    draw = random.Random(f"{ragged} {shape} {pooling} {dtype}")
    (steps, batch, units), count, reverse = shape, len(pooling) + 1, draw.random() < 0.5
    lengths = torch.tensor([steps, *(draw.randint(1, steps) for _ in range(batch - 1))])
    gates = leaf(steps, batch, count * units, device=device, dtype=dtype)
    with torch.no_grad():
        gates[..., units : 2 * units] -= 3
    with_nan_padding(gates, lengths)
    cell = leaf(1, batch, units, device=device, dtype=torch.promote_types(dtype, torch.float32))
    mask, resets = torch.rand(shape) < 0.7, torch.rand(steps, batch) < 0.02
    expected = reference.pool(gates, count, cell, lengths, mask, reverse, False, resets)

    given, layout = (gates, mask, resets), (lengths, None, None)
    if ragged:
        owners, times = (torch.arange(steps) < lengths[:, None]).nonzero().T
        order = torch.randperm(len(owners))
        given = [part[times[order], owners[order], None] for part in given]
        bounds = nn.functional.pad(lengths.cumsum(0), (1, 0))
        layout = (None, torch.stack([order.argsort(), owners]).int(), bounds.int())
        expected = (expected[0][times[order], owners[order], None], *expected[1:])
    x, mask, resets, lengths, *tables = (
        None if part is None else part.to(device) for part in (*given, *layout)
    )
    actual = torch.ops.torchqrnn._sequence_scan(
        x, None, cell, mask, count, False, 1.0, True, lengths, resets, *tables, False, reverse
    )
    assert_same_with_gradients(actual[:3], expected, (gates, cell), dtype)


@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize("kind", [QuasiLSTM, QRNN])
def test_threads_do_not_change_a_packed_result(kind, threads):
    module = kind(2, 40, bidirectional=True).double()
    x = leaf(1500, 6, 2)
    before = torch.get_num_threads()
    for lengths in ([1500, 9, 8, 3, 1, 1], [700, 650, 600, 500, 333, 17]):
        results = []
        try:
            for count in (1, threads):
                torch.set_num_threads(count)
                output = module(pack_padded_sequence(x, lengths))
                results.append((output, gradients(output, [x])))
        finally:
            torch.set_num_threads(before)
        assert_close(*results)


@pytest.mark.parametrize("path", ["fused", "decomposed"])
@pytest.mark.parametrize("steps", [0, 3, 300])
@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_an_empty_sequence_returns_its_state_whatever_it_holds(device, poison, steps, path):
    x = torch.randn(steps, 2, 3, device=device)
    state = torch.full((2, 2, 4), poison, device=device, requires_grad=True)
    modules = [
        kind(3, 4, bidirectional=True, device=device)
        for kind in (QuasiLSTM, DropInLSTM, QuasiGRU, QRNN)
    ]

    def last_states(state):
        pairs = zip(modules, [(state, state), (state, state), state, state], strict=True)
        return tensors([module(x, given, lengths=[0, 0])[1] for module, given in pairs])

    if path == "decomposed":
        results = [result[0] for result in func.vmap(last_states)(state[None])]
    else:
        results = last_states(state)
        grads = [torch.autograd.grad(r, state, state, retain_graph=True)[0] for r in results]
        results = [*results, *grads]
    torch.testing.assert_close(results, [state] * len(results), equal_nan=True)


@each_lstm
def test_torch_func_over_a_packed_batch(device, kind):
    module = kind(3, 4, 2, bidirectional=True, window=2, proj_size=2).to(device).double()
    packed = pack_padded_sequence(leaf(6, 3, 3, device=device), [2, 6, 5], enforce_sorted=False)

    def loss(data):
        output, state = module(PackedSequence(data, *packed[1:]))
        return sum(result.sin().sum() for result in tensors([output, state]))

    samples = torch.stack([packed.data, packed.data.cos()]).detach().requires_grad_()
    expected = torch.autograd.grad(sum(map(loss, samples)), samples)
    assert_close(func.vmap(func.grad(loss))(samples), expected)


def test_a_users_layer_gets_resets_in_its_own_layout(device):
    class Marker(nn.Module):
        def forward(self, x, hidden, *, lengths=None, resets=None):
            assert (lengths.device, resets.device) == (x.device, x.device)
            return x + resets[..., None], x[-1]

    module = QRNN(3, 3, batch_first=True, layers=[Marker()])
    x, resets = leaf(2, 5, 3, device=device), torch.rand(2, 5) < 0.5
    assert_equal(module(x, lengths=[5, 5], resets=resets)[0], x + resets[..., None].to(device))


@pytest.mark.cuda
@pytest.mark.parametrize("kind", [QuasiLSTM, QRNN, DropInLSTM])
def test_no_call_waits_for_the_gpu(kind):
    module = kind(8, 512, 2, window=3, bidirectional=True, device="cuda")
    x, resets = leaf(900, 4, 8, device="cuda", dtype=torch.float32), torch.rand(900, 4) < 0.1
    packed = pack_padded_sequence(x.detach(), [3, 900, 5, 7], enforce_sorted=False)
    calls = [
        {"input": packed},
        {"input": x, "resets": resets.cuda()},
        {"input": x, "resets": resets, "lengths": [900, 900, 890, 3]},
        {"input": x, "resets": resets, "lengths": [900, 0, 9, 3]},
    ]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for arguments in calls:
            sum(result.sum() for result in tensors(module(**arguments))).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()
