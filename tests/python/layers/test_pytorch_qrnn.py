"""Programs, state dicts and pickles made for Salesforce's pytorch-qrnn."""

import copy
import json
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import reference
from helpers import ROOT, assert_close, assert_equal, assert_same_with_gradients, leaf, run
from torchqrnn import QRNN, QRNNLayer

CASES = ROOT / "tests" / "cases"
RECORDED = json.loads((CASES / "pytorch_qrnn.json").read_text())


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["name"])
def test_recorded_answers(device, case):
    def tensor(values):
        return None if values is None else torch.tensor(values, dtype=torch.float64, device=device)

    torch.manual_seed(case["seed"])
    module = QRNN(**case["arguments"]).double().eval().to(device)
    recorded = {name: tensor(values) for name, values in case["state_dict"].items()}
    assert list(module.state_dict()) == list(recorded)
    assert_close(list(module.state_dict().values()), list(recorded.values()), torch.float32)
    module.load_state_dict(recorded)
    for call in case["calls"]:
        x = tensor(call["input"]).requires_grad_()
        output, c_n = module(x, tensor(call["hidden"]))
        (output.square().sum() + c_n.sum()).backward()
        assert_close([output, c_n], [tensor(call["output"]), tensor(call["c_n"])])
        # pytorch-qrnn could not run backward with zoneout in eval, so that case has no gradient.
        if "zoneout" not in case["arguments"]:
            assert_close(x.grad, tensor(call["input_grad"]))


def test_a_whole_pickled_module(device):
    saved = torch.load(CASES / "pytorch_qrnn_module.pt", weights_only=False)
    module = saved["module"].to(device)
    assert "window=2" in repr(module)
    assert_close(module(saved["input"].to(device)), (saved["output"], saved["c_n"]))


def test_module_paths():
    import torchqrnn
    from torchqrnn.forget_mult import ForgetMult

    assert torchqrnn.forget_mult.ForgetMult is torchqrnn.ForgetMult is ForgetMult
    assert torchqrnn.qrnn.QRNN is QRNN


def test_warns_if_the_old_distribution_is_installed(tmp_path):
    command = [
        sys.executable,
        "-c",
        f"import sys; sys.path += [{str(tmp_path)!r}]; import torchqrnn",
    ]
    assert "PyTorch-QRNN" not in run(*command).stderr
    record = tmp_path / "PyTorch_QRNN-0.2.1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: PyTorch-QRNN\nVersion: 0.2.1\n")
    assert "pip uninstall PyTorch-QRNN" in run(*command).stderr


@pytest.mark.parametrize("window", [2, 4])
def test_saved_history_continues_a_sequence(device, window):
    module = QRNN(3, 4, 2, window=window, save_prev_x=True, device=device).double()
    x = leaf(7, 2, 3, device=device).detach()
    expected = reference.qrnn(module, x)[0]
    outputs, cell = [], None
    for piece in x.clone().split([3, 1, 0, 3]):
        output, cell = module(piece, cell)
        outputs.append(output)
        piece.fill_(torch.nan)
    assert_close(torch.cat(outputs), expected)
    assert_equal(module.layers[0].prevX, x[1 - window :])
    assert not module.layers[1].prevX.requires_grad
    assert not list(module.buffers())
    module.reset()
    assert_close(module(x)[0], expected)


def test_a_smaller_last_batch_points_to_reset_and_changes_nothing():
    module = QRNN(3, 4, 2, window=2, save_prev_x=True)
    module(torch.randn(5, 3, 3))
    module.layers[0].reset()
    with pytest.raises(RuntimeError, match=r"\[1, 2, 4\].*\[1, 3, 4\].*reset\(\)"):
        module(torch.randn(5, 2, 3))
    assert module.layers[0].prevX is None


def test_saved_history_follows_the_input_and_streams_ignore_it(device):
    module = QRNN(3, 4, window=2, save_prev_x=True)
    x = torch.randn(6, 2, 3)
    cell = module(x[:3])[1]
    module.to(device).double()
    later = x[3:].to(device).double()
    assert_close(module.stream(later)[0], reference.qrnn(module, later)[0])
    output = module(later, cell.to(later))[0]
    assert_close(output, reference.qrnn(module, x)[0][3:], torch.float32)


def test_zoneout_and_prev_x_are_set_from_outside(device):
    module = QRNN(3, 4, window=2, device=device).double().eval()
    x = leaf(5, 2, 3, device=device)
    module.layers[0].zoneout = 0.5
    module.layers[0].prevX = torch.ones(1, 2, 3)
    module.layers[0].prevX[:, 1] = 0
    expected = reference.qrnn(module, x, history=module.layers[0].prevX)[:2]
    assert_same_with_gradients(module(x), expected, [x])


class Double(nn.Module):
    def forward(self, tensor):
        return 2 * tensor


def by_wrapping(layer):
    layer.linear = nn.Sequential(layer.linear, Double())


def by_a_hook(layer):
    layer.linear.register_forward_hook(lambda _module, _args, output: 2 * output)


def by_a_pre_hook(layer):
    layer.linear.register_forward_pre_hook(lambda _module, args: 2 * args[0])


def by_replacing_forward(layer):
    forward = layer.linear.forward
    layer.linear.forward = lambda x: 2 * forward(x)


def by_parametrizing(layer):
    parametrize.register_parametrization(layer.linear, "weight", Double())


@pytest.mark.parametrize(
    "double", [by_wrapping, by_a_hook, by_a_pre_hook, by_replacing_forward, by_parametrizing]
)
def test_a_changed_linear_is_called(device, double):
    layer = QRNNLayer(3, 4, window=2, bias=False, batch_first=True, device=device).double()
    expected = copy.deepcopy(layer)
    expected.linear.weight.data *= 2
    double(layer)
    x = leaf(2, 5, 3, device=device)
    assert_same_with_gradients(layer(x, lengths=[5, 3]), expected(x, lengths=[5, 3]), [x])


def test_global_hooks_see_the_time_first_window():
    layer, seen = QRNNLayer(3, 4, window=2, batch_first=True), []
    with nn.modules.module.register_module_forward_pre_hook(
        lambda _, args: seen.append(args[0].shape)
    ):
        layer(torch.randn(2, 5, 3))
    assert seen == [(2, 5, 3), (5, 2, 6)]
