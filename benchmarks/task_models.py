"""The models of the accuracy benchmark's tasks. All take their input with time first.

Each builds its recurrent layers last, so that a seed gives every contender the same other weights.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from tasks import Recurrent

#: The numbers of the tokens that every vocabulary starts with.
PADDING, UNKNOWN, BOUNDARY = range(3)
SPECIAL_TOKENS = 3


class Reader(nn.Module):
    """An encoder of the input, a recurrent layer, and a linear map of its output or its h_n."""

    def __init__(
        self, encoder: nn.Module, head: nn.Module, layer: nn.Module, *, reads_h_n: bool
    ) -> None:
        super().__init__()
        self.encoder, self.head, self.layer, self.reads_h_n = encoder, head, layer, reads_h_n

    def forward(self, input: Tensor) -> Tensor:
        output, state = self.layer(self.encoder(input))
        h_n = state if isinstance(state, Tensor) else state[0]
        result: Tensor = self.head(h_n[-1] if self.reads_h_n else output)
        return result


def reader(
    encoder: nn.Module,
    recurrent: Recurrent,
    sizes: tuple[int, int, int],
    layers: int,
    dropout: float,
    *,
    reads_h_n: bool = False,
    both_ways: bool = False,
) -> Reader:
    """`sizes` are the features of the encoder, of the recurrent layer and of the result."""
    features, units, outputs = sizes
    head = nn.Sequential(nn.Dropout(dropout), nn.Linear(units * (1 + both_ways), outputs))
    layer = recurrent(
        features, units, layers, dropout=dropout * (layers > 1), bidirectional=both_ways
    )
    return Reader(encoder, head, layer, reads_h_n=reads_h_n)


class FeatureEmbedding(nn.Module):
    """Joins one embedding for each feature of a token. The features are its last dimension."""

    def __init__(self, counts: Sequence[int], widths: Sequence[int], dropout: float) -> None:
        super().__init__()
        self.tables = nn.ModuleList(map(nn.Embedding, counts, widths))
        self.dropout = nn.Dropout(dropout)
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.3)

    def forward(self, features: Tensor) -> Tensor:
        parts = [table(features[..., index]) for index, table in enumerate(self.tables)]
        joined: Tensor = self.dropout(torch.cat(parts, -1))
        return joined


class Speller(nn.Module):
    """An encoder of letters that reads both ways, and a decoder of phones that attends to it."""

    def __init__(
        self, recurrent: Recurrent, letters: int, phones: int, units: int, dropout: float
    ) -> None:
        super().__init__()
        width = 128
        self.letters, self.phones = nn.Embedding(letters, width), nn.Embedding(phones, width)
        self.dropout = nn.Dropout(dropout)
        self.keys = nn.Linear(2 * units, units, bias=False)
        self.head = nn.Sequential(
            nn.Linear(3 * units, units), nn.Tanh(), nn.Dropout(dropout), nn.Linear(units, phones)
        )
        self.encoder = recurrent(width, units, 2, dropout=dropout, bidirectional=True)
        self.decoder = recurrent(width, units, 2, dropout=dropout)

    def forward(self, pairs: Tensor) -> Tensor:
        """`pairs` is (T, B, 2), with the letters and the phone before each of those to predict.

        Only training reads those phones. Otherwise the decoder is fed its own best guesses.
        """
        letters, earlier = pairs.unbind(2)
        memory, state = self.encoder(self.dropout(self.letters(letters)))
        # The reversed layers end at the first letter, and so have not just read the padding.
        state = tree_map(lambda part: part[1::2].contiguous(), state)
        memory = memory.transpose(0, 1)
        keys, is_letter = self.keys(memory), letters.T[:, None] != PADDING

        def decode(phones: Tensor) -> Tensor:
            queries = self.decoder(self.dropout(self.phones(phones)), state)[0].transpose(0, 1)
            scores = (queries @ keys.mT / keys.size(2) ** 0.5).where(is_letter, -torch.inf)
            logits: Tensor = self.head(torch.cat([queries, scores.softmax(2) @ memory], 2))
            return logits.transpose(0, 1)

        logits = decode(earlier if self.training else earlier[:1])
        while len(logits) < len(letters):
            logits = decode(torch.cat([earlier[:1], logits.argmax(2)]))
        return logits


class Forecaster(nn.Module):
    """Scales each window by its own mean and deviation, and predicts all steps ahead at once."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, past: Tensor) -> Tensor:
        deviation, mean = torch.std_mean(past, 0)
        deviation = deviation + 0.01
        ahead: Tensor = self.inner((past - mean) / deviation)
        return ahead.view(past.size(1), -1, past.size(2)).transpose(0, 1) * deviation + mean
