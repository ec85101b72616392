"""What record_release.py records and test_releases.py replays. Only ever add to it."""

import importlib
import inspect
import re
import shutil
import sys

import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from helpers import BIN, ROOT, run
from torchqrnn_cpp import (
    QRNN,
    DropInLSTM,
    ForgetMult,
    QRNNDecoder,
    QRNNLayer,
    QRNNState,
    QuasiGRU,
    QuasiLSTM,
    convert,
    parallel,
)

RELEASES = ROOT / "tests" / "releases"

PUBLIC_MODULES = [
    "torchqrnn",
    "torchqrnn.forget_mult",
    "torchqrnn.qrnn",
    "torchqrnn_cpp",
    "torchqrnn_cpp.onnx",
    "torchqrnn_cpp.parallel",
    "torchqrnn_cpp.quantized",
]


class Doubling(nn.LSTM):
    """A user's subclass. Stored pickles name it, and `Tagger`."""

    def forward(self, input, hx=None):
        return super().forward(2 * input, hx)


class Tagger(nn.Module):
    """A model that was written for torch's layers."""

    def __init__(self, kind=nn.LSTM):
        super().__init__()
        self.lstm, self.gru, self.head = kind(4, 6, 2), nn.GRU(6, 5), nn.Linear(5, 2)

    def forward(self, x):
        return self.head(self.gru(self.lstm(x)[0])[0])


def upgraded_from_replace_lstm(model):
    """Runs the changelog's step, which stands where `replace_lstm(model, stages=2)` stood."""
    changelog = (ROOT / "CHANGELOG.md").read_text()
    (sample,) = re.findall(r"```python\n([^`]*def put_drop_in_lstms[^`]*)```", changelog)
    exec(sample, names := {})
    return names["put_drop_in_lstms"](model, stages=2)


BUILDERS = {
    "ForgetMult": ForgetMult,
    "QRNNLayer": lambda: QRNNLayer(4, 3, save_prev_x=True, window=3, input_gate=True, zoneout=0.25),
    "QRNN": lambda: QRNN(4, 3, 2, bidirectional=True, dense=True, window=[2, 1], dropout=0.5),
    "QRNN stream": lambda: QRNN(4, 4, 2, window=2, output_gate=False, batch_first=True),
    "QRNN custom": lambda: QRNN(4, 3, layers=[QRNNLayer(4, 3, reverse=True), QRNNLayer(3)]),
    "DropInLSTM": lambda: DropInLSTM(4, 3, 2, bidirectional=True, proj_size=2, forget_bias=1),
    "DropInLSTM history": lambda: DropInLSTM(4, 4, 2, window=2, carry_history=True),
    "QRNNDecoder": lambda: QRNNDecoder(4, 3, 4, 2),
    "DataParallel": lambda: parallel.DataParallel(QRNN(4, 4, 2)),
    "Pipeline": lambda: parallel.Pipeline(QRNN(4, 4, 2, window=2), ["cpu", "cpu"], 2),
    "two stages": lambda: DropInLSTM(4, 3, 2, bidirectional=True, proj_size=2, stages=2),
    "two stages history": lambda: DropInLSTM(
        4, 4, 2, stages=2, window=2, zoneout=0.25, forget_bias=1, carry_history=True
    ),
    "QRNN resets": lambda: QRNN(4, 3, 2, window=3),
    "DataParallel told": lambda: parallel.DataParallel(
        DropInLSTM(4, 4, stages=2), batch_first=False, output_dims=1
    ),
    "Pipeline LSTM": lambda: parallel.Pipeline(DropInLSTM(4, 4, 2, stages=2), ["cpu", "cpu"], 2),
    "QuasiLSTM": lambda: QuasiLSTM(4, 5, 2, bidirectional=True, proj_size=3, dropout=0.5),
    "QuasiLSTM history": lambda: QuasiLSTM(4, 4, 2, window=2, zoneout=0.25, carry_history=True),
    "QuasiLSTM without history": lambda: QuasiLSTM(4, 4, 2, window=2, carry_history=False),
    "QuasiGRU": lambda: QuasiGRU(4, 7, 2, bias=False, batch_first=True, bidirectional=True),
    "QuasiGRU history": lambda: QuasiGRU(4, 4, 2, window=2, carry_history=True),
    "converted": lambda: convert(Tagger(), window=2, carry_history=False),
    "converted, same class": lambda: convert(Tagger(), keep_class=True),
    "converted subclass": lambda: convert(Tagger(Doubling)),
    "replaced": lambda: upgraded_from_replace_lstm(Tagger()),
    "DataParallel model": lambda: parallel.DataParallel(convert(Tagger())),
    "DataParallel told model": lambda: parallel.DataParallel(
        convert(Tagger()), batch_first=False, output_dims=1
    ),
    "Pipeline QuasiGRU": lambda: parallel.Pipeline(QuasiGRU(4, 4, 2), ["cpu", "cpu"], 2),
}

TAGGERS = ("converted", "replaced", "DataParallel model", "DataParallel told model")


def module_call(name):
    """The positional and keyword arguments."""
    x, cell, lengths = torch.randn(3, 3, 4), torch.randn(2, 3, 4), {"lengths": [3, 0, 2]}
    packed = pack_sequence([torch.randn(length, 4) for length in (2, 5, 1)], enforce_sorted=False)
    return {
        "ForgetMult": ((x.sigmoid(), x, cell[0]), {}),
        "QRNN stream": ((x, QRNNState(cell, cell.cos())), lengths),
        "QRNN custom": ((packed,), {}),
        "DropInLSTM": ((packed,), {}),
        "DropInLSTM history": ((x, (cell, cell.sin(), cell.cos())), {}),
        "two stages": ((packed,), {}),
        "two stages history": ((x, (cell, cell.sin(), cell.cos())), lengths),
        "QRNN resets": ((x,), {"resets": x[..., 0] > 0.5}),
        "QRNNDecoder": ((x, x.cos(), cell), {"memory_lengths": [3, 0, 2]}),
        "QuasiLSTM": ((packed,), {}),
        "QuasiLSTM history": ((x, (cell, cell.sin(), cell.cos())), lengths),
        "QuasiLSTM without history": ((x, (cell, cell.sin())), {}),
        "QuasiGRU history": ((x, (cell, cell.cos())), {"resets": x[..., 0] > 0.5}),
    }.get(name, ((x,), {} if name.startswith(TAGGERS) else lengths))


def quantized(model):
    layers = {DropInLSTM, QRNN, QRNNLayer, QuasiLSTM, QuasiGRU}
    return torch.ao.quantization.quantize_dynamic(model, layers)


def operator_schemas():
    schemas = torch._C._jit_get_all_schemas()
    return {
        schema.name: str(schema)
        for schema in sorted(schemas, key=str)
        if schema.name.startswith("torchqrnn::")
    }


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("torchqrnn")


def public_names():
    """Each public object, and each public member that a class of ours defines, by its path."""
    found = {}
    for path in PUBLIC_MODULES:
        module = importlib.import_module(path)
        own = [name for name, value in vars(module).items() if is_ours(value) and name[0] != "_"]
        own = ["QuantizedDropInLSTM"] if path.endswith("quantized") else own
        for name in getattr(module, "__all__", own):
            found[f"{path}.{name}"] = value = getattr(module, name)
            bases = filter(is_ours, value.__mro__) if inspect.isclass(value) else ()
            for member in [member for base in bases for member in vars(base) if member[0] != "_"]:
                found[f"{path}.{name}.{member}"] = getattr(value, member)
    return dict(sorted(found.items()))


def parameters_of(value):
    """Each as its name, kind and default, or None for what is no function or class."""
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        return None
    return [
        f"{p.name} {p.kind.name}{'' if p.default is p.empty else f' = {p.default!r}'}"
        for p in inspect.signature(value).parameters.values()
    ]


def example_commands(folder, epochs):
    """By the name of the checkpoint. `folder` holds the data."""
    python, sizes = ROOT / "examples" / "python", ["--size", 4, "--layers", 1]
    shared = [*sizes, "--device", "cpu", "--batch-size", 2, "--steps", 10, "--epochs", epochs]
    words = [sys.executable, python / "language_model.py", "--data", folder, "--lr", 0.1, *shared]
    pairs = ["--source", folder / "train.txt", "--target", folder / "train.txt"]
    return {
        "word_qrnn.pt": [*words, "--tied", "--dropout", 0, "--zoneout", 0],
        "word_lstm.pt": [*words, "--model", "lstm", "--dropout", 0],
        "word_drop_in.pt": [*words, "--model", "drop-in", "--dropout", 0],
        "word_quasi.pt": [*words, "--model", "quasi", "--dropout", 0],
        "word_awd.pt": [
            sys.executable, python / "awd_qrnn.py", "--data", folder, "--embedding", 4, "--lr", 1,
            "--fine-tune", 0, *shared,
        ],
        "char_qrnn.pt": [BIN / "char_lm", "--data", folder / "train.txt", *shared],
        "seq2seq.pt": [
            sys.executable, python / "seq2seq.py", *pairs, *sizes, "--devices", "cpu",
            "--steps", 300, "--batch-size", 16, "--lr", 0.05,
        ],
    }  # fmt: skip


def resume_example(name, folder, scratch):
    """Go on from a copy of the checkpoint. Returns any translations, and the weights at the end."""
    shutil.copy(folder / name, scratch)
    output = run(*example_commands(folder, 2)[name], "--checkpoint", scratch / name).stdout
    assert re.search(r"^(resumed|loaded) ", output, re.MULTILINE), output
    contents = torch.load(scratch / name)
    return re.findall(r".* ->.*", output), contents.get("weights", contents)


@torch.no_grad()
def forecast(weights):
    """What the model of examples/cpp/deploy predicts for a sine wave."""
    model = torch.nn.ModuleDict({"qrnn": QRNN(1, 16, window=2), "head": torch.nn.Linear(16, 1)})
    model.load_state_dict(torch.load(weights))
    return model.head(model.qrnn(torch.sin(0.3 * torch.arange(30)).view(-1, 1, 1))[0])
