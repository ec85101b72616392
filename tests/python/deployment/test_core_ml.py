"""Core ML's converter takes what `decompositions()` leaves. Only macOS could run the result."""

import pytest
import torch
from torch import nn

import torchqrnn_cpp
from helpers import assert_close
from shipping import HOLDERS
from torchqrnn_cpp import QRNNDecoder

pytestmark = pytest.mark.slow


class WithConstantInputs(nn.Module):
    """The converter computes whatever depends on constants alone, by its own operators."""

    def __init__(self, model, arguments):
        super().__init__()
        self.model, self.count = model, len(arguments)
        for index, argument in enumerate(arguments):
            self.register_buffer(f"argument{index}", argument)

    def forward(self, unused):
        arguments = [self.get_buffer(f"argument{index}") for index in range(self.count)]
        results = self.model(*arguments)
        return [result + unused for result in torch.utils._pytree.tree_leaves(results)]


def converted(model, example):
    import coremltools

    program = torch.export.export(model, example)
    program = program.run_decompositions(torchqrnn_cpp.decompositions())
    pipeline = coremltools.PassPipeline.EMPTY
    return coremltools.convert(program, convert_to="milinternal", pass_pipeline=pipeline)


def assert_converter_agrees(model, arguments):
    constant, zero = WithConstantInputs(model, arguments), torch.zeros(1)
    outputs = converted(constant, (zero,)).functions["main"].outputs
    assert_close([torch.from_numpy(output.op.x.val) for output in outputs], constant(zero))


@pytest.mark.parametrize("option", ["nothing", "all"])
@pytest.mark.parametrize("module", HOLDERS)
def test_every_kind_of_layer_converts(module, option):
    model = HOLDERS[module](option)
    arguments = model.example(7, 3)
    outputs = converted(model, arguments).functions["main"].outputs
    assert [output.shape for output in outputs] == [result.shape for result in model(*arguments)]
    assert_converter_agrees(model, arguments)


def test_the_decoder_converts():
    arguments = torch.randn(5, 3, 4), torch.randn(6, 3, 8), torch.randn(2, 3, 8)
    assert_converter_agrees(QRNNDecoder(4, 6, 8, 2).eval(), arguments)


def test_the_table_leaves_a_models_own_integers_whole():
    class Seconds(nn.Module):
        def forward(self, microseconds):
            return microseconds.clamp(min=2**40).div(1000, rounding_mode="floor")

    times = torch.tensor([1_700_000_000_000_123, 5])
    program = torch.export.export(Seconds(), (times,))
    lowered = program.run_decompositions(torchqrnn_cpp.decompositions()).module()
    assert lowered(times).tolist() == [1_700_000_000_000, 2**40 // 1000]
