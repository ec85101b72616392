"""ONNX and ATen, beyond the table of test_stock_tools.py."""

import io

import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import torchqrnn_cpp
from helpers import assert_close
from models import MODELS, example
from shipping import HOLDERS, needs_torchscript, through_onnx
from torchqrnn_cpp import QRNN, DropInLSTM, forget_mult


class Calls(nn.Module):
    def __init__(self, rnn, call):
        super().__init__()
        self.rnn, self.call = rnn, call
        self.eval()

    def forward(self, x, other=None):
        return self.call(self.rnn, x, other)


def run_onnx(model, *arguments):
    session = onnxruntime.InferenceSession(model)
    names = [given.name for given in session.get_inputs()]
    feeds = {name: tensor.numpy() for name, tensor in zip(names, arguments, strict=True)}
    return [torch.from_numpy(result) for result in session.run(None, feeds)]


@pytest.mark.parametrize(
    ("options", "size"),
    [({"dynamo": True}, (7, 3)), ({"dynamo": False, "opset_version": 13}, (1, 1))],
)
@pytest.mark.parametrize("module", ["QRNN stream", "two stages"])
@pytest.mark.slow
def test_onnx_streams_step_by_step(module, options, size):
    model = HOLDERS[module]("state")
    step = through_onnx(model, model.example(*size), **options)
    x, lengths, resets, h, c, history = arguments = model.example(6, 2)
    outputs = []
    for time in range(len(x)):
        output, *h, c, history = step(x[time, None], lengths, resets[time, None], h, c, history)
        outputs.append(output)
        h = h[0] if h else arguments[3]
    expected = model(*arguments)
    assert_close([torch.cat(outputs), c, history], [expected[0], *expected[-2:]])


@pytest.mark.parametrize("opset", [13, 17])
@pytest.mark.slow
def test_older_opsets_and_an_example_of_one_step(opset):
    model = HOLDERS["QRNN"]("all")
    shipped = through_onnx(model, model.example(1, 1), dynamo=False, opset_version=opset)
    arguments = model.example(9, 4)
    assert_close(shipped(*arguments), model(*arguments))
    with pytest.raises(RuntimeError, match="opset_version 13 or more, got 12"):
        through_onnx(model, arguments, dynamo=False, opset_version=12)


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        (lambda rnn, x, _: rnn(x, rnn(x)[1]), (4,)),
        (lambda _, x, __: forget_mult(x[..., :1].sigmoid(), x, x[0], reverse=True), (3, 2, 4)),
        (lambda _, x, __: forget_mult(x.sigmoid(), x, batch_first=True), (3,)),
    ],
)
@pytest.mark.slow
def test_other_ranks_without_dynamo(call, shape):
    model, file = Calls(DropInLSTM(4, 3, stages=2), call), io.BytesIO()
    names = {"input_names": ["x"], "dynamic_axes": {"x": [0]}}
    torch.onnx.export(model, (torch.randn(5, *shape),), file, dynamo=False, **names)
    x = torch.randn(8, *shape)
    assert_close(run_onnx(file.getvalue(), x), model(x))


@needs_torchscript
def test_a_scripted_lstm_without_dynamo():
    model = HOLDERS["two stages"]("state")
    shipped = through_onnx(torch.jit.script(model), model.example(7, 3), dynamo=False)
    arguments = model.example(9, 4)
    assert_close(shipped(*arguments), model(*arguments))


def test_the_stock_exporter_takes_an_exported_program():
    model, x = QRNN(4, 3, window=2).eval(), torch.randn(5, 2, 4)
    program = torch.onnx.export(torch.export.export(model, (x,)), verbose=False)
    assert_close(run_onnx(program.model_proto.SerializeToString(), x), model(x))


def test_our_export_honours_dynamic_axes():
    model, names = QRNN(4, 3).eval(), {"input_names": ["x"], "dynamic_axes": {"x": {0: "steps"}}}
    program = torchqrnn_cpp.onnx.export(model, torch.randn(5, 2, 4), optimize=False, **names)
    exported = program.model_proto.SerializeToString()
    assert onnxruntime.InferenceSession(exported).get_inputs()[0].shape == ["steps", 2, 4]
    x = torch.randn(8, 2, 4)
    assert_close(run_onnx(exported, x), model(x))


EXPORTERS = {
    "export": torch.export.export,
    "ours": torchqrnn_cpp.onnx.export,
    "without dynamo": lambda model, args: torch.onnx.export(
        model, args, io.BytesIO(), dynamo=False
    ),
}


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_save_prev_x_is_refused(exporter):
    model = Calls(QRNN(4, 3, window=2, save_prev_x=True), lambda rnn, x, _: rnn(x))
    with pytest.raises(Exception, match="Pass a QRNNState"):
        EXPORTERS[exporter](model, (torch.randn(5, 2, 4),))


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("kind", [QRNN, DropInLSTM])
def test_packing_says_to_pass_lengths(exporter, kind):
    def packs(rnn, x, lengths):
        return pad_packed_sequence(rnn(pack_padded_sequence(x, lengths, enforce_sorted=False))[0])

    with pytest.raises(RuntimeError, match="padded batch, with lengths="):
        EXPORTERS[exporter](Calls(kind(4, 3), packs), (torch.randn(5, 2, 4), torch.tensor([2, 5])))


@pytest.mark.parametrize(("name", "most"), [("QRNNDecoder", 32), ("forget_mult reversed", None)])
def test_aten_alone_up_to_the_most_steps(name, most):
    model, steps = MODELS[name]().eval(), torch.export.Dim("T", min=2, max=most)
    program = torch.export.export(model, example(7, 3, "cpu"), dynamic_shapes=({0: steps}, None))
    program = program.run_decompositions(torchqrnn_cpp.decompositions())
    assert "torchqrnn" not in str(program.graph)
    arguments = example(most or 300, 3, "cpu")
    assert_close(program.module()(*arguments), model(*arguments))


@pytest.mark.slow
def test_int8_needs_dynamo():
    small, x = torchqrnn_cpp.quantize(DropInLSTM(4, 3)), torch.randn(5, 2, 4)
    program = torchqrnn_cpp.onnx.export(small, x)
    assert_close(run_onnx(program.model_proto.SerializeToString(), x), small(x))
    with pytest.raises(RuntimeError, match="only dynamo=True"):
        torch.onnx.export(small, (x,), io.BytesIO(), dynamo=False)


def test_our_onnx_export_refuses_the_other_exporter():
    with pytest.raises(ValueError, match=r"For dynamo=False, call torch\.onnx\.export"):
        torchqrnn_cpp.onnx.export(nn.Linear(2, 2), torch.ones(3, 2), dynamo=False)
