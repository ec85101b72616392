"""Train on one sequence of a million steps, of which each rank holds a piece.

A hidden bit flips about once in a thousand steps, and the model sees it through heavy noise.

    torchrun --nproc-per-node 2 examples/python/long_sequence.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

from arguments import positive
from torchqrnn_cpp import QuasiLSTM, parallel

NOISE = 3.0


def own_piece(steps: int, seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return this rank's steps of the noisy signal and of the bit, each (T, 1, 1)."""
    generator = torch.Generator().manual_seed(seed)
    bits = (torch.rand(steps, 1, 1, generator=generator) < 1e-3).cumsum(0).remainder(2).float()
    signal = (2 * bits - 1) / NOISE + torch.randn(steps, 1, 1, generator=generator)
    own = torch.stack([signal, bits]).tensor_split(dist.get_world_size(), 1)[dist.get_rank()]
    return own[0].to(device), own[1].to(device)


def total(own: Tensor) -> float:
    summed = own.detach().clone()
    dist.all_reduce(summed)
    return summed.item()


def train(steps: int, updates: int, device: torch.device) -> None:
    # The same seed gives every rank the same head.
    torch.manual_seed(0)
    recurrent = parallel.SequenceParallel(QuasiLSTM(1, 8).to(device))
    head = nn.Linear(8, 1).to(device)
    optimizer = torch.optim.Adam([*recurrent.parameters(), *head.parameters()], 0.05)
    report = print if dist.get_rank() == 0 else lambda *_: None

    signal, bits = own_piece(steps, 0, device)
    for update in range(1, updates + 1):
        optimizer.zero_grad()
        scores = head(recurrent(signal)[0])
        # The ranks' losses add up to the mean over the whole sequence.
        loss = nn.functional.binary_cross_entropy_with_logits(scores, bits, reduction="sum") / steps
        torch.autograd.backward(loss)
        # The wrapper sums the gradients of its own parameters only.
        for parameter in head.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()
        if update % 10 == 0:
            report(f"update {update}: loss {total(loss):.4f}")

    signal, bits = own_piece(steps, 1, device)
    with torch.no_grad():
        guesses = {"each step alone": signal, "the model": head(recurrent(signal)[0])}
    for name, scores in guesses.items():
        report(
            f"on a new sequence, {name} is right {total(((scores > 0) == bits).sum()) / steps:.1%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=positive, default=1_000_000, help="over all ranks")
    parser.add_argument("--updates", type=positive, default=60)
    arguments = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start it with torchrun --nproc-per-node 2")
    device, gpus = torch.device("cpu"), torch.cuda.device_count()
    if gpus:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(device)
    # NCCL wants a GPU for each rank.
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    try:
        train(arguments.steps, arguments.updates, device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
