"""The table of docs/deployment.md: each tool on each module with each option."""

import pytest
import torch

from helpers import assert_close
from shipping import HOLDERS, TOOLS, needs_torchscript

OPTIONS = ["nothing", "state", "lengths", "resets", "all"]


def cell(tool, module, option, device):
    marks = [needs_torchscript] * (tool in ("script", "trace", "freeze"))
    marks += [pytest.mark.slow] * (tool.startswith(("onnx", "aten")))
    return pytest.param(
        tool, module, option, device, marks=marks + [pytest.mark.cuda] * (device == "cuda")
    )


CELLS = [
    cell(tool, module, option, device)
    for tool in TOOLS
    for module in HOLDERS
    for option in (
        ["nothing", "all"] if module in ("ForgetMult", "QuasiLSTM", "QuasiGRU") else OPTIONS
    )
    for device in (["cpu", "cuda"] if option == "all" else ["cpu"])
]


@pytest.mark.parametrize(("tool", "module", "option", "device"), CELLS)
def test_other_sizes_give_the_eager_results(tool, module, option, device):
    model = HOLDERS[module](option).to(device)
    shipped = TOOLS[tool](model, model.example(7, 3, device))
    # torch.export assumes that no size is 0 or 1, and its module checks that.
    for size in [(19, 5), (2, 2), (50, 2), *([] if tool == "aten" else [(1, 1), (0, 2)])]:
        arguments = model.example(*size, device)
        with torch.no_grad():
            assert_close(shipped(*arguments), model(*arguments))


@pytest.mark.parametrize("tool", ["onnx", "onnx without dynamo", "aten"])
@pytest.mark.slow
def test_a_nan_stays_in_its_piece(tool):
    model = HOLDERS["QRNN"]("resets")
    shipped = TOOLS[tool](model, model.example(7, 3))
    arguments = model.example(12, 2)
    x, _, resets = arguments[:3]
    x[5], resets[4], resets[7] = torch.nan, True, True
    output, expected = shipped(*arguments)[0], model(*arguments)[0]
    assert output[:, 5].isnan().all()
    assert_close([output[:, :4], output[:, 7:]], [expected[:, :4], expected[:, 7:]])
