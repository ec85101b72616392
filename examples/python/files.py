"""Reading text, and reading and writing checkpoints, for the examples."""

import argparse
import codecs
import os
from pathlib import Path
from typing import Any

import torch

CHECKPOINT_FORMAT = 1


class InputError(Exception):
    """Something the user can put right. Its message is one line."""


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


def read_lines(path: Path) -> list[list[str]]:
    """Return the words of each line, empty lines included. UTF-16 needs its byte-order mark."""
    try:
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start})") from error
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text (it holds NUL bytes)")
    # Files that were joined have marks in the middle, too. splitlines() would also break at form
    # feeds and the like, and shift one file of a pair against the other.
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    lines = [line.split() for line in text.split("\n")]
    if not any(lines):
        raise InputError(f"{path} is empty")
    return lines


def save_checkpoint(contents: dict[str, Any], path: Path) -> None:
    """Replace the file whole or not at all."""
    temporary = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as file:
                torch.save({"format": CHECKPOINT_FORMAT, **contents}, file)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:
        raise InputError(f"cannot write {path}: {str(error).splitlines()[0]}") from error


def load_checkpoint(path: Path, settings: dict[str, Any]) -> dict[str, Any] | None:
    """Return None if there is no file. One that was made with other `settings` is an error."""
    if not path.exists():
        return None
    try:
        contents: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        version, stored = contents["format"], dict(contents["settings"])
    except Exception as error:
        raise InputError(f"{path} is damaged, or is no checkpoint of this example") from error
    if version != CHECKPOINT_FORMAT:
        raise InputError(f"{path} has format {version}; this example reads {CHECKPOINT_FORMAT}")
    changed = [name for name in settings if stored.get(name) != settings[name]]
    if changed:
        raise InputError(
            f"{path} was trained with another {', '.join(changed)}; choose a new --checkpoint"
        )
    return contents
