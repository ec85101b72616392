import copy

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from helpers import assert_equal
from torchqrnn_cpp import (
    QRNN,
    DropInLSTM,
    QRNNDecoder,
    QRNNLayer,
    QRNNState,
    QuasiGRU,
    QuasiLSTM,
    forget_mult,
)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: QRNN(0, 4), "input_size must be at least 1, got 0"),
        (lambda: QRNN(3, 4, 0), "num_layers"),
        (lambda: QRNN(3, 4.0), "hidden_size must be an integer"),
        (lambda: QRNN(3, 4, dropout=1.5), r"dropout .*\[0, 1\], got 1.5"),
        (lambda: QRNN(3, 4, 2, window=[1, 2, 3]), "window .* 2, one per layer"),
        (lambda: QRNN(3, 4, bidirectional=True, layers=[QRNNLayer(3, 4)]), "leave out layers"),
        (lambda: QRNN(3, 4, layers=[QRNNLayer(3, 5), QRNNLayer(5, 4)]), r"hidden_size.*\[4, 5\]"),
        (lambda: QRNNLayer(3, 0), "hidden_size"),
        (lambda: QRNNLayer(3, window=0), "window"),
        (lambda: QRNNLayer(3, zoneout=float("nan")), "zoneout"),
        (lambda: QRNNLayer(3, output_gate=False, input_gate=True), "needs output_gate"),
        (lambda: QuasiLSTM(0, 4), "input_size must be at least 1, got 0"),
        (lambda: QuasiLSTM(3, 4, window=0), "window"),
        (lambda: QuasiLSTM(3, 4, bidirectional=True, carry_history=True), "carry_history"),
        (lambda: DropInLSTM(3, 4, zoneout=-0.1), "zoneout"),
        (lambda: DropInLSTM(3, 4, stages=3), "stages must be 1 or 2, got 3"),
        (lambda: DropInLSTM(3, 4, stages=0), "stages"),
        (lambda: DropInLSTM(3, 4, bias=False, forget_bias=1), "needs bias=True"),
        (lambda: DropInLSTM(3, 4, bidirectional=True, carry_history=True), "carry_history"),
        (lambda: QRNNDecoder(3, 4, 0), "memory_size"),
    ],
)
def test_constructors(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


X, CELL = torch.ones(5, 2, 3), torch.ones(2, 2, 4)
PACKED = pack_sequence([X[:, 0], X[:, 1]], enforce_sorted=False)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input": X[0]}, "input must have 3 dimensions.* got 2"),
        ({"input": torch.ones(5, 2, 7)}, "input must have 3 features, got 7"),
        ({"input": X.long()}, "input .* got int64"),
        ({"input": X.tolist()}, "input must be a tensor, got list"),
        ({"input": X[:, :1], "hidden": torch.ones(2, 3, 4)}, r"prevX|hidden"),
        ({"hidden": CELL[:, :1]}, r"hidden must have shape \[2, 2, 4\], got \[2, 1, 4\]"),
        ({"hidden": torch.ones(3, 2, 4)}, r"hidden .* got \[3, 2, 4\]"),
        ({"hidden": CELL.double()}, "hidden must have dtype float32, got float64"),
        ({"hidden": CELL.half()}, "hidden must have dtype float32, got float16"),
        ({"hidden": (CELL, CELL)}, r"\(h, c\) pair.*QuasiLSTM"),
        ({"hidden": [CELL, CELL]}, r"\(h, c\) pair.*QuasiLSTM"),
        ({"hidden": QRNNState(CELL[:1])}, "state.cell"),
        ({"hidden": QRNNState(CELL, torch.ones(2, 2, 3))}, r"state.history .*\[2, 2, 4\]"),
        ({"lengths": [5, 6]}, r"lengths must lie in \[0, 5\], got 6"),
        ({"lengths": [-1, 5]}, "lengths .* got -1"),
        ({"lengths": [5]}, r"one length per sequence, shape \[2\], got \[1\]"),
        ({"lengths": [5.0, 2.5]}, "lengths must hold integers"),
        ({"input": PACKED, "lengths": [5, 5]}, "lengths must be None"),
        ({"lengths": 5}, "lengths must be a tensor or a list, got int"),
        ({"resets": X[..., 0]}, "resets must have dtype bool.* got float32"),
        ({"resets": X[..., 0].byte()}, "resets must have dtype bool.* got uint8"),
        ({"resets": X[..., 0].T > 0}, r"resets must have shape \[5, 2\], got \[2, 5\]"),
        ({"resets": X[..., :1] > 0}, r"resets must have shape \[5, 2\], got \[5, 2, 1\]"),
        ({"resets": [[True] * 2] * 5}, "resets must be a tensor, got list"),
        ({"input": PACKED, "resets": X[..., 0] > 0}, "resets must be None with a PackedSequence"),
        ({"input": PACKED._replace(data=X[0])}, r"packed input must have shape \[10, 3\]"),
        ({"input": PACKED._replace(batch_sizes=torch.tensor([2, 2, 1, 3, 2]))}, "must not grow"),
        ({"input": PACKED._replace(batch_sizes=torch.tensor([2] * 5 + [0]))}, "must be positive"),
        ({"input": PACKED._replace(sorted_indices=torch.tensor([1, 1]))}, "permutation"),
    ],
)
def test_a_refused_call_changes_nothing(arguments, message, hooked):
    module = QRNN(3, 4, 2, window=2, save_prev_x=True, zoneout=0.1, dropout=0.1)
    if hooked:
        module.layers[0].linear.register_forward_hook(lambda *_: None)
    module(torch.randn(5, 2, 3))

    def observable():
        return [layer.prevX.clone() for layer in module.layers], torch.get_rng_state()

    before = observable()
    with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
        module(**{"input": X, **arguments})
    assert_equal(observable(), before)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_layer_never_broadcasts_its_state(hooked):
    layer = QRNNLayer(3, 4)
    if hooked:
        layer.linear.register_forward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match=r"hidden must have shape \[1, 4\], got \[3, 4\]"):
        layer(X[:, :1], torch.ones(3, 4))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lengths": [5, 6]}, r"lengths must lie in \[0, 5\], got 6"),
        ({"resets": X[..., 0]}, "resets must have dtype bool"),
        ({"input": X[:, 0], "resets": X[:, :1, 0] > 0}, r"resets must have shape \[5\], got"),
        ({"input": PACKED, "lengths": [5, 5]}, "lengths must be None"),
        ({"input": PACKED, "resets": X[..., 0] > 0}, "resets must be None"),
        ({"input": torch.ones(5, 2, 7)}, "input must have 3 features, got 7"),
        ({"input": X.tolist()}, "input must be a tensor, got list"),
        ({"input": PACKED._replace(batch_sizes=torch.tensor([2, 2, 1, 3, 2]))}, "must not grow"),
        ({"input": PACKED._replace(sorted_indices=torch.tensor([1, 1]))}, "permutation"),
    ],
)
@pytest.mark.parametrize("kind", [QuasiLSTM, QuasiGRU, DropInLSTM])
def test_a_replacement_for_torchs_layer_refuses_before_any_draw(kind, arguments, message):
    module = kind(3, 4, 2, dropout=0.1, zoneout=0.1)
    before = torch.get_rng_state()
    with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
        module(**{"input": X, **arguments})
    assert_equal(torch.get_rng_state(), before)


def test_layers_that_do_not_fit_each_other_are_refused_before_any_draw():
    module = QRNN(3, 4, layers=[QRNNLayer(3, 4, zoneout=0.5), QRNNLayer(5, 4)])
    before = torch.get_rng_state()
    with pytest.raises(RuntimeError, match="layer 1 must have 5 features, got 4"):
        module(X)
    assert_equal(torch.get_rng_state(), before)


def test_input_of_another_dtype_than_the_weights():
    with pytest.raises(
        RuntimeError, match="input must have the weights' dtype, float32, got float64"
    ):
        QRNN(3, 4)(X.double())


def test_a_bidirectional_stack_does_not_stream():
    with pytest.raises(ValueError, match="bidirectional"):
        QRNN(3, 4, bidirectional=True).stream(X)


@pytest.mark.cuda
def test_cuda_arguments():
    module, x = QRNN(3, 4, 2).cuda(), X.cuda()
    for call in (
        lambda: module(x, CELL),
        lambda: module(X),
        lambda: QuasiLSTM(3, 4, 2).cuda()(x, (CELL, CELL)),
        lambda: DropInLSTM(3, 4, 2).cuda()(x, (CELL, CELL)),
        lambda: forget_mult(x, x, X[0]),
    ):
        with pytest.raises(RuntimeError, match="cuda:0, got cpu"):
            call()
    with pytest.raises(RuntimeError, match="lengths .* got 6"):
        module(x, lengths=torch.tensor([6, 1], device="cuda"))


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("kind", [QuasiLSTM, QRNN])
def test_a_cuda_graph_refuses_what_it_would_upload_only_once(kind):
    module, x = kind(3, 4).cuda(), X.cuda()
    packed = pack_sequence([x[:, 0], x[:2, 1]])
    for arguments in [{"lengths": [5, 5]}, {"resets": X[..., 0] > 0}, {"input": packed}]:
        with (
            pytest.raises(RuntimeError, match="CUDA graph"),
            torch.cuda.graph(torch.cuda.CUDAGraph()),
        ):
            module(**{"input": x, **arguments})


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("fault", ["Missing", "Unexpected", "size mismatch"])
@pytest.mark.parametrize("kind", [QuasiLSTM, QuasiGRU, QRNN, DropInLSTM, QRNNDecoder])
def test_a_refused_checkpoint_changes_nothing(kind, fault, assign):
    module, checkpoint = kind(3, 4, 2), kind(3, 4, 2).state_dict()
    before = copy.deepcopy(module.state_dict())
    name, last = checkpoint.popitem()
    checkpoint.update(
        {"Unexpected": {name: last, "extra": last}, "size mismatch": {name: last[:1]}}.get(
            fault, {}
        )
    )
    with pytest.raises(RuntimeError, match=fault):
        module.load_state_dict(checkpoint, assign=assign)
    assert_equal(module.state_dict(), before)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: QRNN(3, 4, 2, True, 0.5), "batch_first should be True or False, got 0.5"),
        (lambda: QRNN(3, 4, 2, 0.5), "bias should be"),
        (lambda: QuasiLSTM(3, 4, 2, True, 0.5), "batch_first should be"),
        (lambda: QRNNLayer(3, 4, 0.1), "save_prev_x should be"),
        (
            lambda: QRNN(3, 4, layers=[QRNNLayer(3, 4)], window=2, zoneout=0.1),
            "ignores window, zoneout",
        ),
        (lambda: QRNN(3, 4, 2, False, layers=[QRNNLayer(3, 4)]), "ignores bias, num_layers"),
    ],
)
def test_a_misplaced_or_idle_option_warns_once(build, message):
    with pytest.warns(UserWarning, match=message) as caught:
        build()
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("kind", [QuasiLSTM, QRNN, DropInLSTM])
@pytest.mark.parametrize("nested", [False, True])
def test_one_wrong_shape_keeps_the_whole_layer(kind, nested):
    target, source = (
        torch.nn.Sequential(kind(inputs, 3, 2)) if nested else kind(inputs, 3, 2)
        for inputs in (4, 5)
    )
    before, saved = copy.deepcopy(target.state_dict()), source.state_dict()
    with pytest.raises(RuntimeError, match="size mismatch"):
        target.load_state_dict(saved)
    assert_equal(target.state_dict(), before)
    assert_equal(saved, source.state_dict())
