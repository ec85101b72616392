"""SequenceParallel's scenarios for distributed_worker.py."""

import copy
import itertools
import os
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.checkpoint import checkpoint

import reference
from helpers import assert_close, gradients, leaf, tensors, with_nan_padding
from models import quasi_state
from torchqrnn_cpp import QRNN, DropInLSTM, QRNNLayer, QRNNState, QuasiGRU, QuasiLSTM
from torchqrnn_cpp.parallel import SequenceParallel


def random_stack(draw):
    """Returns a stack, a state for three sequences or None, and its float64 loop."""
    flip = lambda: draw.random() < 0.5  # noqa: E731
    layers, window, both = draw.randint(1, 3), draw.choice([1, 2, 4]), flip()
    units = draw.choice([3, 8])
    options = {
        "window": window,
        "batch_first": flip(),
        "bidirectional": both,
        "bias": draw.random() < 0.8,
    }
    rows, streams = layers * (1 + both), flip() and not both
    if draw.random() < 0.4:
        module = draw.choice([QuasiLSTM, QuasiGRU])(
            8, units, layers, carry_history=streams, **options
        )
        hx, parts = quasi_state(module, 3) if flip() else (None, {})
        return module, hx, lambda x, **ragged: reference.drop_in_lstm(module, x, **parts, **ragged)
    if flip():
        outputs = draw.choice([0, 2])
        module = DropInLSTM(
            8,
            units,
            layers,
            proj_size=outputs,
            stages=draw.randint(1, 2),
            carry_history=streams,
            **options,
        )
        shapes = [outputs or units, units, (window - 1) * 8][: 2 + streams]
        state = tuple(leaf(rows, 3, size) for size in shapes) if flip() else None

        def loop(x, **ragged):
            h, c, *history = state or (None, None)
            history = history[0] if history else None
            return reference.drop_in_lstm(module, x, c, h=h, history=history, **ragged)

        return module, state, loop
    gates = draw.choice([{"output_gate": False}, {}, {"input_gate": True}])
    module = QRNN(8, units, layers, dense=flip(), reverse=flip() and not both, **gates, **options)
    cell = leaf(rows, 3, units) if flip() else None
    widest = max(layer.history_size for layer in module.layers)
    history = leaf(rows, 3, widest) if streams else None

    def loop(x, **ragged):
        return reference.qrnn(module, x, cell, history, **ragged)[: 2 + streams]

    return module, QRNNState(cell, history) if streams else cell, loop


def slow_to_forget(module):
    """So that a state reaches across several pieces."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if "bias" in name and "_hh" not in name:
                forget = parameter[module.hidden_size : 2 * module.hidden_size]
                forget += 3 if "_ih" in name else -3


def summed(tensor, group=None):
    total = tensor.detach().clone()
    dist.all_reduce(total, group=group)
    return total


def check_a_random_case(seed, device, sizes):
    draw, rank = random.Random(seed), dist.get_rank()
    torch.manual_seed(seed)
    module, state, loop = random_stack(draw)
    slow_to_forget(module.double())
    pieces = draw.choices(sizes, k=dist.get_world_size())
    steps, time = sum(pieces), int(module.batch_first)
    x = leaf(*((3, steps) if time else (steps, 3)), 8)
    lengths = [draw.randint(0, steps), steps, draw.randint(0, steps) // 3] if seed % 3 else None
    resets = torch.rand(x.shape[:2]) < 1.5 / max(*sizes) if seed % 2 else None
    with_nan_padding(x, lengths or [], time)
    own = lambda whole: None if whole is None else whole.split(pieces, time)[rank]  # noqa: E731
    expected = tensors(loop(x, lengths=lengths, resets=resets))

    wrapper = SequenceParallel(copy.deepcopy(module).to(device))
    given = torch.utils._pytree.tree_map_only(torch.Tensor, lambda part: part.to(device), state)
    actual = tensors(wrapper(own(x).to(device), given, lengths=lengths, resets=own(resets)))
    assert_close(actual, [own(expected[0]), *expected[1:]])

    # Each rank's loss has its piece of the output. One rank's has the state too.
    weights, has_state = torch.randn_like(expected[0]), rank == seed % len(pieces)
    losses = [(actual[0] * own(weights).to(device)).sum(), *actual[1:] * has_state]
    shared = [x, *tensors(state)]
    grads = gradients(losses, [*shared, *wrapper.parameters()])
    totals = [summed(grad.to(device)) for grad in grads[: len(shared)]]
    losses = [(expected[0] * weights).sum(), *expected[1:]]
    wanted = gradients(losses, [*shared, *module.parameters()])
    assert steps == 0 or wanted[0].any()
    assert_close([*totals, *grads[len(shared) :]], wanted)


def own_piece(whole, dim=0, group=None):
    return whole.tensor_split(dist.get_world_size(group), dim)[dist.get_rank(group)]


def sequence_equals_the_loop(device):
    warnings.filterwarnings("ignore", "With window > 1")
    for seed in range(90):
        check_a_random_case(seed, device, [0, 1, 2, 5])
    # A GPU summarises these in several chunks.
    for seed in range(90, 102):
        check_a_random_case(seed, device, [3, 41, 70])


def sequence_in_every_precision(device):
    # So that the whole module rounds its gates as the pieces do.
    os.environ["TORCHQRNN_PATH"] = "portable"
    for dtype, stages in itertools.product((torch.float32, torch.float16, torch.bfloat16), (1, 2)):
        torch.manual_seed(0)
        module = DropInLSTM(8, 12, stages=stages, window=2, forget_bias=5, bidirectional=True)
        x = leaf(400, 2, 8, device=device, dtype=torch.float32)
        wrapper = SequenceParallel(module.to(device))
        with torch.autocast(device.type, dtype, dtype != torch.float32):
            actual, expected = tensors(wrapper(own_piece(x))), tensors(module(x))
        assert [part.dtype for part in actual] == [dtype, torch.float32, torch.float32]
        assert_close(actual, [own_piece(expected[0]), *expected[1:]], dtype)
        grads = [torch.autograd.grad(y[0].float().sum(), x)[0] for y in (actual, expected)]
        assert_close(summed(grads[0]), grads[1], dtype)


def sequence_with_zoneout(device):
    torch.manual_seed(0)
    layer, x = QRNNLayer(3, 4, zoneout=0.9, output_gate=False).double(), leaf(160, 2, 3)
    piece = SequenceParallel(copy.deepcopy(layer).to(device))(own_piece(x).to(device))[0]
    pieces = [torch.empty_like(piece) for _ in range(dist.get_world_size())]
    dist.all_gather(pieces, piece.detach())
    changes = torch.cat(pieces).cpu().diff(dim=0, prepend=torch.zeros(1, 2, 4))
    mask = (changes.abs() > 1e-12).double()
    assert 0.03 < mask.mean() < 0.2
    cell, lengths = torch.zeros(2, 4).double(), torch.tensor([160, 160])
    expected = reference.pool(layer.linear(x), 2, cell, lengths, mask, False, False)[0]
    assert_close(piece, own_piece(expected))
    grads = [torch.autograd.grad(y.sum(), x)[0] for y in (piece, expected)]
    assert_close(summed(grads[0].to(device)), grads[1])


def sequence_with_one_seed_draws_a_mask_for_each_rank(device):
    """Every rank has the same piece, and cells that keep nothing: only the masks can differ."""
    for options in ({"zoneout": 0.5}, {"dropout": 0.5}):
        torch.manual_seed(0)
        module, x = QRNN(3, 8, 2, **options).to(device), leaf(20, 2, 3, device=device).float()
        wrapper, resets = SequenceParallel(module), torch.ones(20, 2, dtype=torch.bool)

        def call(x, wrapper=wrapper, resets=resets):
            return wrapper(x, resets=resets)[0]

        torch.manual_seed(1)
        piece = call(x)
        pieces = [torch.empty_like(piece) for _ in range(dist.get_world_size())]
        dist.all_gather(pieces, piece.detach())
        assert not any(one.equal(other) for one, other in itertools.combinations(pieces, 2))
        assert not call(x).equal(piece)
        torch.manual_seed(1)
        again = checkpoint(call, x, use_reentrant=False)
        assert_close((again, gradients(again, [x])), (piece, gradients(piece, [x])))


def sequence_keeps_a_nan_in_its_document(device):
    torch.manual_seed(0)
    module = DropInLSTM(3, 4, 2, stages=2, window=3, bidirectional=True).to(device).double()
    steps = 4 * dist.get_world_size()
    for start in range(1, steps):
        resets = (torch.arange(steps) == start)[:, None]
        for spoiled in (start - 1, start):
            x = torch.randn(steps, 1, 3).to(device).double()
            x[spoiled] = torch.nan
            actual = SequenceParallel(module)(own_piece(x), resets=own_piece(resets))[0]
            expected = own_piece(module(x, resets=resets)[0])
            torch.testing.assert_close(actual, expected, equal_nan=True)


def sequence_with_saved_history_hooks_and_no_batch(device):
    torch.manual_seed(dist.get_rank())
    wrapper = SequenceParallel(QRNN(3, 4, 2, window=3, save_prev_x=True).to(device).double())
    torch.manual_seed(0)
    alone = QRNN(3, 4, 2, window=3, save_prev_x=True).to(device).double()
    wrapper.module.register_forward_hook(lambda _, args, result: 2 * result[0])
    for x in torch.randn(2, 5, 2, 3).to(device).double():
        assert_close(wrapper(own_piece(x)), 2 * own_piece(alone(x)[0]))
    lstm = SequenceParallel(DropInLSTM(3, 4).to(device).double())
    with torch.no_grad():
        output, state = lstm.module(x[:, 0], lengths=torch.tensor(4))
        assert_close(lstm(own_piece(x[:, 0]), lengths=torch.tensor(4)), (own_piece(output), state))
    assert lstm(x[:, :0])[0].shape == (5, 0, 4)


def sequence_under_activation_checkpointing(device):
    torch.manual_seed(0)
    module = DropInLSTM(3, 4, 2, stages=2, window=2, bidirectional=True).to(device).double()
    wrapper, x = SequenceParallel(module), leaf(3, 2, 3, device=device)
    for reentrant in (False, True):
        module.zero_grad()
        piece = checkpoint(lambda own: wrapper(own)[0], own_piece(x), use_reentrant=reentrant)
        piece.sin().sum().backward()
        expected = torch.autograd.grad(module(x)[0].sin().sum(), list(module.parameters()))
        assert_close([parameter.grad for parameter in module.parameters()], expected)


def sequence_with_shared_parts(device):
    torch.manual_seed(0)
    same_map, tied, lstm = QRNN(4, 4, 2), QRNN(4, 4, 2), QuasiLSTM(4, 4, 2)
    same_map.layers[1].linear = same_map.layers[0].linear
    tied.layers[1].linear.weight = tied.layers[0].linear.weight
    lstm.weight_ih_l1 = lstm.weight_ih_l0
    x = leaf(8, 2, 4, device=device)
    for module in (QRNN(4, 4, layers=2 * [QRNNLayer(4, 4, window=2)]), same_map, tied, lstm):
        wrapper = SequenceParallel(module.to(device).double())
        before = dict(module.named_parameters(remove_duplicate=False))
        expected = torch.autograd.grad(module(x)[0].sin().sum(), list(before.values()))
        for _ in range(2):
            module.zero_grad()
            wrapper(own_piece(x))[0].sin().sum().backward()
            assert_close([parameter.grad for parameter in before.values()], expected)
            assert all(module.get_parameter(name) is own for name, own in before.items())


def sequence_in_a_compiled_model(device):
    torch.manual_seed(0)
    module, x = QuasiLSTM(3, 4, window=2).to(device).double(), leaf(8, 2, 3, device=device)
    wrapper = SequenceParallel(module)
    compiled = torch.compile(lambda piece: wrapper(piece.sin())[0].cos(), backend="eager")
    for _ in range(2):
        assert_close(compiled(own_piece(x)), own_piece(module(x.sin())[0].cos()))


def sequence_with_a_mask_on_each_ranks_weights(device):
    class Dropped(nn.Module):
        def forward(self, weight):
            return nn.functional.dropout(weight, 0.5)

    module = DropInLSTM(3, 4, stages=2).to(device)
    nn.utils.parametrize.register_parametrization(module, "weight_hh_l0", Dropped())
    torch.manual_seed(dist.get_rank())
    SequenceParallel(module)(torch.randn(3, 2, 3, device=device))[0].sum().backward()
    grads = [parameter.grad for parameter in module.parameters()]
    assert_close([summed(grad) / dist.get_world_size() for grad in grads], grads)


def sequence_disagreements(device):
    wrapper, is_odd = SequenceParallel(QRNN(3, 4, 2).to(device)), dist.get_rank() == 1
    x = torch.ones(5, 2, 3, device=device)
    for message, args, kwargs in [
        ("a batch of 1", (x[:, :1],), {}),
        ("3 features", (x[..., :2],), {}),
        ("input must be a tensor", ([1, 2],), {}),
        ("hidden must have shape", (x, x), {}),
        ("'no cells' where rank 1 has 'cells'", (x, x.new_ones(2, 2, 4)), {}),
        ("input with a gradient", (x.clone().requires_grad_(),), {}),
        (r"that begin \[3, 4\]", (x,), {"lengths": [3, 4]}),
        ("resets must have shape", (x,), {"resets": x[0] > 0}),
        ("PackedSequence", (pack_sequence([x[0]]),), {}),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=message):
            wrapper(*args, **kwargs) if is_odd else wrapper(x)
    with pytest.raises(
        RuntimeError, match=rf"lengths must lie in \[0, {5 * dist.get_world_size()}\]"
    ):
        wrapper(x, lengths=[1, 99])
    with pytest.raises(RuntimeError, match="second derivatives"):
        torch.autograd.grad(wrapper(x)[0].sum(), list(wrapper.parameters()), create_graph=True)
    if is_odd:
        wrapper.module.layers[1].linear.register_forward_hook(lambda *_: None)
    with pytest.raises((RuntimeError, TypeError), match="replaced or hooked"):
        wrapper(x)
    with pytest.raises(RuntimeError, match="same model on every rank"):
        SequenceParallel(QRNN(3, 4 + is_odd).to(device))


def sequence_rank_1_dies(device):
    output = SequenceParallel(QRNN(4, 4).to(device))(torch.ones(3, 2, 4, device=device))[0]
    if dist.get_rank() == 1:
        os._exit(0)
    with pytest.raises(RuntimeError, match="(?i)connection|timed out"):
        output.sum().backward()
