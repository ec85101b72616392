"""Reads seven public data sets as their publishers ship them. docs/accuracy.md says whose they are.

Each reader checks every line, and names the first one that does not fit.
"""

import csv
import gzip
import json
import math
import re
import zlib
from collections.abc import Iterator, Sequence, Sized
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import NoReturn

#: The words of a sentence, each with its chunk tag.
Sentence = list[tuple[str, str]]
#: For each quarter note, the keys of a piano that sound, from 0 to 87.
Chorale = list[list[int]]

KEYS, LOWEST_NOTE = 88, 21
LOADS = ("HUFL", "HULL", "MUFL", "MULL", "LUFL", "LULL", "OT")
WEATHER = ("prcp(mm/day)", "srad(W/m2)", "tmax(C)", "tmin(C)", "vp(Pa)")

_SMILES_TOKEN = re.compile(r"\[[\w@+\-:*]+\]|Br|Cl|%\d\d|[BCNOPSFIbcnops\d()=#\-./\\:*]", re.ASCII)


class DataError(Exception):
    """A data set's file is missing, or is not what its publisher ships."""


def check_size(path: Path, what: str, given: Sized, fewest: int = 1) -> None:
    if len(given) < fewest:
        raise DataError(f"{path} has too few {what}: {len(given)}, and it needs {fewest}")


def _text(path: Path) -> str:
    opener = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            text: str = file.read()
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"cannot read {path}: {cause}") from error
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text (byte {error.start})") from error
    if "\0" in text:
        raise DataError(f"{path} is not UTF-8 text (it holds NUL bytes)")
    return text


def _refuse(path: Path, line: int, expected: str, found: object) -> NoReturn:
    raise DataError(f"{path}, line {line}: expected {expected}, got {str(found)[:60]!r}")


def _rows(
    path: Path, columns: Sequence[str], *, commas: bool, header_line: int = 1
) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of each line that is not empty, and its fields in these columns."""
    lines = _text(path).splitlines()[header_line - 1 :]
    fields = csv.reader(lines) if commas else map(str.split, lines)
    header = next(fields, [])
    if not set(columns) <= set(header):
        _refuse(
            path,
            header_line,
            f"a header with {(',' if commas else ' ').join(columns)}",
            "".join(lines[:1]),
        )
    for number, row in enumerate(fields, header_line + 1):
        if not any(map(str.strip, row)):
            continue
        if len(row) != len(header):
            _refuse(path, number, f"{len(header)} fields", lines[number - header_line])
        yield number, [row[header.index(column)] for column in columns]


def _numbers(path: Path, line: int, fields: Sequence[str]) -> list[float]:
    try:
        numbers = [float(field) for field in fields]
    except ValueError:
        numbers = [math.nan]
    if not all(map(math.isfinite, numbers)):
        _refuse(path, line, "finite numbers", " ".join(fields))
    return numbers


def read_words(path: Path) -> list[str]:
    """Return the words of a text with a sentence on each line. A line's end counts as a word."""
    lines = filter(None, map(str.split, _text(path).splitlines()))
    return [word for line in lines for word in (*line, "\n")]


def read_chunks(path: Path) -> list[Sentence]:
    """CoNLL-2000 has a word, its part of speech and its tag on each line, and comes gzipped."""
    zipped = path.with_name(path.name + ".gz")
    path = zipped if zipped.exists() and not path.exists() else path
    sentences: list[Sentence] = [[]]
    for number, line in enumerate(_text(path).splitlines(), 1):
        fields = line.split()
        if not fields:
            sentences.append([])
        elif len(fields) == 3 and re.fullmatch(r"O|[BI]-[A-Z]+", fields[2]):
            sentences[-1].append((fields[0], fields[2]))
        else:
            _refuse(path, number, "a word, its part of speech and a tag such as B-NP", line)
    return [sentence for sentence in sentences if sentence]


def read_pronunciations(path: Path) -> dict[str, list[tuple[str, ...]]]:
    """Return each word's distinct pronunciations in cmudict.dict, without their stress."""
    words: dict[str, list[tuple[str, ...]]] = {}
    for number, line in enumerate(_text(path).splitlines(), 1):
        entry = " ".join(line.partition("#")[0].split())
        found = re.fullmatch(r"([^ A-Z]+?)(?:\(\d+\))?((?: [A-Z]{1,2}[012]?)+)", entry)
        if found:
            phones = tuple(re.findall("[A-Z]+", found[2]))
            known = words.setdefault(found[1], [])
            known += [] if phones in known else [phones]
        elif entry:
            _refuse(path, number, "a word in lower case and its phones", line)
    return words


def read_molecules(path: Path) -> list[list[str]]:
    """Return the tokens of each distinct SMILES string in MoleculeNet's HIV.csv."""
    molecules = {}
    for number, (smiles,) in _rows(path, ["smiles"], commas=True):
        molecules[smiles] = _SMILES_TOKEN.findall(smiles)
        if not smiles or "".join(molecules[smiles]) != smiles:
            _refuse(path, number, "a SMILES string", smiles)
    return [molecules[smiles] for smiles in sorted(molecules)]


def read_chorales(path: Path) -> dict[str, list[Chorale]]:
    """Return the pieces of the splits "train", "valid" and "test"."""
    try:
        splits = json.loads(_text(path))
        return {
            name: [
                [
                    [range(LOWEST_NOTE, LOWEST_NOTE + KEYS).index(note) for note in chord]
                    for chord in piece
                ]
                for piece in splits[name]
            ]
            for name in ("train", "valid", "test")
        }
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(
            f"{path} must be JSON with train, valid and test, each a list of pieces, which are "
            f"lists of chords of MIDI notes from 21 to 108: {type(error).__name__}: {error}"
        ) from error


def read_loads(path: Path) -> list[list[float]]:
    """Return ETTh1's seven columns, hour by hour."""
    hours: list[list[float]] = []
    for number, (time, *fields) in _rows(path, ["date", *LOADS], commas=True):
        expected = datetime(2016, 7, 1) + timedelta(hours=len(hours))
        if time != str(expected):
            _refuse(path, number, f"the hour {expected}", time)
        hours.append(_numbers(path, number, fields))
    return hours


def _read_days(
    path: Path, columns: Sequence[str], header_line: int, first: date, last: date
) -> list[list[float]]:
    """Return a CAMELS table's rows for these days. Its first three `columns` are the date."""
    days: list[list[float]] = []
    for number, fields in _rows(path, columns, commas=False, header_line=header_line):
        year, month, day, *values = _numbers(path, number, fields)
        expected = first + timedelta(len(days))
        if (year, month, day) == expected.timetuple()[:3]:
            # CAMELS writes -999 for a day without a measurement.
            if -999 in values:
                _refuse(path, number, "a measurement", " ".join(fields))
            days.append(values)
        elif days:
            _refuse(path, number, f"the day {expected}", " ".join(fields[:3]))
        if len(days) > (last - first).days:
            return days
    raise DataError(f"{path} must hold each day from {first} to {last}")


def read_river(forcing: Path, flows: Path, first: date, last: date) -> list[list[float]]:
    """Return each day's weather, and then the flow that was observed."""
    weather = _read_days(forcing, ["Year", "Mnth", "Day", *WEATHER], 4, first, last)
    observed = _read_days(flows, ["YR", "MNTH", "DY", "OBS_RUN"], 1, first, last)
    return [day + flow for day, flow in zip(weather, observed, strict=True)]
