"""Each C++ module against the Python one, through checkpoints that both read and write."""

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

from helpers import BIN, assert_close, assert_equal, leaf, run, tensors
from torchqrnn_cpp import (
    QRNN,
    DropInLSTM,
    ForgetMult,
    QRNNDecoder,
    QRNNLayer,
    QRNNState,
    QuasiGRU,
    QuasiLSTM,
)


def packed(given):
    return pack_padded_sequence(given["x"], given["lengths"].cpu(), enforce_sorted=False)


# tests/cpp/parity.cpp has the same table.
CASES = {
    "forget_mult": (ForgetMult, lambda m, g: m(g["x"].sigmoid(), g["x"], g["c"][0])),
    "layer": (
        lambda: QRNNLayer(4, 4, window=3, zoneout=0.25, input_gate=True, reverse=True, bias=False),
        lambda m, g: m(g["x"], g["c"][0], lengths=g["lengths"]),
    ),
    "saved_history": (
        lambda: QRNN(4, 4, 2, batch_first=True, window=2, save_prev_x=True, output_gate=False),
        lambda m, g: m(g["x"], m(g["x"])[1]),
    ),
    "bidirectional": (
        lambda: QRNN(4, 4, 2, bidirectional=True, dense=True, window=[3, 1]),
        lambda m, g: (m(g["x"], g["c"], lengths=g["lengths"]), m(packed(g), g["c"])),
    ),
    "stream": (
        lambda: QRNN(4, 4, 4, window=[2, 1, 1, 2]),
        lambda m, g: m.stream(g["x"], QRNNState(g["c"], g["h"]), lengths=g["lengths"]),
    ),
    "lstm": (
        lambda: DropInLSTM(4, 4, 2, bidirectional=True, proj_size=2),
        lambda m, g: (m(g["x"]), m(packed(g), (g["h"][..., :2], g["c"]))),
    ),
    "lstm_history": (
        lambda: DropInLSTM(4, 4, 4, window=2, zoneout=0.25, carry_history=True),
        lambda m, g: m(g["x"], (g["h"], g["c"], g["h"])),
    ),
    "decoder": (
        lambda: QRNNDecoder(4, 5, 8, 2, window=[2, 3]),
        lambda m, g: m(
            g["x"], memory := g["x"].repeat(1, 1, 2), g["c"], m(g["x"], memory, g["h"])[1],
            memory_lengths=g["lengths"],
        ),
    ),
    "resets": (
        lambda: QRNN(4, 4, 2, dropout=0.25, bidirectional=True, window=3, zoneout=0.25),
        lambda m, g: (
            m(g["x"], g["c"], lengths=g["lengths"], resets=g["resets"]), m(packed(g), g["c"]),
        ),
    ),
    "stream_resets": (
        lambda: QRNN(4, 4, 4, dropout=0.25, window=2, zoneout=0.25),
        lambda m, g: m.stream(g["x"], QRNNState(g["c"], g["h"]), resets=g["resets"]),
    ),
    "lstm_resets": (
        lambda: DropInLSTM(4, 4, 2, dropout=0.25, bidirectional=True, zoneout=0.25),
        lambda m, g: (
            m(g["x"], (g["h"], g["c"]), lengths=g["lengths"] - 1, resets=g["resets"]), m(packed(g)),
        ),
    ),
    "two_stages": (
        lambda: DropInLSTM(
            4, 4, 2, dropout=0.25, bidirectional=True, proj_size=2, stages=2, zoneout=0.25
        ),
        lambda m, g: (
            m(g["x"], (g["h"][..., :2], g["c"]), lengths=g["lengths"] - 1, resets=g["resets"]),
            m(packed(g)),
        ),
    ),
    "two_stages_history": (
        lambda: DropInLSTM(4, 4, 4, bias=False, stages=2, window=2, carry_history=True),
        lambda m, g: m(g["x"], (g["h"], g["c"], g["h"])),
    ),
    "quasi_lstm": (
        lambda: QuasiLSTM(4, 4, 2, dropout=0.25, bidirectional=True, proj_size=3, zoneout=0.25),
        lambda m, g: (
            m(g["x"], (g["h"][..., :3], g["c"]), lengths=g["lengths"] - 1, resets=g["resets"]),
            m(packed(g)),
        ),
    ),
    "quasi_gru": (
        lambda: QuasiGRU(4, 3, 2, dropout=0.25, bidirectional=True, zoneout=0.25),
        lambda m, g: (m(g["x"], g["h"][..., :3], resets=g["resets"]), m(packed(g))),
    ),
    "quasi_gru_history": (
        lambda: QuasiGRU(4, 4, 4, window=2, carry_history=True),
        lambda m, g: m(g["x"], (g["c"], g["h"])),
    ),
    "deep_decoder": (
        lambda: QRNNDecoder(4, 4, 4, 4, dropout=0.25, zoneout=0.25),
        lambda m, g: m(g["x"], g["x"], g["c"], QRNNState(g["c"], g["h"])),
    ),
}  # fmt: skip


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_same_weights_and_seed_give_same_results(device, mode, tmp_path):
    given = {
        "x": leaf(6, 3, 4),
        "h": leaf(4, 3, 4),
        "c": leaf(4, 3, 4),
        "lengths": torch.tensor([2, 6, 1]),
        "resets": torch.rand(6, 3) < 0.3,
    }
    torch.save(given, tmp_path / "inputs.pt")
    modules = {name: build().double().train(mode == "train") for name, (build, _) in CASES.items()}
    for name, module in modules.items():
        torch.save(module.state_dict(), tmp_path / f"{name}.pt")
    run(BIN / "parity", tmp_path, device, mode)

    placed = {**given, **{name: given[name].to(device) for name in "xhc"}}
    for name, module in modules.items():
        torch.manual_seed(7)
        results = tensors(CASES[name][1](module.to(device), placed))
        sources = [given["x"], given["h"], given["c"], *module.parameters()]
        loss = sum(result.sin().sum() for result in results)
        grads = torch.autograd.grad(loss, sources, materialize_grads=True)
        assert_close(
            torch.load(tmp_path / f"{name}.results.pt", weights_only=True), [results, grads]
        )
        returned = torch.load(tmp_path / f"{name}.saved.pt", weights_only=True)
        assert list(returned) == list(module.state_dict())
        assert_equal(
            returned, {key: own.double() for key, own in module.cpu().state_dict().items()}
        )
        module.load_state_dict(returned)
