"""Long sequences that the accuracy tasks cut their samples from."""

import gzip
import re
import zlib
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

Split = Literal["train", "test"]

SHORTEST_TEXT = 10_000


class CorpusError(Exception):
    pass


def positions(length: int, split: Split, steps: int, count: int, device: torch.device) -> Tensor:
    """Return (steps, count) consecutive positions in a stream. Its last tenth is held out."""
    begin, end = (0, length * 9 // 10) if split == "train" else (length * 9 // 10, length)
    first = torch.randint(begin, end - steps + 1, (count,), device=device)
    return first + torch.arange(steps, device=device).unsqueeze(1)


def decoded(path: Path) -> str:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(
            path, "rt", encoding="utf-8-sig"
        ) as file:
            text: str = file.read()
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise CorpusError(f"cannot read {path}: {cause}") from error
    except UnicodeDecodeError as error:
        raise CorpusError(f"{path} is not UTF-8 text (byte {error.start})") from error
    if "\0" in text:
        raise CorpusError(f"{path} is not UTF-8 text (it holds NUL bytes)")
    return text


def read_text(path: Path) -> str:
    text = decoded(path)
    if len(words_of(text)) < SHORTEST_TEXT:
        raise CorpusError(f"{path} is too short: it must hold {SHORTEST_TEXT:,} letters")
    return text


def words_of(text: str) -> str:
    """Lower-case words between single spaces, less a corpus's placeholders such as <unk> and N."""
    return re.sub(r"(?:<\w+>|\bN\b|[\W\d_])+", " ", text).lower()


def numbered(text: str, device: torch.device) -> tuple[Tensor, int]:
    """Return each character's number, and how many there are."""
    alphabet, numbers = torch.tensor([*map(ord, text)]).unique(return_inverse=True)
    return numbers.to(device), len(alphabet)


def mackey_glass(length: int, device: torch.device) -> Tensor:
    """The chaotic series with a delay of 17, standardised, with 2% of noise."""
    delay, settling = 17, 1000
    values = [1.2] * (delay + 1)
    while len(values) < settling + length:
        delayed = values[-1 - delay]
        values.append(0.9 * values[-1] + 0.2 * delayed / (1 + delayed**10))
    series = torch.tensor(values[settling:])
    noise = torch.randn(length, generator=torch.Generator().manual_seed(0))
    return ((series - series.mean()) / series.std() + 0.02 * noise).to(device)
