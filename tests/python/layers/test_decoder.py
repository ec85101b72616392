import random

import pytest
import torch

import reference
from helpers import assert_close, assert_same_with_gradients, leaf, with_nan_padding
from torchqrnn_cpp import QRNNDecoder, QRNNState


@pytest.mark.parametrize("seed", range(16))
def test_whole_and_step_by_step_equal_the_loop(device, seed):
    draw = random.Random(seed)
    layers, size, batch_first = draw.randint(1, 3), draw.choice([4, 6]), draw.random() < 0.5
    options = {"window": draw.randint(1, 3), "zoneout": draw.choice([0, 0.25]), "dropout": 0.5}
    module = QRNNDecoder(3, 4, size, layers, batch_first=batch_first, **options)
    module.to(device).double().eval()
    if seed % 4 >= 2:
        module.linears[0].register_forward_hook(lambda *_: None)
    lengths = [5, 0, 2] if seed % 2 else [5] * 3
    x = leaf(*((3, 6) if batch_first else (6, 3)), 3, device=device)
    memory = leaf(*((3, 5) if batch_first else (5, 3)), size, device=device)
    with_nan_padding(memory, lengths, batch_first)
    final = leaf(*draw.choice([(layers, 3, size), (2 * layers, 3, size // 2)]), device=device)
    sources = [x, memory, final, *module.parameters()]
    given = {"memory_lengths": lengths if seed % 2 else None}

    for pieces in ([6], [1, 1, 0, 1, 3]):
        outputs, state = [], None
        for piece in x.split(pieces, int(batch_first)):
            output, state = module(piece, memory, final, state, **given)
            outputs.append(output)
        expected = reference.decoder(module, x, memory, final, lengths)
        assert_same_with_gradients(
            (torch.cat(outputs, int(batch_first)), state.cell), expected, sources
        )


def test_memory_without_steps(device):
    module = QRNNDecoder(3, 4, 6).to(device).double()
    arguments = [leaf(*shape, device=device) for shape in [(5, 2, 3), (0, 2, 6), (1, 2, 6)]]
    assert_close(module(*arguments)[0], reference.decoder(module, *arguments, [0, 0])[0])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("input", torch.ones(5, 2, 4), "input must have 3 features"),
        ("memory", torch.ones(7, 2, 4), "memory must have 6 features"),
        ("memory", torch.ones(7, 1, 6), "memory must have a batch of 2"),
        ("memory", torch.ones(7, 2, 6).double(), "memory .*float32, got float64"),
        ("encoder_final", torch.ones(1, 1, 6), r"encoder_final must have shape \[1, 2, 6\]"),
        ("state", torch.ones(1, 2, 4), "state must be a QRNNState"),
        ("state", QRNNState(torch.ones(1, 1, 4)), "state.cell"),
        ("memory_lengths", [8, 1], r"memory_lengths must lie in \[0, 7\]"),
    ],
)
def test_refuses(name, value, message):
    shapes = {"input": (5, 2, 3), "memory": (7, 2, 6), "encoder_final": (1, 2, 6)}
    arguments = {key: torch.ones(shape) for key, shape in shapes.items()}
    with pytest.raises((RuntimeError, TypeError), match=message):
        QRNNDecoder(3, 4, 6)(**{**arguments, name: value})
