"""Reading text, and checkpoints that survive a diverged run, a kill and a bad path."""

import codecs
import glob
import math
import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

CHECKPOINT_FORMAT = 1


class InputError(Exception):
    """Something the user can put right. Its message is one line."""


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


@contextmanager
def _temporary_beside(path: Path) -> Iterator[Path]:
    temporary = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
        finally:
            temporary.unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:
        raise InputError(f"cannot write {path}: {str(error).splitlines()[0]}") from error


def prepare_to_save(path: Path) -> None:
    """Fail now rather than after training, and remove what a run left when it was killed."""
    path = path.resolve() if path.is_symlink() else path
    with _temporary_beside(path) as temporary:
        for left in path.parent.glob(f"{glob.escape(path.name)}.*.tmp"):
            if left.stem.removeprefix(f"{path.name}.").isdecimal():
                left.unlink()
        temporary.touch()


def check_has_not_diverged(loss: float, before: float, words: int, when: str) -> None:
    """With clipped gradients a ruined model's loss stays finite, but it leaps past guessing's."""
    if not loss < 2 * max(before, math.log(words)):
        raise InputError(f"training diverged {when}, so nothing more is saved; lower --lr")


def save_checkpoint(contents: dict[str, Any], path: Path) -> None:
    """Replace the file whole or not at all. It keeps its mode, and the links to it."""
    path = path.resolve() if path.is_symlink() else path
    if not all(leaf.isfinite().all() for leaf in tree_leaves(contents) if torch.is_tensor(leaf)):
        raise InputError(f"training diverged, so {path} is left as it was; lower --lr")
    with _temporary_beside(path) as temporary:
        with temporary.open("wb") as file:
            if path.exists():
                shutil.copymode(path, temporary)
            torch.save({"format": CHECKPOINT_FORMAT, **contents}, file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)


def load_checkpoint(path: Path, settings: dict[str, Any]) -> dict[str, Any] | None:
    """Return None if there is no file. One that was made with other `settings` is an error."""
    if not path.exists():
        return None
    try:
        # torch.load reads no checksum, and gives garbage for a record that is marked as a folder.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() or any(entry.external_attr & 0x10 for entry in archive.infolist()):
                raise zipfile.BadZipFile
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
