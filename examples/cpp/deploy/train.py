"""Train a QRNN to predict a sine wave one step ahead, and save its weights for forecast.cpp."""

import sys

import torch
from torch import nn

from torchqrnn_cpp import QRNN


def main(path: str) -> None:
    torch.manual_seed(0)
    qrnn, head = QRNN(1, 16, window=2), nn.Linear(16, 1)
    model = nn.ModuleDict({"qrnn": qrnn, "head": head})
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(300):
        waves = torch.sin(0.3 * torch.arange(51).view(-1, 1, 1) + 7 * torch.rand(1, 16, 1))
        loss = (head(qrnn(waves[:-1])[0]) - waves[1:])[2:].square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    torch.save(model.state_dict(), path)
    print(f"mean squared error {loss.item():.6f}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "weights.pt")
