"""A corpus of words, in a training, a validation and a test file."""

from pathlib import Path

import torch
from torch import Tensor

from files import InputError, read_lines

END, UNKNOWN = "<eos>", "<unk>"


def find_split(folder: Path, split: str) -> Path:
    """Also finds names such as ptb.train.txt and wiki.train.tokens."""
    plain = folder / f"{split}.txt"
    others = sorted(folder.glob(f"*.{split}.*"))
    if plain.exists() or not others:
        return plain
    if len(others) > 1:
        raise InputError(f"both {others[0]} and {others[1]} could be the {split} set")
    return others[0]


def read_corpus(folder: Path, streams: int) -> tuple[list[str], list[Tensor]]:
    """Return the vocabulary, and the tokens of the training, validation and test sets."""
    paths = [find_split(folder, split) for split in ("train", "valid", "test")]
    texts = [[word for line in read_lines(path) if line for word in (*line, END)] for path in paths]
    if len(texts[0]) < 2 * streams:
        raise InputError(f"{paths[0]} has {len(texts[0])} words, too few for a batch of {streams}")
    numbers = {word: n for n, word in enumerate(dict.fromkeys([END, UNKNOWN, *texts[0]]))}
    tokens = [
        torch.tensor([numbers.get(word, numbers[UNKNOWN]) for word in text]) for text in texts
    ]
    return list(numbers), tokens
