"""The AWD-QRNN language model (Merity, Keskar and Socher, 2018): a QRNN with dropout everywhere."""

from itertools import pairwise

from torch import Tensor, nn
from torch.func import functional_call

from lm_model import State, TextModel
from torchqrnn_cpp import QRNNLayer, QRNNState

WORD_DROPOUT, WEIGHT_DROPOUT = 0.1, 0.1
OUTER_DROPOUT, INNER_DROPOUT = 0.4, 0.3


class AwdModel(TextModel):
    def __init__(self, vocabulary_size: int, embedding: int, size: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, embedding)
        widths = pairwise([embedding, *[size] * (layers - 1), embedding])
        self.layers = nn.ModuleList(
            QRNNLayer(*sizes, window=1 if depth else 2) for depth, sizes in enumerate(widths)
        )
        self.output = nn.Linear(embedding, vocabulary_size)
        self.output.weight = self.embedding.weight
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        nn.init.zeros_(self.output.bias)

    def forward(self, tokens: Tensor, state: State = ()) -> tuple[Tensor, State]:
        _, features, state = self.encode(tokens, state)
        return self.output(features), state

    def encode(self, tokens: Tensor, state: State) -> tuple[Tensor, Tensor, State]:
        """Return the last layer's output before and after its dropout, and the next state."""
        kept_words = self._mask(self.output.bias, WORD_DROPOUT)
        features = self.embedding(tokens) * kept_words[tokens].unsqueeze(2)
        new_state: list[Tensor] = []
        for depth, layer in enumerate(self.layers):
            features = features * self._mask(features[0], INNER_DROPOUT if depth else OUTER_DROPOUT)
            weight = layer.get_parameter("linear.weight")
            dropped = {
                "linear.weight": nn.functional.dropout(weight, WEIGHT_DROPOUT, self.training)
            }
            own = QRNNState(*state[2 * depth : 2 * depth + 2])
            features, own = functional_call(layer, dropped, (features, own))
            new_state += own
        return features, features * self._mask(features[0], OUTER_DROPOUT), tuple(new_state)

    def _mask(self, like: Tensor, dropout: float) -> Tensor:
        """One draw, which then serves every step."""
        return nn.functional.dropout(like.new_ones(like.shape), dropout, self.training)
