"""Types and defaults of the examples' arguments."""

import argparse

import torch


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be an integer of at least 1, got '{text}'")
    return int(text)


def natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be an integer of at least 0, got '{text}'")
    return int(text)


def probability(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"must be a probability in [0, 1], got '{text}'")
    return float(text)


def usable_device(text: str) -> torch.device:
    try:
        torch.empty(0, device=text)
    except (RuntimeError, AssertionError) as error:
        raise argparse.ArgumentTypeError(f"'{text}' is no device of this machine") from error
    return torch.device(text)


def default_device() -> str:
    """The GPU, if there is one and the package was built for it."""
    from torchqrnn_cpp import build_info

    return "cuda" if build_info()["cuda"] and torch.cuda.is_available() else "cpu"
