"""Tools that reach into a module: each is right, or is refused with what to do instead."""

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.nn.utils.parametrizations import weight_norm

import torchqrnn_cpp
from helpers import assert_close, assert_equal, leaf
from torchqrnn_cpp import QRNN, DropInLSTM, QRNNDecoder, QuasiGRU, QuasiLSTM

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated", "ignore:Full backward hook")


class Output(nn.Module):
    """Takes the batch in dimension `dim`, whatever its layer does."""

    def __init__(self, rnn, dim=1):
        super().__init__()
        self.rnn, self.transposes = rnn, rnn.batch_first != (dim == 0)

    def forward(self, x):
        x = x.transpose(0, 1) if self.transposes else x
        if isinstance(self.rnn, QRNNDecoder):
            return self.rnn(x, x, x.mean(int(self.rnn.batch_first)).expand(2, -1, -1))[0]
        return self.rnn(x)[0]


def with_opacus(model, dim):
    from opacus import GradSampleModule

    return GradSampleModule(model, batch_first=dim == 0, loss_reduction="sum")


def with_expanded_weights(model, dim):
    return call_for_per_sample_grads(model, batch_size=4, batch_first=dim == 0)


PER_EXAMPLE = pytest.mark.parametrize("wrap", [with_opacus, with_expanded_weights])


def assert_gradients_are_each_examples(wrap, rnn, dim):
    model, x = Output(rnn.double(), dim), leaf(4, 4, 4).detach()
    weights = list(model.parameters())
    each = [torch.autograd.grad(model(one).square().sum(), weights) for one in x.split(1, dim)]
    wrap(model, dim)(x).square().sum().backward()
    assert_close(
        [w.grad_sample for w in weights], [torch.stack(own) for own in zip(*each, strict=True)]
    )


@PER_EXAMPLE
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_qrnn_has_each_examples_gradient_when_sizes_coincide(wrap, dim, batch_first):
    rnn = QRNN(4, 4, 2, window=2, bidirectional=True, batch_first=batch_first)
    assert_gradients_are_each_examples(wrap, rnn, dim)


@PER_EXAMPLE
def test_a_decoder_needs_the_batch_first(wrap):
    assert_gradients_are_each_examples(wrap, QRNNDecoder(4, 5, 4, 2, batch_first=True), 0)
    # Torch's function ignores its batch_first.
    for dim, batch_first in [(0, False), (1, False), *[(1, True)] * (wrap is with_opacus)]:
        model = Output(QRNNDecoder(4, 5, 4, 2, batch_first=batch_first), dim)
        with pytest.raises(RuntimeError, match="batch_first=True.*torch.func"):
            wrap(model, dim)(torch.randn(4, 4, 4))


@PER_EXAMPLE
@pytest.mark.parametrize("kind", [QuasiLSTM, QuasiGRU, DropInLSTM])
def test_the_replacements_point_to_torch_func(wrap, kind):
    with pytest.raises(RuntimeError, match=f"of {kind.__name__}. Take them with torch.func"):
        wrap(Output(kind(4, 4)), 1)(torch.randn(4, 4, 4))


@pytest.mark.parametrize("kind", [QRNN, QuasiLSTM, DropInLSTM])
@pytest.mark.filterwarnings("ignore:Please use quant_min", "ignore:Quantization leaves")
def test_static_int8_is_refused(kind):
    model, x = Output(kind(4, 4)).eval(), torch.randn(5, 2, 4)
    model.qconfig = quantization.default_qconfig

    def calibrate_and_run():
        prepared = quantization.prepare(model)
        prepared(x)
        return quantization.convert(prepared)(x)

    with pytest.raises(RuntimeError, match="dynamic int8 only"):
        calibrate_and_run()
    model.rnn.qconfig = None
    assert_equal(calibrate_and_run(), model(x))


def test_fx_quantization_names_the_layer_that_it_leaves():
    mapping = quantization.QConfigMapping().set_global(quantization.default_dynamic_qconfig)
    with pytest.warns(UserWarning, match="leaves the QRNN 'rnn' in float"):
        quantize_fx.prepare_fx(Output(QRNN(4, 4)).eval(), mapping, (torch.randn(5, 2, 4),))


@pytest.mark.parametrize("kind", [QRNN, QuasiLSTM])
def test_a_nested_tensor_is_refused(kind):
    nested = torch.nested.nested_tensor([torch.ones(3, 4), torch.ones(2, 4)], layout=torch.jagged)
    with pytest.raises(TypeError, match="nested tensor.*lengths"):
        kind(4, 4, batch_first=True)(nested)


def test_the_list_of_weights_can_be_refreshed_but_not_replaced():
    model, x = weight_norm(QuasiLSTM(4, 6), "weight_hh_l0"), torch.randn(5, 2, 4)
    expected = model(x)
    model._flat_weights = [getattr(model, name) for name in model._flat_weights_names]
    assert_equal(model(x), expected)
    with pytest.raises(AttributeError, match="Set weight_ih_l0 itself"):
        model._flat_weights = [2 * weight for weight in model._flat_weights]


@pytest.mark.parametrize("kind", [QuasiLSTM, DropInLSTM])
@pytest.mark.slow
def test_onnx_with_the_batch_first_and_a_state(kind):
    options = {"stages": 2} if kind is DropInLSTM else {}
    model = kind(3, 6, batch_first=True, **options).eval()

    def example(batch, steps):
        return torch.randn(batch, steps, 3), tuple(torch.randn(2, 1, batch, 6))

    program, other = torchqrnn_cpp.onnx.export(model, example(4, 5)), example(2, 9)
    with torch.no_grad():
        assert_close(program(*other), model(*other))
