"""Lengths that a program cannot read while it is made are checked, and followed, when it runs."""

import sys

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import reference
from helpers import assert_close, run
from shipping import HOLDERS, TOOLS, needs_torchscript
from torchqrnn_cpp import QRNNDecoder, QuasiLSTM

slow = pytest.mark.slow

RUNNERS = {
    **TOOLS,
    "compile": lambda model, _: torch.compile(model, backend="aot_eager", fullgraph=True),
    "inductor": lambda model, _: torch.compile(model, fullgraph=True),
    "export": lambda model, example: torch.export.export(model, example).module(),
}
MARKS = {
    "script": [needs_torchscript],
    "trace": [needs_torchscript],
    "freeze": [needs_torchscript],
    "onnx": [slow],
    "onnx without dynamo": [slow, needs_torchscript],
    "inductor": [slow],
}


@pytest.mark.parametrize("tool", [pytest.param(own, marks=MARKS.get(own, [])) for own in RUNNERS])
@pytest.mark.parametrize("name", ["QuasiLSTM", "QRNN stream"])
def test_impossible_lengths_are_refused(name, tool):
    torch.compiler.reset()
    model = HOLDERS[name]("lengths")
    x, lengths, *rest = model.example(7, 3)
    program = RUNNERS[tool](model, (x, lengths, *rest))
    # ONNX has no assertions, so its runtime reports an index that is out of bounds.
    message = "out of data bounds" if "onnx" in tool else "lengths must lie"
    for wrong in ([7, 8, 0], [-1, 7, 7]):
        with pytest.raises(Exception, match=message):
            program(x, torch.tensor(wrong), *rest)
    assert_close(program(x, lengths, *rest), model(x, lengths, *rest))


def test_impossible_lengths_are_refused_under_vmap_and_by_a_compiled_decoder():
    layer, x = QuasiLSTM(4, 4), torch.randn(2, 5, 3, 4)
    each = torch.vmap(lambda steps, lengths: layer(steps, lengths=lengths)[0])
    lengths = torch.tensor([[5, 0, 2], [1, 5, 5]])
    assert_close(each(x, lengths)[1], reference.drop_in_lstm(layer, x[1], lengths=[1, 5, 5])[0])
    with pytest.raises(RuntimeError, match="lengths must lie"):
        each(x, lengths + 1)
    decoder = torch.compile(QRNNDecoder(4, 4, 4), backend="aot_eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="memory_lengths must lie"):
        decoder(x[0], x[1], x[0, :1], memory_lengths=lengths[0] + 1)


@pytest.mark.cuda
@pytest.mark.parametrize("tool", ["graph", "compile"])
def test_on_a_gpu_the_check_waits_for_nothing(tool):
    """In a process of its own, since a failed assertion ends the use of the GPU."""
    program = f"""
import torch, torchqrnn_cpp
layer, x = torchqrnn_cpp.QuasiLSTM(4, 4).cuda().requires_grad_(False), torch.randn(5, 2, 4).cuda()
lengths = torch.tensor([5, 2]).cuda()
call = lambda: layer(x, lengths=lengths)[0]
expected = call()
if {tool == "graph"}:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = call()
    call = lambda: (graph.replay(), output)[1]
else:
    call = torch.compile(call, fullgraph=True)
call()
torch.cuda.set_sync_debug_mode("error")
actual = call()
torch.cuda.set_sync_debug_mode("default")
torch.testing.assert_close(actual, expected)
print("right", flush=True)
lengths += 1
call()
torch.cuda.synchronize()
"""
    result = run(sys.executable, "-c", program, check=False)
    assert result.stdout.startswith("right"), result.stderr
    assert result.returncode != 0
    assert "lengths must lie" in result.stdout + result.stderr


class Pair(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.rnn, self.size = QuasiLSTM(4, 8), size

    def forward(self, a, b):
        return self.rnn(pad_sequence([a, b]), lengths=[self.size(a), self.size(b)])[0]


@needs_torchscript
def test_a_trace_follows_a_list_of_sizes_and_refuses_a_list_of_numbers():
    example, other = [(torch.randn(a, 4), torch.randn(b, 4)) for a, b in ((5, 2), (6, 7))]
    model = Pair(lambda sequence: sequence.size(0))
    expected = reference.drop_in_lstm(model.rnn, pad_sequence(other), lengths=[6, 7])[0]
    assert_close(torch.jit.trace(model, example)(*other), expected)
    with pytest.raises(TypeError, match=r"lengths is a list of numbers.*Pass a tensor"):
        torch.jit.trace(Pair(len), example)
