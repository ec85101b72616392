"""A bidirectional QRNN encoder, the paper's decoder, and beam search."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchqrnn_cpp import QRNN, QRNNDecoder, QRNNState

PAD, START, END, UNKNOWN = range(4)


class Translator(nn.Module):
    """The encoder lives on `devices[0]` and the decoder on `devices[-1]`."""

    def __init__(
        self, source_words: int, target_words: int, size: int, layers: int, dropout: float,
        devices: Sequence[torch.device],
    ) -> None:  # fmt: skip
        super().__init__()
        self.first, self.last = devices[0], devices[-1]
        self.source_embedding = nn.Embedding(source_words, size).to(self.first)
        self.encoder = QRNN(size, size, layers, dropout=dropout, bidirectional=True, window=2).to(
            self.first
        )
        self.target_embedding = nn.Embedding(target_words, size).to(self.last)
        self.decoder = QRNNDecoder(size, 2 * size, 2 * size, layers, dropout=dropout).to(self.last)
        self.output = nn.Linear(2 * size, target_words).to(self.last)

    def encode(self, source: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the memory, the last cells and the lengths, on the decoder's device."""
        lengths = (source != PAD).sum(0)
        memory, final = self.encoder(self.source_embedding(source.to(self.first)), lengths=lengths)
        return memory.to(self.last), final.to(self.last), lengths

    def decode(
        self, tokens: Tensor, encoded: tuple[Tensor, Tensor, Tensor], state: QRNNState | None = None
    ) -> tuple[Tensor, QRNNState]:
        memory, final, lengths = encoded
        embedded = self.target_embedding(tokens)
        features, new_state = self.decoder(embedded, memory, final, state, memory_lengths=lengths)
        return self.output(features), new_state

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """Return the loss per token. Both are padded (T, B); targets run from START to END."""
        target = target.to(self.last)
        logits, _ = self.decode(target[:-1], self.encode(source))
        return nn.functional.cross_entropy(
            logits.flatten(0, 1), target[1:].flatten(), ignore_index=PAD
        )

    @torch.no_grad()
    def beam_search(self, source: Tensor, width: int) -> list[list[int]]:
        """Return the likeliest translation found for each source, without START and END."""
        batch = source.size(1)
        memory, final, lengths = self.encode(source)
        encoded = (
            memory.repeat_interleave(width, 1),
            final.repeat_interleave(width, 1),
            lengths.repeat_interleave(width),
        )
        tokens = torch.full((1, batch * width), START, device=self.last)
        # The beams of a source start out equal, so only one may be extended.
        scores = torch.full((batch, width), -torch.inf, device=self.last)
        scores[:, 0] = 0
        first_beams = torch.arange(batch, device=self.last)[:, None] * width
        state = None
        for steps_left in reversed(range(2 * len(source) + 10)):
            logits, state = self.decode(tokens[-1:], encoded, state)
            gains = logits[0].log_softmax(1)
            gains[:, [PAD, START]] = -torch.inf
            # A finished beam repeats END at no cost, and at the limit every beam must end.
            finished = tokens[-1] == END
            gains[finished | (steps_left == 0), END + 1 :] = -torch.inf
            gains[finished, END] = 0
            scores, choices = (scores.view(-1, 1) + gains).view(batch, -1).topk(width)
            parents = (first_beams + choices // gains.size(1)).flatten()
            tokens = torch.cat([tokens[:, parents], choices.view(1, -1) % gains.size(1)])
            state = QRNNState(
                *(part.index_select(1, parents) for part in state if part is not None)
            )
            # Scores only fall, so a finished best beam stays the best.
            if (tokens[-1, ::width] == END).all():
                break
        return [
            [token for token in best if token != END] for best in tokens[1:, ::width].t().tolist()
        ]
