"""The three forms of the scan in ONNX, and the tools that take a file further."""

import numpy
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import quant_pre_process, quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16

import reference
import torchqrnn_cpp
from helpers import assert_close, assert_near
from shipping import HOLDERS, through_onnx
from torchqrnn_cpp import QRNN, QRNNLayer, QuasiGRU, QuasiLSTM

each_exporter = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])

#: For each form, the example's steps and the Scans of one stage.
FORMS = {"step": (1, 0), "loop": (5, 1), "chunks": (40, 3)}


def export(model, example, path, dynamo):
    """The batch is free, and so is T unless it is 1."""
    names = [f"input{index}" for index in range(len(torch.utils._pytree.tree_leaves(example)))]
    axes = {name: {1: "B"} for name in names}
    axes["input0"] |= {0: "T"} if len(example[0]) > 1 else {}
    if dynamo:
        shapes = torch.utils._pytree.tree_structure(example).unflatten(axes.values())
        torchqrnn_cpp.onnx.export(model, example, path, dynamic_shapes=shapes)
    else:
        torch.onnx.export(model, example, path, dynamo=False, input_names=names, dynamic_axes=axes)
    return onnx.load(path)


def count(model, operator):
    return sum(node.op_type == operator for node in model.graph.node)


def in_onnxruntime(model):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [given.name for given in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def in_tract(model, folder):
    import tract

    onnx.save(model, folder / "tract.onnx")
    runnable = tract.onnx().load(folder / "tract.onnx").into_model().into_runnable()
    return lambda arrays: [result.to_numpy() for result in runnable.run(arrays)]


def results_of(runner, *tensors):
    arrays = [tensor.detach().numpy() for tensor in tensors]
    return [torch.from_numpy(numpy.array(result)) for result in runner(arrays)]


@each_exporter
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_each_form_of_a_bare_layer_in_each_tool(form, dynamo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # ONNX Runtime's tools leave files behind.
    layer, (steps, scans) = QuasiLSTM(40, 54).eval(), FORMS[form]
    example = torch.randn(steps, 3, 40), tuple(torch.randn(2, 1, 3, 54))
    model = export(layer, example, tmp_path / "float.onnx", dynamo)
    assert (count(model, "Scan"), count(model, "Loop"), count(model, "If")) == (2 * scans, 0, 0)
    exact = [in_onnxruntime(model), in_tract(model, tmp_path)]

    quant_pre_process(model, tmp_path / "prepared.onnx")
    rounded = []
    for name in ("float.onnx", "prepared.onnx"):
        quantize_dynamic(tmp_path / name, tmp_path / "int8.onnx", reduce_range=True)
        small = onnx.load(tmp_path / "int8.onnx")
        assert count(small, "MatMulInteger") == 2
        rounded.append((in_onnxruntime(small), 0.05))
    rounded.append((in_onnxruntime(convert_float_to_float16(model, keep_io_types=True)), 0.03))

    for size in [(1, 2)] if form == "step" else [(1, 1), (8, 2), (71, 2)]:
        x, (h, c) = torch.randn(*size, 40), torch.randn(2, 1, size[1], 54)
        expected = reference.drop_in_lstm(layer, x, c, h=h)
        for runner in exact:
            assert_close(results_of(runner, x, h, c), expected)
        for runner, share in rounded:
            assert_near(results_of(runner, x, h, c), expected, share)


@each_exporter
@pytest.mark.parametrize("make", [QuasiGRU, QRNN, QRNNLayer])
@pytest.mark.slow
def test_tract_takes_a_window_without_a_state(make, dynamo, tmp_path):
    layer = make(4, 7, window=2).eval()
    model = export(layer, (torch.randn(5, 3, 4),), tmp_path / "model.onnx", dynamo)
    x = torch.randn(9, 2, 4)
    assert_close(results_of(in_tract(model, tmp_path), x), layer(x))


@each_exporter
@pytest.mark.parametrize("name", ["QuasiLSTM", "QuasiGRU", "QRNNLayer", "DropInLSTM", "ForgetMult"])
@pytest.mark.slow
def test_chunks_take_any_length(name, dynamo):
    model = HOLDERS[name]("all")
    model.uses_resets = False
    shipped = through_onnx(model, model.example(33, 2), dynamo)
    for size in [(0, 2), (1, 1), (7, 3), (8, 3), (9, 3), (100, 5)]:
        arguments = model.example(*size)
        assert_close(shipped(*arguments), model(*arguments))


@pytest.mark.parametrize("shift", [-100, 15, 100])
@pytest.mark.slow
def test_a_saturated_gate(shift, tmp_path):
    layer, x = QuasiLSTM(4, 8).eval(), torch.randn(40, 2, 4)
    layer.bias_ih_l0.data[8:12] += shift
    model = export(layer, (x,), tmp_path / "model.onnx", dynamo=False)
    assert_close(results_of(in_onnxruntime(model), x), reference.drop_in_lstm(layer, x))


@pytest.mark.slow
def test_a_file_for_one_step_refuses_more(tmp_path):
    class Selecting(QRNN):
        def forward(self, x):
            return super().forward(x[x[:, 0, 0] > 0])

    layer, x = Selecting(1, 2).eval(), torch.tensor([1.0, -1.0, -1.0]).view(3, 1, 1)
    torch.onnx.export(layer, (x,), tmp_path / "model.onnx", dynamo=False)
    runner = in_onnxruntime(onnx.load(tmp_path / "model.onnx"))
    assert_close(results_of(runner, x), layer(x))
    with pytest.raises(Exception, match="Cannot split"):
        results_of(runner, -x)
