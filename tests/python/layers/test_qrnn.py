import copy
import itertools
import random

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import reference
from helpers import (
    assert_close,
    assert_equal,
    assert_same_with_gradients,
    call_packed,
    gradients,
    leaf,
)
from models import random_input, random_stack
from torchqrnn_cpp import QRNN, DropInLSTM, QRNNLayer, QRNNState


@pytest.mark.parametrize("seed", range(60))
def test_every_option_at_once(device, seed):
    draw = random.Random(seed)
    module = random_stack(draw, device)
    steps, batch = draw.choice([1, 2, 5, 19]), draw.randint(1, 4)
    form = draw.choice(["whole", "list", "tensor", "packed"])
    shortest = {"whole": steps, "packed": 1}.get(form, 0)
    lengths = [draw.randint(shortest, steps) for _ in range(batch)]
    x = random_input(module, steps, lengths, device)
    rows = module.num_layers * (1 + module.bidirectional)
    cell = leaf(rows, batch, module.hidden_size, device=device) if draw.random() < 0.7 else None
    if draw.random() < 0.3:
        for layer in module.all_layers():
            layer.linear.register_forward_hook(lambda *_: None)

    if form == "packed":
        actual = call_packed(module, x, lengths, cell, batch_first=module.batch_first)
    else:
        given = {
            "whole": None,
            "list": lengths,
            "tensor": torch.tensor(lengths, device=device).int(),
        }
        actual = module(x, cell, lengths=given[form])
    expected = reference.qrnn(module, x, cell, lengths=lengths)[:2]
    sources = [x, *module.parameters(), *([] if cell is None else [cell])]
    assert_same_with_gradients(actual, expected, sources)


@pytest.mark.parametrize("seed", range(30))
def test_streaming_in_pieces_equals_the_whole(device, seed):
    draw = random.Random(seed)
    module = random_stack(draw, device, bidirectional=False)
    lengths = [draw.randint(0, 12) if seed % 2 else 12 for _ in range(3)]
    x = random_input(module, 12, lengths, device)
    size = max(layer.history_size for layer in module.layers)
    first = state = QRNNState(
        leaf(module.num_layers, 3, module.hidden_size, device=device),
        leaf(module.num_layers, 3, size, device=device),
    )
    if seed % 3 == 0:
        module.layers[0].linear.register_forward_hook(lambda *_: None)
    time, outputs = int(module.batch_first), []
    for begin, end in itertools.pairwise([0, 0, 1, *sorted(draw.choices(range(1, 13), k=4)), 12]):
        left = (
            [min(max(length - begin, 0), end - begin) for length in lengths] if seed % 2 else None
        )
        output, state = module.stream(x.narrow(time, begin, end - begin), state, lengths=left)
        outputs.append(output)
    expected = reference.qrnn(module, x, *first, lengths=lengths)
    sources = [x, *first, *module.parameters()]
    assert_same_with_gradients((torch.cat(outputs, time), state), expected, sources)


def test_a_reversed_stack_streams_from_the_end(device):
    module = QRNN(3, 4, 2, window=3, reverse=True, device=device).double()
    x = leaf(7, 2, 3, device=device)
    late, state = module.stream(x[6:])
    early, state = module.stream(x[:6], state)
    assert_close((torch.cat([early, late]), state), reference.qrnn(module, x))


def test_a_state_can_be_reordered_and_stored(device, tmp_path):
    module = QRNN(3, 4, 2, window=[3, 1], device=device).double()
    x, order = leaf(6, 3, 3, device=device), torch.tensor([2, 2, 0], device=device)
    torch.save(module.stream(x[:4])[1].map(torch.Tensor.detach), tmp_path / "state.pt")
    state = torch.load(tmp_path / "state.pt").map(lambda part: part.index_select(1, order))
    assert_close(module.stream(x[4:, order], state)[0], reference.qrnn(module, x[:, order])[0][4:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_streamed_half_cell_does_not_stall(device, dtype):
    module = QRNN(1, 1, output_gate=False, device=device, dtype=dtype).requires_grad_(False)
    module.layers[0].linear.weight.zero_()
    module.layers[0].linear.bias.copy_(torch.tensor([20, -9]))
    x = torch.zeros(1, 1, 1, device=device, dtype=dtype)
    state = QRNNState(torch.full_like(x, 0.5))
    for _ in range(200):
        output, state = module.stream(x, state)
    assert (output.dtype, state.cell.dtype, module(x)[1].dtype) == (dtype, torch.float32, dtype)
    assert_close(state.cell, 1 - 0.5 * torch.full((1, 1, 1), 9.0).double().sigmoid() ** 200)


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 3, 2), (4, 1, 2), (4, 3, 1), (0, 3, 2), (4, 0, 2)]
)
def test_no_dimension_is_lost(device, shape):
    steps, batch, units = shape
    module = QRNN(5, units, 2, window=2, save_prev_x=True, device=device)
    x, cell = (
        leaf(*s, device=device, dtype=torch.float32) for s in [(steps, batch, 5), (2, batch, units)]
    )
    output, c_n = module(x, cell)
    assert (output.shape, c_n.shape) == (shape, cell.shape)
    assert all(
        grad.isfinite().all() for grad in gradients((output, c_n), [x, *module.parameters()])
    )
    if steps == 0:
        assert_equal(c_n, cell)


def test_inf_in_the_first_step_leaves_the_zero_history_zero(device):
    layer, seen = QRNNLayer(2, 2, window=2, device=device), []
    layer.linear.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    layer(torch.full((1, 1, 2), torch.inf, device=device))
    assert seen[0].tolist() == [[[torch.inf, torch.inf, 0, 0]]]


@pytest.mark.parametrize("input_gate", [False, True])
def test_zoneout_in_training_holds_units_and_scales_nothing(device, input_gate):
    layer = QRNNLayer(3, 64, zoneout=0.25, input_gate=input_gate, device=device).double()
    x, cell = leaf(1, 200, 3, device=device), leaf(1, 200, 64, device=device)
    c_n = layer(x, cell)[1]
    held = c_n == cell
    assert held.double().mean().item() == pytest.approx(0.25, abs=0.02)
    gates = reference.exact(layer.linear(x))
    expected = reference.pool_step(gates, reference.exact(cell), 3 + input_gate, ~held.cpu())[1]
    assert_same_with_gradients(c_n, expected, [x, cell])


@pytest.mark.parametrize("training", [False, True])
def test_zoneout_of_1_keeps_the_state(device, training):
    layer = QRNNLayer(3, 4, zoneout=1, device=device).double().train(training)
    x, cell = leaf(5, 2, 3, device=device), leaf(1, 2, 4, device=device)
    assert_same_with_gradients(layer(x, cell)[1], cell * 1, [x, cell])


def test_dropout_acts_between_layers_only(device):
    module = QRNN(3, 4, 2, dropout=1, device=device).double()
    x = leaf(5, 2, 3, device=device)
    output, c_n = module(x)
    assert_equal(output, module.layers[1](x.new_zeros(5, 2, 4))[0])
    assert_equal(c_n[:1], module.layers[0](x)[1])


def test_results_may_be_changed_in_place(device):
    module = QRNN(3, 4, device=device).double()
    x = leaf(5, 2, 3, device=device)
    actual = [result.relu_() for result in module(x)]
    expected = [result.relu() for result in reference.qrnn(module, x)[:2]]
    assert_same_with_gradients(actual, expected, [x, *module.parameters()])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_gradient_penalty(device, dtype):
    module = QRNN(3, 4, 2, window=2, bidirectional=True, device=device, dtype=dtype)
    x = leaf(5, 2, 3, device=device, dtype=dtype)

    def slope(output):
        return torch.autograd.grad(output.square().sum(), x, create_graph=True)

    actual, expected = module(x, lengths=[5, 2])[0], reference.qrnn(module, x, lengths=[5, 2])[0]
    assert_same_with_gradients(slope(actual), slope(expected), [x, *module.parameters()])


def test_a_large_product_equals_nn_linear(device):
    layer = QRNNLayer(96, 80, device=device)
    x = leaf(100, 10, 96, device=device, dtype=torch.float32)
    exact = copy.deepcopy(layer).double()
    actual, expected = layer(x), exact(x.double())
    assert_close(actual, expected)
    assert_close(
        gradients(actual, [x, *layer.parameters()]), gradients(expected, [x, *exact.parameters()])
    )


class OperatorLog(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if "torchqrnn" in str(function):
            self.names.append(str(function).split(".")[1])
        return function(*args, **kwargs or {})


def test_every_module_runs_its_plain_layers_in_one_call():
    x = torch.randn(5, 2, 4)
    for call in (
        QRNNLayer(4),
        QRNN(4, 4, 3, bidirectional=True),
        QRNN(4, 4, 3, window=2).stream,
        DropInLSTM(4, 4, 3),
    ):
        with OperatorLog() as log:
            call(x)
        assert log.names == ["_run_stack"]


def test_a_layers_hooks_subclass_and_mode_count():
    class Doubled(QRNNLayer):
        def forward(self, x, hidden=None):
            output, cell = super().forward(x, hidden)
            return 2 * output, cell

    module, x = QRNN(3, 4, zoneout=0.5), torch.randn(5, 2, 3)
    expected = module.eval()(x)[0]
    module.training = True
    assert_equal(module(x)[0], expected)
    hook = module.eval().layers[0].register_forward_hook(lambda _, args, r: (3 * r[0], r[1]))
    assert_equal(module(x)[0], 3 * expected)
    hook.remove()
    module.layers[0].__class__ = Doubled
    assert_equal(module(x)[0], 2 * expected)


@pytest.mark.parametrize("batch_first", [False, True])
def test_hooked_layers_draw_the_same_masks(device, batch_first):
    module = QRNN(3, 4, 2, True, batch_first, 0.3, True, window=2, zoneout=0.3, dense=True)
    x, results = leaf(5, 5, 3, device=device), []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(module.to(device).double()(x, lengths=[5, 2, 0, 4, 1]))
        module.layers[0].linear.register_forward_hook(lambda *_: None)
    assert_same_with_gradients(*results, [x, *module.parameters()])


def test_custom_layers_of_any_layout_and_kind(device):
    class Doubler(nn.Module):
        def forward(self, x, hidden):
            return 2 * x, x[-1]

    layers = [QRNNLayer(3, 4, window=2), QRNNLayer(4, 4, batch_first=True), Doubler()]
    module = QRNN(3, 4, layers=layers).to(device).double()
    x = leaf(5, 2, 3, device=device)
    output, c_n = module(x)
    expected = layers[1](layers[0](x)[0].transpose(0, 1))[0].transpose(0, 1)
    assert_close(output, 2 * expected)
    assert (module.num_layers, c_n.shape) == (3, (3, 2, 4))
    assert_equal(module(x, list(c_n)), module(x, c_n))
