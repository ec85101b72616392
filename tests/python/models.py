"""Small models over each public entry point, for the tests of PyTorch's transforms."""

import torch
from torch import nn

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


class EncoderDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = QRNN(4, 3, bidirectional=True)
        self.decoder = QRNNDecoder(4, 4, 6)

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
}


def example(steps, batch, device, dtype=torch.float32):
    x = torch.randn(steps, batch, 4, device=device, dtype=dtype, requires_grad=True)
    lengths = torch.randint(0, steps + 1, (batch,), device=device)
    lengths[0] = steps
    return x, lengths
