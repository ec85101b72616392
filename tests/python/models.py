"""Small models over each public entry point, for the tests of PyTorch's transforms."""

import torch
from torch import nn

import reference
from helpers import gradients, leaf, with_nan_padding
from torchqrnn_cpp import QRNN, DropInLSTM, QRNNDecoder, QRNNState, QuasiGRU, QuasiLSTM, forget_mult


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
    def __init__(self, kind=DropInLSTM, **options):
        super().__init__()
        self.lstm = kind(4, 4, **options)

    def forward(self, x, lengths):
        output, state = self.lstm(x, self.lstm(x)[1])
        return output, *state


class Gru(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = QuasiGRU(4, 5, window=2, carry_history=True)

    def forward(self, x, lengths):
        output, state = self.gru(x, self.gru(x)[1], lengths=lengths, resets=x[..., 0] > 0.5)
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
    "QuasiLSTM": lambda: Lstm(QuasiLSTM, bidirectional=True, proj_size=3, batch_first=True),
    "QuasiGRU": Gru,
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


def quasi_state(module, batch, **like):
    """Returns a random `hx`, and its parts by the names that the reference gives them."""
    outputs, rows = module.proj_size or module.hidden_size, len(module.all_weights)
    sizes = {"h": outputs} if module.mode == "LSTM" else {}
    sizes["cell"] = module.hidden_size
    if module.carry_history:
        sizes["history"] = (module.window - 1) * max(
            [module.input_size, outputs][: module.num_layers]
        )
    parts = {name: leaf(rows, batch, size, **like) for name, size in sizes.items()}
    return tuple(parts.values()) if len(parts) > 1 else parts["cell"], parts


def never_forgetting(device):
    """Returns a layer with a = 1 and many angles, 200,000 steps, and cells of length 1."""
    module = QuasiLSTM(4, 128, proj_size=2, device=device).requires_grad_(False)
    module.weight_ih_l0.zero_()
    module.bias_ih_l0[128:192] = 200
    module.bias_ih_l0[192:256] = torch.linspace(-3, 3, 64)
    cell = torch.tensor([0.6, 0.8], device=device).repeat(1, 1, 64)
    return module, torch.zeros(200_000, 1, 4, device=device), (cell[..., :2], cell)


def assert_turns_by_the_unrounded_bias(run, **like):
    """In 300 steps, a bias rounded to bfloat16 would turn a pair half a radian too far."""
    module = QuasiLSTM(4, 37, bidirectional=True, **like).requires_grad_(False)
    for name, parameter in module.named_parameters():
        if name.startswith("weight_ih"):
            parameter.zero_()
        elif name.startswith("bias"):
            parameter.uniform_(-1, 1)[37:56] = 100
    x, (hx, state) = torch.zeros(300, 2, 4, **like), quasi_state(module, 2, **like)
    output, (_, actual) = run(module, x, hx)
    expected = reference.drop_in_lstm(module, x, **state)[2]
    for got, wanted in zip(
        [actual, *gradients(actual, [hx[1]])],
        [expected, *gradients(expected, [hx[1]])],
        strict=True,
    ):
        error = reference.exact(got) - reference.exact(wanted)
        assert error.norm() <= torch.finfo(output.dtype).eps * reference.exact(wanted).norm()


def assert_keeps_its_length(cell):
    assert (cell.view(-1, 2).norm(dim=1) - 1).abs().max() < 0.02
