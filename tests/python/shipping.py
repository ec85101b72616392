"""Models that hold each module, and each stock tool as a function from a model to a callable."""

import io
from functools import partial

import pytest
import torch
from torch import Tensor, nn

import torchqrnn_cpp
from torchqrnn_cpp import QRNN, DropInLSTM, ForgetMult, QRNNLayer, QRNNState, QuasiGRU, QuasiLSTM

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)

NAMES = ["x", "lengths", "resets", "h", "c", "history"]


class Holder(nn.Module):
    """Takes every argument with time first, and passes on those that `uses` names."""

    __constants__ = ["uses_state", "uses_lengths", "uses_resets", "batch_first"]  # noqa: RUF012

    def __init__(self, rnn, uses, rows, sizes):
        """`sizes` are the features of h, c and the history."""
        super().__init__()
        self.rnn, self.rows, self.sizes = rnn, rows, sizes
        self.batch_first = getattr(rnn, "batch_first", False)
        self.uses_state, self.uses_lengths, self.uses_resets = (
            uses in (name, "all") for name in ("state", "lengths", "resets")
        )
        self.eval()

    def example(self, steps, batch, device="cpu"):
        lengths = torch.randint(0, steps + 1, (batch,))
        lengths[0] = steps
        state = [torch.randn(self.rows, batch, size) for size in self.sizes]
        given = torch.randn(steps, batch, 4), lengths, torch.rand(steps, batch) < 0.3, *state
        return tuple(tensor.to(device) for tensor in given)

    def inputs(
        self, x: Tensor, lengths: Tensor, resets: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if self.batch_first:
            x, resets = x.transpose(0, 1), resets.transpose(0, 1)
        return x, lengths if self.uses_lengths else None, resets if self.uses_resets else None


def by_own_sizes(output: Tensor) -> Tensor:
    """An exporter must not take these sizes from the example."""
    return output + torch.ones((output.size(0), output.size(1), 1), device=output.device)


class WithCell(Holder):
    def forward(self, x, lengths, resets, h, c, history):
        x, own, flags = self.inputs(x, lengths, resets)
        output, c = self.rnn(x, c if self.uses_state else None, lengths=own, resets=flags)
        return by_own_sizes(output), c


class WithQRNNState(Holder):
    def forward(self, x, lengths, resets, h, c, history):
        x, own, flags = self.inputs(x, lengths, resets)
        given = QRNNState(c, history) if self.uses_state else QRNNState()
        output, state = self.rnn(x, given, lengths=own, resets=flags)
        return by_own_sizes(output), state.cell, state.history


class WithPair(Holder):
    def forward(self, x, lengths, resets, h, c, history):
        x, own, flags = self.inputs(x, lengths, resets)
        output, (h, c) = self.rnn(x, (h, c) if self.uses_state else None, lengths=own, resets=flags)
        return by_own_sizes(output), h, c


class WithTriple(Holder):
    def forward(self, x, lengths, resets, h, c, history):
        x, own, flags = self.inputs(x, lengths, resets)
        given = (h, c, history) if self.uses_state else None
        output, (h, c, history) = self.rnn(x, given, lengths=own, resets=flags)
        return by_own_sizes(output), h, c, history


class Scan(Holder):
    def forward(self, x, lengths, resets, h, c, history):
        return (by_own_sizes(self.rnn(x.sigmoid(), x, c if self.uses_state else None)),)


HOLDERS = {
    "QRNN": lambda uses: WithCell(
        QRNN(4, 3, 2, batch_first=True, bidirectional=True, dense=True, window=[3, 1]),
        uses, 4, (1, 3, 1),
    ),
    "QRNN stream": lambda uses: WithQRNNState(
        QRNN(4, 3, 2, window=[3, 2], output_gate=False, zoneout=0.25), uses, 2, (1, 3, 8)
    ),
    "QRNNLayer": lambda uses: WithCell(
        QRNNLayer(4, 3, window=2, input_gate=True, reverse=True, bias=False), uses, 1, (1, 3, 1)
    ),
    "DropInLSTM": lambda uses: WithPair(
        DropInLSTM(4, 3, batch_first=True, bidirectional=True, proj_size=2), uses, 2, (2, 3, 1)
    ),
    "two stages": lambda uses: WithTriple(
        DropInLSTM(4, 3, stages=2, window=2, carry_history=True), uses, 1, (3, 3, 4)
    ),
    "QuasiLSTM": lambda uses: WithTriple(
        QuasiLSTM(4, 10, proj_size=3, window=2, zoneout=0.25, carry_history=True),
        uses, 1, (3, 10, 4),
    ),
    "QuasiGRU": lambda uses: WithCell(
        QuasiGRU(4, 7, batch_first=True, bidirectional=True), uses, 2, (1, 7, 1)
    ),
    "ForgetMult": lambda uses: Scan(ForgetMult(), uses, 1, (1, 4, 1)),
}  # fmt: skip

FREE = {"x": "TB", "lengths": "B", "resets": "TB", "h": " B", "c": " B", "history": " B"}
AXES = {
    name: {dim: size for dim, size in enumerate(sizes) if size != " "}
    for name, sizes in FREE.items()
}


def saved_and_loaded(scripted):
    torch.jit.save(scripted, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def through_onnx(model, example, dynamo, **options):
    import onnx
    import onnxruntime

    if dynamo:
        shapes = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in AXES.values()]
        program = torch.onnx.export(model, example, dynamic_shapes=shapes, verbose=False, **options)
        exported = program.model_proto
    else:
        names = {"input_names": NAMES, "dynamic_axes": AXES}
        torch.onnx.export(model, example, file := io.BytesIO(), dynamo=False, **names, **options)
        exported = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(exported, full_check=True)
    assert {node.domain for node in exported.graph.node} == {""}
    session = onnxruntime.InferenceSession(
        exported.SerializeToString(), providers=["CPUExecutionProvider"]
    )

    def call(*arguments):
        named = dict(zip(NAMES, arguments, strict=True))
        feeds = {given.name: named[given.name].cpu().numpy() for given in session.get_inputs()}
        return [torch.from_numpy(result) for result in session.run(None, feeds)]

    return call


def lowered(model, example):
    dims = {"T": torch.export.Dim("T", min=2, max=50), "B": torch.export.Dim("B", min=2)}
    shapes = [{dim: dims[size] for dim, size in axes.items()} for axes in AXES.values()]
    program = torch.export.export(model, example, dynamic_shapes=shapes)
    program = program.run_decompositions(torchqrnn_cpp.decompositions())
    namespaces = {getattr(node.target, "namespace", "aten") for node in program.graph.nodes}
    assert namespaces == {"aten"}
    return program.module()


TOOLS = {
    "script": lambda model, _: saved_and_loaded(torch.jit.script(model)),
    "trace": lambda model, example: saved_and_loaded(torch.jit.trace(model, example)),
    "freeze": lambda model, _: saved_and_loaded(torch.jit.freeze(torch.jit.script(model))),
    "fx": lambda model, _: torch.fx.symbolic_trace(model),
    "onnx": partial(through_onnx, dynamo=True),
    "onnx without dynamo": partial(through_onnx, dynamo=False),
    "aten": lowered,
}
