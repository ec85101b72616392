"""Six tasks on real data. Vocabularies and scales come from the training split alone."""

import math
import re
import zlib
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import date
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss, pad
from torch.nn.utils.rnn import pad_sequence

import real_data
from real_data import check_size
from task_models import (
    BOUNDARY,
    PADDING,
    SPECIAL_TOKENS,
    UNKNOWN,
    FeatureEmbedding,
    Forecaster,
    Speller,
    reader,
)
from tasks import SPLITS, Batch, Predict, Recurrent, Split, Task, windows


class RealTask(Task):
    """Its sequences may be padded, so its default loss skips the padding."""

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(output.flatten(0, 1), target.flatten(), ignore_index=PADDING)

    def draw_numbers(self, count: int, like: Tensor) -> Tensor:
        return torch.randint(count, (self.batch_size,), device=like.device)


def split_of(example: str) -> Split:
    """A tenth each is held out. A hash keeps an example there, whatever else the file holds."""
    by_digit: dict[int, Split] = {0: "test", 1: "valid"}
    return by_digit.get(zlib.crc32(example.encode()) % 10, "train")


class Vocabulary:
    def __init__(self, tokens: Iterable[str], fewest_uses: int = 1) -> None:
        kept = sorted(token for token, uses in Counter(tokens).items() if uses >= fewest_uses)
        self.numbers = {token: number for number, token in enumerate(kept, SPECIAL_TOKENS)}

    def __len__(self) -> int:
        return SPECIAL_TOKENS + len(self.numbers)

    def __getitem__(self, token: str) -> int:
        return self.numbers.get(token, UNKNOWN)

    def table(self, sequences: Iterable[Sequence[str]], steps: int, device: torch.device) -> Tensor:
        """Return (steps, sequences), with a boundary after each sequence and then padding."""
        rows = [[*(self[token] for token in own), BOUNDARY] for own in sequences]
        return torch.tensor([row + [PADDING] * (steps - len(row)) for row in rows]).T.to(device)


def tokens_before(tokens: Tensor) -> Tensor:
    return pad(tokens[:-1], (0, 0, 1, 0), value=BOUNDARY)


def standardized(rows: list[list[float]], training_rows: int, device: torch.device) -> Tensor:
    series = torch.tensor(rows, device=device)
    deviation, mean = torch.std_mean(series[:training_rows], 0)
    return (series - mean) / deviation


def chunks_of(tags: Iterable[str]) -> set[tuple[int, int, str]]:
    """Return each chunk's start, end and type. As in CoNLL's script, a stray I opens a chunk."""
    chunks: list[tuple[int, int, str]] = []
    for place, tag in enumerate(tags):
        kind = tag[2:]
        if tag[0] == "I" and chunks and chunks[-1][1:] == (place, kind):
            chunks[-1] = (chunks[-1][0], place + 1, kind)
        elif tag != "O":
            chunks.append((place, place + 1, kind))
    return set(chunks)


class Chunking(RealTask):
    """Tag the phrases of news text, from each word's spelling. Sentences lie end to end."""

    metric, units, steps, batch_size = "100 - F1", 128, 2000, 32
    WINDOW, WIDTHS = 64, (96, 32, 16, 16)

    def __init__(self, folder: Path, device: torch.device) -> None:
        paths = [folder / "conll2000" / name for name in ("train.txt", "test.txt")]
        known, test = map(real_data.read_chunks, paths)
        check_size(paths[1], "sentences", test)
        valid = [own for own in known if split_of(self.text_of(own)) == "valid"]
        held_out = {self.text_of(own) for own in valid + test}
        train = [own for own in known if self.text_of(own) not in held_out]
        check_size(paths[0], "sentences to validate on", valid)
        check_size(paths[0], "sentences to train on", train, self.WINDOW)
        spellings = [self.features_of(word) for own in train for word, _ in own]
        self.vocabularies = [Vocabulary(column, 2) for column in zip(*spellings, strict=True)]
        self.tags = Vocabulary(tag for own in train for _, tag in own)
        self.streams, self.truths = {}, {}
        for split, sentences in zip(SPLITS, (train, valid, test), strict=True):
            pairs = [pair for own in sentences for pair in (*own, ("", "O"))]
            rows = [self.numbers_of(word, tag) for word, tag in pairs]
            self.streams[split] = torch.tensor(rows, device=device)
            self.truths[split] = chunks_of(tag for _, tag in pairs)

    @staticmethod
    def text_of(sentence: real_data.Sentence) -> str:
        return " ".join(word for word, _ in sentence)

    @staticmethod
    def features_of(word: str) -> tuple[str, ...]:
        """Return the word, two of its endings, and its shape, as "A0a" is that of "B52s"."""
        plain = re.sub(r"\d", "0", word)
        shape = re.sub("[a-z]+", "a", re.sub("[A-Z]+", "A", re.sub("0+", "0", plain)))
        return plain.lower(), plain.lower()[-3:], plain.lower()[-2:], shape

    def numbers_of(self, word: str, tag: str) -> list[int]:
        """Return the features and then the tag. The empty word stands between sentences."""
        if not word:
            return [BOUNDARY] * len(self.WIDTHS) + [PADDING]
        features = zip(self.vocabularies, self.features_of(word), strict=True)
        return [*(vocabulary[feature] for vocabulary, feature in features), self.tags[tag]]

    def model(self, recurrent: Recurrent, units: int, dropout: float) -> nn.Module:
        encoder = FeatureEmbedding([*map(len, self.vocabularies)], self.WIDTHS, dropout)
        sizes = sum(self.WIDTHS), units, len(self.tags)
        return reader(encoder, recurrent, sizes, 2, dropout, both_ways=True)

    def draw(self) -> Batch:
        stream = self.streams["train"]
        rows = windows(stream, self.draw_numbers(len(stream) - self.WINDOW, stream), self.WINDOW)
        return rows[..., :-1], rows[..., -1]

    def score(self, predict: Predict, split: Split) -> float:
        """Windows overlap by half, and only the middle of each counts."""
        stream, margin = self.streams[split], self.WINDOW // 4
        padded = pad(stream[:, :-1], (0, 0, margin, self.WINDOW), value=BOUNDARY)
        starts = torch.arange(0, len(stream), 2 * margin, device=stream.device)
        logits = predict(windows(padded, starts, self.WINDOW))[margin:-margin]
        guesses = logits.argmax(2).T.flatten()[: len(stream)].where(stream[:, 0] != BOUNDARY, 0)
        names = ["O"] * SPECIAL_TOKENS + list(self.tags.numbers)
        found, truth = chunks_of(names[tag] for tag in guesses.tolist()), self.truths[split]
        return 100 * (1 - 2 * len(found & truth) / (len(found) + len(truth)))


class Pronunciation(RealTask):
    """Spell out a word's phones. It is right if it is any of the dictionary's pronunciations."""

    metric, units, steps, batch_size = "word error %", 256, 4000, 256
    LONGEST = 16

    def __init__(self, folder: Path, device: torch.device) -> None:
        path = folder / "cmudict/cmudict.dict"
        entries: dict[Split, list[tuple[str, tuple[str, ...]]]] = {split: [] for split in SPLITS}
        for word, spoken in real_data.read_pronunciations(path).items():
            if (
                re.fullmatch("[a-z][a-z']*", word)
                and max(map(len, [word, *spoken])) <= self.LONGEST
            ):
                entries[split_of(word)] += [(word, phones) for phones in spoken]
        self.letters = Vocabulary(letter for word, _ in entries["train"] for letter in word)
        self.phones = Vocabulary(phone for _, phones in entries["train"] for phone in phones)
        self.sources, self.targets = {}, {}
        for split, own in entries.items():
            check_size(path, f"words for the split '{split}'", own)
            words, spoken_words = zip(*own, strict=True)
            self.sources[split] = self.letters.table(words, self.LONGEST + 1, device)
            self.targets[split] = self.phones.table(spoken_words, self.LONGEST + 1, device)

    def model(self, recurrent: Recurrent, units: int, dropout: float) -> nn.Module:
        return Speller(recurrent, len(self.letters), len(self.phones), units, dropout)

    def draw(self) -> Batch:
        sources, targets = self.sources["train"], self.targets["train"]
        chosen = self.draw_numbers(sources.size(1), sources)
        target = targets[:, chosen]
        return torch.stack([sources[:, chosen], tokens_before(target)], 2), target

    def score(self, predict: Predict, split: Split) -> float:
        words, word_of_entry = self.sources[split].unique(dim=1, return_inverse=True)
        logits = predict(torch.stack([words, torch.full_like(words, BOUNDARY)], 2))
        target = self.targets[split]
        matches = ((logits.argmax(2)[:, word_of_entry] == target) | (target == PADDING)).all(0)
        return 100 * (1 - len(word_of_entry[matches].unique()) / len(words.T))


class Molecules(RealTask):
    """Predict each token of a molecule's SMILES string, whose brackets and rings must close."""

    metric, units, steps, batch_size = "bits", 256, 3000, 128
    LONGEST = 63

    def __init__(self, folder: Path, device: torch.device) -> None:
        path = folder / "HIV.csv"
        molecules: dict[Split, list[list[str]]] = {split: [] for split in SPLITS}
        for tokens in real_data.read_molecules(path):
            if len(tokens) <= self.LONGEST:
                molecules[split_of("".join(tokens))].append(tokens)
        self.vocabulary = Vocabulary((token for own in molecules["train"] for token in own), 5)
        self.tables = {}
        for split, own in molecules.items():
            check_size(path, f"molecules for the split '{split}'", own)
            self.tables[split] = self.vocabulary.table(own, self.LONGEST + 1, device)

    def model(self, recurrent: Recurrent, units: int, dropout: float) -> nn.Module:
        tokens = len(self.vocabulary)
        return reader(nn.Embedding(tokens, 64), recurrent, (64, units, tokens), 2, dropout)

    def draw(self) -> Batch:
        table = self.tables["train"]
        tokens = table[:, self.draw_numbers(table.size(1), table)]
        return tokens_before(tokens), tokens

    def score(self, predict: Predict, split: Split) -> float:
        tokens = self.tables[split]
        return self.loss(predict(tokens_before(tokens)), tokens).item() / math.log(2)


class Music(RealTask):
    """Predict each next chord of a chorale by Bach, as 88 keys that sound or not."""

    metric, units, steps, batch_size = "nats", 160, 2000, 16
    #: A piano roll has this after the end of its piece.
    ENDED = -1

    def __init__(self, folder: Path, device: torch.device) -> None:
        path = folder / "jsb-chorales-quarter.json"
        pieces = real_data.read_chorales(path)
        held_out = pieces["valid"] + pieces["test"]
        pieces["train"] = [piece for piece in pieces["train"] if piece not in held_out]
        self.rolls = {}
        for split, own in pieces.items():
            check_size(path, f"pieces in '{split}'", own)
            check_size(path, "chords in a piece", min(own, key=len), 2)
            keys = range(real_data.KEYS)
            rolls = [torch.tensor([[key in chord for key in keys] for chord in one]) for one in own]
            rolls = [roll.float().to(device) for roll in rolls]
            self.rolls[split] = pad_sequence(rolls, padding_value=self.ENDED)

    def model(self, recurrent: Recurrent, units: int, dropout: float) -> nn.Module:
        sizes = real_data.KEYS, units, real_data.KEYS
        return reader(nn.Dropout(dropout / 2), recurrent, sizes, 2, dropout)

    def draw(self) -> Batch:
        rolls = self.rolls["train"]
        chosen = rolls[:, self.draw_numbers(rolls.size(1), rolls)]
        return chosen[:-1], chosen[1:]

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        is_playing = target[..., 0] != self.ENDED
        losses = binary_cross_entropy_with_logits(output, target.clamp_min(0), reduction="none")
        return (losses.sum(2) * is_playing).sum() / is_playing.sum()

    def score(self, predict: Predict, split: Split) -> float:
        rolls = self.rolls[split]
        return self.loss(predict(rolls[:-1]), rolls[1:]).item()


class SeriesTask(RealTask):
    """Predicts from a window of one long series, whose splits follow each other in time."""

    series: Tensor
    #: For each split, where its windows start.
    starts: dict[Split, range]

    @abstractmethod
    def examples(self, starts: Tensor) -> Batch: ...

    def all_of(self, split: Split) -> Batch:
        return self.examples(torch.tensor(self.starts[split], device=self.series.device))

    def draw(self) -> Batch:
        return self.examples(self.draw_numbers(len(self.starts["train"]), self.series))

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return mse_loss(output, target)


class Forecasting(SeriesTask):
    """Predict a transformer's six loads and its temperature for a day, from the four before."""

    metric, units, steps, batch_size = "MSE", 64, 2000, 32
    PAST, AHEAD, MONTH = 96, 24, 30 * 24

    def __init__(self, folder: Path, device: torch.device) -> None:
        hours = real_data.read_loads(path := folder / "ETTh1.csv")
        bounds = [self.PAST, 12 * self.MONTH, 16 * self.MONTH, 20 * self.MONTH]
        check_size(path, "hours", hours, bounds[-1])
        self.series = standardized(hours, bounds[1], device)
        self.starts = {
            split: range(begin - self.PAST, end - self.PAST - self.AHEAD + 1)
            for split, begin, end in zip(SPLITS, bounds, bounds[1:], strict=False)
        }

    def model(self, recurrent: Recurrent, units: int, dropout: float) -> nn.Module:
        columns = len(real_data.LOADS)
        sizes = columns, units, self.AHEAD * columns
        return Forecaster(reader(nn.Identity(), recurrent, sizes, 1, dropout, reads_h_n=True))

    def examples(self, starts: Tensor) -> Batch:
        hours = windows(self.series, starts, self.PAST + self.AHEAD)
        return hours[: self.PAST], hours[self.PAST :]

    def score(self, predict: Predict, split: Split) -> float:
        past, ahead = self.all_of(split)
        return self.loss(predict(past), ahead).item()


class River(SeriesTask):
    """Predict a river's flow from a year of weather. Its basin stores the winter's snow."""

    metric, units, steps, batch_size = "100 (1 - NSE)", 32, 2000, 128
    PAST = 365
    FIRST_DAY = date(1980, 10, 1)
    #: Each split ends with a water year.
    LAST_DAYS = (date(1996, 9, 30), date(2000, 9, 30), date(2010, 9, 30))

    def __init__(self, folder: Path, device: torch.device) -> None:
        days = real_data.read_river(
            folder / "camels/01031500_lump_cida_forcing_leap.txt",
            folder / "camels/01031500_05_model_output.txt",
            self.FIRST_DAY,
            self.LAST_DAYS[-1],
        )
        bounds = [self.PAST - 1, *((last - self.FIRST_DAY).days + 1 for last in self.LAST_DAYS)]
        self.series = standardized(days, bounds[1], device)
        self.starts = {
            split: range(begin - self.PAST + 1, end - self.PAST + 1)
            for split, begin, end in zip(SPLITS, bounds, bounds[1:], strict=False)
        }

    def model(self, recurrent: Recurrent, units: int, dropout: float) -> nn.Module:
        sizes = len(real_data.WEATHER), units, 1
        return reader(nn.Identity(), recurrent, sizes, 1, dropout, reads_h_n=True)

    def examples(self, starts: Tensor) -> Batch:
        days = windows(self.series, starts, self.PAST)
        return days[..., :-1], days[-1, :, -1:]

    def score(self, predict: Predict, split: Split) -> float:
        weather, flow = self.all_of(split)
        error = self.loss(predict(weather), flow)
        return 100 * (error / flow.var(correction=0)).item()


REAL_TASKS: dict[str, type[Task]] = {
    "chunking": Chunking,
    "pronunciation": Pronunciation,
    "molecules": Molecules,
    "music": Music,
    "forecasting": Forecasting,
    "river": River,
}
