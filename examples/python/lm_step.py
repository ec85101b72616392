"""One step of truncated backpropagation, replayed from a CUDA graph where it can be."""

import torch
from torch import Tensor, nn

from lm_model import State, summed_loss

WARM_UP_STEPS = 3


class TrainingStep:
    max_gradient_norm = 10.0

    def __init__(self, model: nn.Module, weight_decay: float, capture: bool) -> None:
        self.model = model
        device = next(model.parameters()).device
        # A graph reads and writes fixed addresses, so all that changes lives in tensors.
        self.rate = torch.zeros((), device=device)
        self.total_loss = torch.zeros((), device=device, dtype=torch.float64)
        self.state: State = ()
        self.optimizer = torch.optim.SGD(
            model.parameters(), self.rate, weight_decay=weight_decay, fused=True
        )
        self.capture = capture
        self.steps_taken = 0
        self.graph: torch.cuda.CUDAGraph | None = None
        self.graph_tokens = torch.empty(0)

    def start_epoch(self, rate: float) -> None:
        self.model.train()
        self.rate.fill_(rate)
        for tensor in (self.total_loss, *self.state):
            tensor.zero_()

    def __call__(self, tokens: Tensor) -> None:
        """Train on (T + 1, B) tokens. The graph is captured for the shape that comes first."""
        if self.steps_taken == 0:
            self.graph_tokens = tokens.clone()
        self.steps_taken += 1
        usual = tokens.shape == self.graph_tokens.shape
        if not (self.capture and usual and self.steps_taken > WARM_UP_STEPS):
            self._run(tokens)
            return
        if self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self._run(self.graph_tokens)
        self.graph_tokens.copy_(tokens)
        self.graph.replay()

    def losses(self, tokens: Tensor) -> tuple[Tensor, Tensor, State]:
        """Return what to minimise, the loss summed over the tokens, and the next state."""
        logits, state = self.model(tokens[:-1], self.state)
        loss = summed_loss(logits, tokens[1:])
        # Summed over steps and averaged over the batch, as in the QRNN paper.
        return loss / tokens.size(1), loss, state

    def _run(self, tokens: Tensor) -> None:
        self.optimizer.zero_grad()
        objective, loss, state = self.losses(tokens)
        objective.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), self.max_gradient_norm)
        self.optimizer.step()
        with torch.no_grad():
            self.total_loss += loss
            self.state = self.state or tuple(torch.empty_like(part) for part in state)
            for kept, new in zip(self.state, state, strict=True):
                kept.copy_(new)
