"""A state dict holds parameters alone. Another kind of layer's is refused."""

import io

import pytest
import torch
from torch import nn

from helpers import BIN, assert_equal, run
from shipping import needs_torchscript
from torchqrnn_cpp import DropInLSTM, QuasiGRU, QuasiLSTM, convert

X = torch.linspace(-1, 1, 30).view(5, 2, 3)

#: All but the GRU have a weight_ih_l0 of one shape.
LAYERS = {
    "QuasiLSTM": lambda: QuasiLSTM(3, 4),
    "QuasiGRU": lambda: QuasiGRU(3, 8),
    "DropInLSTM": lambda: DropInLSTM(3, 4, stages=2),
    "LSTM": lambda: nn.LSTM(3, 4),
    "GRU": lambda: nn.GRU(3, 8),
}
MISFITS = [
    *[(target, source) for target in list(LAYERS)[:3] for source in ("LSTM", "GRU")],
    *[(quasi, "DropInLSTM") for quasi in ("QuasiLSTM", "QuasiGRU")],
    *[("DropInLSTM", quasi) for quasi in ("QuasiLSTM", "QuasiGRU")],
]


class Model(nn.Module):
    def __init__(self, kind="QuasiLSTM"):
        super().__init__()
        self.rnn, self.scale = LAYERS[kind](), nn.Parameter(torch.randn(()))

    def forward(self, x):
        return self.rnn(x)[0] * self.scale


def through_a_file(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("kind", list(LAYERS)[:3])
def test_a_state_dict_is_the_parameters_and_any_part_of_it_loads(kind):
    saved, fresh = Model(kind), Model(kind)
    assert list(saved.state_dict()) == [name for name, _ in saved.named_parameters()]
    for name in saved.state_dict():
        part = through_a_file(saved.state_dict())
        for other in set(part) - {name}:
            del part[other]
        fresh.load_state_dict(part, strict=False)
    assert_equal(fresh(X), saved(X))


def test_an_average_of_parameters_loads():
    first, second, average = Model(), Model(), Model()
    mean = {name: (own + second.get_parameter(name)) / 2 for name, own in first.named_parameters()}
    average.load_state_dict(mean)
    assert_equal(list(average.parameters()), mean)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(("target", "source"), MISFITS)
def test_another_kinds_checkpoint_is_refused_and_changes_nothing(target, source, strict):
    model, stored = Model(target), through_a_file(Model(source).state_dict())
    expected = [own.clone() for own in model.rnn.parameters()]
    message = "holds a QuasiLSTM or" if "Quasi" in source else "must be retrained"
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(stored, strict)
    assert_equal(list(model.rnn.parameters()), expected)


@pytest.mark.parametrize(("target", "source"), [("QuasiLSTM", "LSTM"), ("QuasiGRU", "GRU")])
def test_torchs_weights_are_told_by_their_shapes_and_the_rest_loads(target, source):
    model, stored = Model(target), Model(source).state_dict()
    with pytest.raises(RuntimeError, match=r"an LSTM's or a GRU's weights.*must be retrained"):
        model.load_state_dict(dict(stored), strict=False)
    for name in [name for name in stored if name.startswith("rnn.")]:
        del stored[name]
    model.load_state_dict(stored, strict=False)
    assert model.scale == stored["scale"]


@needs_torchscript
def test_a_scripted_model_and_an_eager_one_take_each_others_weights():
    eager, scripted, other = Model(), torch.jit.script(Model()), Model()
    scripted.load_state_dict(eager.state_dict())
    with pytest.raises(RuntimeError, match=r"load dict\(state_dict\)"):
        other.load_state_dict(scripted.state_dict())
    other.load_state_dict(dict(scripted.state_dict()))
    assert_equal([scripted(X), other(X)], [eager(X)] * 2)


def test_a_marker_of_format_3_is_ignored_and_stays_in_the_callers_dict():
    saved, fresh = Model(), Model()
    stored = {**saved.state_dict(), "rnn._extra_state": torch.zeros(1)}
    fresh.load_state_dict(stored)
    assert_equal(fresh(X), saved(X))
    assert "rnn._extra_state" in stored
    with pytest.raises(RuntimeError, match="holds a QuasiLSTM or"):
        Model("DropInLSTM").load_state_dict(stored, strict=False)


def test_a_subclass_keeps_its_own_extra_state_and_version():
    class Counting(nn.LSTM):
        _version, count = 1, 0

        def get_extra_state(self):
            return self.count

        def set_extra_state(self, state):
            self.count = state

    saved, fresh = (convert(Counting(3, 4)) for _ in range(2))
    saved.count = 7
    fresh.load_state_dict(saved.state_dict())
    assert fresh.count == 7
    assert_equal(fresh(X), saved(X))


def test_int8_weights_of_two_stages_are_refused():
    quasi, drop_in = (
        torch.ao.quantization.quantize_dynamic(Model(kind), {QuasiLSTM, DropInLSTM})
        for kind in ("QuasiLSTM", "DropInLSTM")
    )
    with pytest.raises(RuntimeError, match="must be retrained"):
        quasi.load_state_dict(drop_in.state_dict())
    with pytest.raises(RuntimeError, match="holds a QuasiLSTM or"):
        drop_in.load_state_dict(quasi.state_dict())


@pytest.mark.parametrize(
    ("target", "source", "form", "message"),
    [
        ("QuasiLSTM", "QuasiLSTM", lambda own: own, ""),
        ("QuasiLSTM", "DropInLSTM", lambda own: own, "must be retrained"),
        ("QuasiLSTM", "DropInLSTM", dict, ""),
        ("QuasiLSTM", "LSTM", dict, "must be retrained"),
        ("DropInLSTM", "DropInLSTM", lambda own: own, ""),
        ("DropInLSTM", "QuasiLSTM", lambda own: own, "belong to a QuasiLSTM"),
    ],
)
def test_cpp_reads_the_metadata_too(tmp_path, target, source, form, message):
    torch.save({"model": form(Model(source).state_dict())}, tmp_path / "in.pt")
    result = run(BIN / "parity", "--load", target, tmp_path / "in.pt", "model", "rnn.", check=False)
    assert (result.returncode != 0, message in result.stderr) == (bool(message), True)
