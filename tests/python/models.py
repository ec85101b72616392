"""Small models over each public entry point, for the tests of PyTorch's transforms."""

import torch
from torch import nn

from helpers import leaf, with_nan_padding
from torchqrnn_cpp import QRNN, DropInLSTM, QRNNDecoder, QRNNState, forget_mult


class Scan(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.gate = nn.Linear(4, 4)
        self.options = options

    def forward(self, x, lengths):
        first = x.mean(1 if self.options.get("batch_first") else 0)
        return (forget_mult(self.gate(x).sigmoid(), x, first, **self.options),)


class Stack(nn.Module):
    def __init__(self, ragged=False, **options):
        super().__init__()
        self.qrnn = QRNN(4, 4, **options)
        self.ragged = ragged

    def forward(self, x, lengths):
        return self.qrnn(x, lengths=lengths if self.ragged else None)


class Stream(Stack):
    def forward(self, x, lengths):
        _, state = self.qrnn(x, QRNNState(), lengths=lengths if self.ragged else None)
        output, state = self.qrnn.stream(x, state)
        return output, *state


class Lstm(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.lstm = DropInLSTM(4, 4, **options)

    def forward(self, x, lengths):
        output, state = self.lstm(x, self.lstm(x)[1])
        return output, *state


class Episodes(nn.Module):
    """Resets in both directions, with a state and a history. They follow from the input."""

    def __init__(self, stages=1):
        super().__init__()
        self.both_ways = QRNN(4, 2, bidirectional=True, window=3, batch_first=True)
        self.lstm = DropInLSTM(4, 4, stages=stages, window=4, carry_history=True)

    def forward(self, x, lengths):
        resets = x[..., 0] > 0.5
        y, cell = self.both_ways(x.transpose(0, 1), lengths=lengths, resets=resets.T)
        first = self.lstm(x, resets=resets)[1]
        output, state = self.lstm(y.transpose(0, 1), first, lengths=lengths, resets=resets)
        return output, cell, *state


class EncoderDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = QRNN(4, 3, 2, bidirectional=True)
        self.decoder = QRNNDecoder(4, 4, 6, 2)

    def forward(self, x, lengths):
        output, state = self.decoder(x, *self.encoder(x, lengths=lengths), memory_lengths=lengths)
        return output, *state


MODELS = {
    "forget_mult": Scan,
    "forget_mult reversed": lambda: Scan(reverse=True, batch_first=True),
    "QRNN": Stack,
    "QRNN bidirectional lengths": lambda: Stack(
        True, num_layers=2, bidirectional=True, window=[3, 1], input_gate=True, dense=True
    ),
    "QRNN stream": lambda: Stream(True, num_layers=2, window=[3, 2], output_gate=False),
    "DropInLSTM": lambda: Lstm(window=2, carry_history=True),
    "DropInLSTM bidirectional": lambda: Lstm(
        num_layers=2, bidirectional=True, proj_size=2, batch_first=True
    ),
    "QRNNDecoder": EncoderDecoder,
    "resets": Episodes,
    "two stages": lambda: Lstm(stages=2, bidirectional=True, proj_size=3, batch_first=True),
    "two stages with resets": lambda: Episodes(stages=2),
}


def example(steps, batch, device, dtype=torch.float32):
    x = torch.randn(steps, batch, 4, device=device, dtype=dtype, requires_grad=True)
    lengths = torch.randint(0, steps + 1, (batch,), device=device)
    lengths[0] = steps
    return x, lengths


def random_stack(draw, device, **fixed):
    layers, gates = draw.randint(1, 3), draw.randint(2, 4)
    options = {
        name: draw.random() < 0.5 for name in ("bias", "batch_first", "bidirectional", "dense")
    }
    options.update(
        window=draw.choice([draw.randint(1, 4), [draw.randint(1, 4) for _ in range(layers)]]),
        output_gate=gates > 2,
        input_gate=gates > 3,
        zoneout=draw.choice([0, 0.25]),
        dropout=draw.choice([0, 0.5]),
        **fixed,
    )
    sizes = [draw.choice([1, 2, 3, 4, 9]) for _ in range(2)]
    return QRNN(*sizes, layers, device=device, dtype=torch.float64, **options).eval()


def random_input(module, steps, lengths, device):
    shape = (len(lengths), steps) if module.batch_first else (steps, len(lengths))
    x = leaf(*shape, module.input_size, device=device)
    return with_nan_padding(x, lengths, module.batch_first)
