"""Pipeline gives what its stack gives."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.rnn import pack_sequence

from helpers import assert_close, assert_same_with_gradients, gradients, leaf, tensors
from torchqrnn_cpp import QRNN, DropInLSTM, QRNNLayer, QuasiGRU, QuasiLSTM, parallel
from torchqrnn_cpp._core.native import extension

two_gpus = pytest.mark.two_gpus
PIPELINES = [
    ["cpu", "cpu"],
    pytest.param([0, 1], marks=two_gpus),
    pytest.param([1, 0], marks=two_gpus),
]


def assert_pipeline_matches(pipeline, module, sources, *args, **kwargs):
    actual, expected = pipeline(*args, **kwargs), module(*args, **kwargs)
    assert {result.device for result in tensors(actual)} == {pipeline.devices[-1]}
    assert [result.dtype for result in tensors(actual)] == [e.dtype for e in tensors(expected)]
    assert_close(actual, expected)
    with torch.autograd.set_multithreading_enabled(False):
        assert_close(
            gradients(actual, [*sources, *pipeline.parameters()]),
            gradients(expected, [*sources, *module.parameters()]),
        )


@pytest.mark.parametrize("devices", PIPELINES, ids=str)
@pytest.mark.parametrize("chunks", [1, 4, 20])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bidirectional": True},
        {"dense": True, "batch_first": True},
        {"reverse": True, "batch_first": True},
    ],
    ids=str,
)
def test_pipeline(devices, chunks, options):
    module = QRNN(3, 4, 3, window=[2, 1, 3], save_prev_x=True, **options).to(devices[0]).double()
    pipeline = parallel.Pipeline(copy.deepcopy(module), devices, chunks)
    assert pipeline.module.layers[2].linear.weight.device == torch.device(devices[1])
    x = leaf(*((5, 9) if module.batch_first else (9, 5)), 3, device=devices[0])
    cell = leaf(3 * (1 + module.bidirectional), 5, 4, device=devices[0])
    packed = pack_sequence([leaf(n, 3, device=devices[0]).detach() for n in (2, 9, 1, 4, 4)], False)
    cases = [((x,), {}), ((x, cell), {"lengths": [9, 0, 4, 1, 7]}), ((packed, cell), {})]
    cases.append(((x, cell), {"lengths": [9, 0, 4, 1, 7], "resets": torch.rand(x.shape[:2]) < 0.3}))
    if not module.bidirectional:
        cases.append(
            ((x, module.stream(x)[1].map(torch.Tensor.detach)), {"lengths": [9, 0, 4, 1, 7]})
        )
    for args, kwargs in cases:
        assert_pipeline_matches(pipeline, module, [x, cell], *args, **kwargs)


@pytest.mark.parametrize("devices", PIPELINES, ids=str)
def test_a_pipeline_of_replaced_and_hooked_layers(devices):
    class Widener(nn.Module):
        def forward(self, x, hidden):
            return x[..., :4] + hidden, x[-1, :, :4]

    layers = [QRNNLayer(3, 4, True, window=2), Widener(), QRNNLayer(11, 4), QRNNLayer(15, 4)]
    layers[3].linear.register_forward_hook(lambda _, args, gates: 2 * gates)
    module = QRNN(3, 4, layers=layers, dense=True).to(devices[0]).double()
    pipeline = parallel.Pipeline(copy.deepcopy(module), devices, 2)
    x, cell = leaf(6, 5, 3, device=devices[0]), leaf(4, 5, 4, device=devices[0])
    for _ in range(2):
        assert_same_with_gradients(pipeline(x, cell), module(x, cell), [x, cell])


@pytest.mark.parametrize("devices", PIPELINES, ids=str)
@pytest.mark.parametrize("kind", [DropInLSTM, partial(DropInLSTM, stages=2), QuasiLSTM])
@pytest.mark.parametrize(
    "options",
    [
        {"window": 3, "carry_history": True},
        {"bidirectional": True, "window": 2},
        {"proj_size": 2, "batch_first": True},
    ],
    ids=str,
)
def test_a_pipeline_of_an_lstm(devices, kind, options):
    module = kind(3, 4, 3, **options).to(devices[0]).double()
    pipeline = parallel.Pipeline(copy.deepcopy(module), devices)
    homes = [{p.device for p in row} for row in pipeline.module.all_weights]
    assert (homes[0], homes[-1]) == tuple({torch.device(device)} for device in devices)
    x = leaf(*((5, 9) if module.batch_first else (9, 5)), 3, device=devices[0])
    state = [part.detach().requires_grad_() for part in module(x)[1]]
    packed = pack_sequence([leaf(n, 3, device=devices[0]).detach() for n in (2, 9, 1, 4, 4)], False)
    ragged = {"lengths": [9, 0, 4, 1, 7], "resets": torch.rand(x.shape[:2]) < 0.3}
    for args, kwargs in [
        ((x,), {}),
        ((x,), {"hx": state, **ragged}),
        ((packed, state), {}),
        ((x[0], [part[:, 0] for part in state]), {}),
    ]:
        assert_pipeline_matches(pipeline, module, [x, *state], *args, **kwargs)


@pytest.mark.parametrize("devices", PIPELINES, ids=str)
@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_pipeline_of_a_gru(devices, bidirectional):
    module = QuasiGRU(3, 7, 3, bidirectional=bidirectional).to(devices[0]).double()
    pipeline = parallel.Pipeline(copy.deepcopy(module), devices)
    x = leaf(9, 5, 3, device=devices[0])
    state = module(x)[1].detach().requires_grad_()
    ragged = {"lengths": [9, 0, 4, 1, 7], "resets": torch.rand(9, 5) < 0.3}
    for kwargs in ({}, {"hx": state, **ragged}):
        assert_pipeline_matches(pipeline, module, [x, state], x, **kwargs)


@pytest.mark.parametrize("devices", PIPELINES, ids=str)
@pytest.mark.parametrize("kind", [QRNN, DropInLSTM])
def test_the_stacks_hooks_and_a_subclasss_forward_run_once(devices, kind):
    class Shifted(kind):
        def forward(self, x, *, by):
            return super().forward(x + by)[0].flip(0), by

    calls = []
    module = Shifted(3, 4, 2).to(devices[0]).double()
    module.register_forward_pre_hook(lambda _, args: calls.append(len(args[0])))
    module.register_forward_hook(lambda _, args, result: 2 * result[0])
    x = leaf(9, 2, 3, device=devices[0])
    assert_pipeline_matches(parallel.Pipeline(copy.deepcopy(module), devices), module, [x], x, by=1)
    assert calls == [9, 9]


@pytest.mark.parametrize("devices", PIPELINES, ids=str)
def test_a_parametrized_weight_moves_with_its_layer(devices):
    module = weight_norm(DropInLSTM(3, 4, 2, stages=2), "weight_hh_l1").to(devices[0]).double()
    x = leaf(9, 2, 3, device=devices[0])
    assert_pipeline_matches(parallel.Pipeline(copy.deepcopy(module), devices), module, [x], x)


def sharing_stacks():
    twice, *others = (QRNNLayer(4, 4, window=2) for _ in range(3))
    yield QRNN(4, 4, layers=[others[0], twice, twice, others[1]])
    same_map, tied = QRNN(4, 4, 4), QRNN(4, 4, 4)
    same_map.layers[2].linear = same_map.layers[0].linear
    tied.layers[2].linear.weight = tied.layers[1].linear.weight
    lstm = QuasiLSTM(4, 4, 4)
    lstm.weight_hh_l2 = lstm.weight_hh_l1
    yield from (same_map, tied, lstm)


@pytest.mark.parametrize("devices", PIPELINES, ids=str)
def test_shared_layers_shared_maps_and_tied_weights(devices):
    for module in sharing_stacks():
        wrapped = copy.deepcopy(module.to(devices[0]).double())
        before = list(wrapped.named_parameters(remove_duplicate=False))
        pipeline, x = parallel.Pipeline(wrapped, devices), leaf(9, 2, 4, device=devices[0])
        assert_pipeline_matches(pipeline, module, [x], x)
        assert all(wrapped.get_parameter(name) is parameter for name, parameter in before)
        assert pipeline.layer_devices == [pipeline.devices[stage] for stage in (0, 0, 0, 1)]


def test_layers_that_share_a_tensor_share_a_stage_with_those_between():
    a, b, c, d = torch.ones(4).unbind()
    assert extension.assign_layers([[a], [b], [c], [d]], 3) == [0, 0, 1, 2]
    assert extension.assign_layers([[a], [b], [c], [b]], 4) == [0, 1, 1, 1]
    assert extension.assign_layers([[a], [b], [a], [b], [c]], 5) == [0, 0, 0, 0, 4]


@pytest.mark.parametrize(
    ("options", "shapes"), [({}, [(3, 8)] * 4), ({"reverse": True}, [(12, 2)] * 4)]
)
def test_the_layers_get_pieces_and_only_inside_the_pipeline(options, shapes):
    class Listing(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.torchqrnn._levels.default:
                seen.append(args[0].shape[:2])
            return operator(*args, **kwargs or {})

    seen, pipeline = [], parallel.Pipeline(QRNN(3, 4, **options), ["cpu"])
    with Listing():
        pipeline(torch.ones(12, 8, 3))
        pipeline.module(torch.ones(12, 8, 3))
    assert seen == [*shapes, (12, 8)]


@pytest.mark.parametrize("kind", [QRNN, DropInLSTM])
def test_a_pipeline_compiles_and_exports(kind):
    module, x = kind(3, 4, 2, window=2), torch.randn(9, 2, 3)
    pipeline = parallel.Pipeline(module, ["cpu", "cpu"])
    assert_close(torch.compile(pipeline, fullgraph=True, backend="aot_eager")(x), module(x))
    assert_close(torch.export.export(pipeline, (x,)).module()(x), module(x))


def test_pipeline_refusals():
    with pytest.raises(TypeError, match="QRNN or a DropInLSTM"):
        parallel.Pipeline(nn.LSTM(3, 4), ["cpu"])
    pipeline = parallel.Pipeline(QRNN(3, 4, 2), ["cpu", "cpu"])
    with pytest.raises(RuntimeError, match=r"lengths must lie in \[0, 9\]"):
        pipeline(torch.ones(9, 2, 3), lengths=[10, 1])
    with pytest.raises(RuntimeError, match="hidden must have shape"):
        pipeline(torch.ones(9, 2, 3), torch.ones(3, 2, 4))
