"""What both benchmark commands say of the machine, and how they print a table."""

import platform
from pathlib import Path

import torch

from torchqrnn_cpp import build_info


def usable_devices() -> list[str]:
    """The fastest comes last."""
    return ["cpu", "cuda"] if build_info()["cuda"] and torch.cuda.is_available() else ["cpu"]


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next(
        (line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine()
    )
    return f"{name}, {torch.get_num_threads()} threads"


def markdown_table(title: str, columns: list[str], rows: list[list[str]]) -> str:
    """Each row starts with its name."""
    lines = [["", *columns], ["---"] * (len(columns) + 1), *rows]
    return f"\n{title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)
