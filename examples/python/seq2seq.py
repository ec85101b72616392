"""Train a QRNN to translate: between two parallel text files, or digits into their reverse."""

import argparse
import itertools
import random
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import tqdm

from arguments import default_device, positive, probability, usable_device
from files import (
    InputError,
    check_has_not_diverged,
    load_checkpoint,
    prepare_to_save,
    read_lines,
    save_checkpoint,
)
from seq2seq_model import END, PAD, START, UNKNOWN, Translator

Pair = tuple[list[str], list[str]]
MOST_HELD_OUT = 1000


def device_list(text: str) -> list[torch.device]:
    names = text.split(",")
    if len(names) > 2:
        raise argparse.ArgumentTypeError(f"must be one device or two, got '{text}'")
    return [usable_device(f"cuda:{name}" if name.isdecimal() else name) for name in names]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--source", type=Path, help="one sentence per line")
    add("--target", type=Path, help="their translations, line by line")
    add("--devices", type=device_list, default=default_device(), help="A,B: encoder and decoder")
    add("--size", type=positive, default=48, help="of embeddings and of each encoder direction")
    add("--layers", type=positive, default=2, help="of the encoder, and of the decoder")
    add("--dropout", type=probability, default=0, help="between layers")
    add("--steps", type=positive, default=2000, help="batches to train on")
    add("--batch-size", type=positive, default=64, help="sentences")
    add("--lr", type=float, default=8e-3, help="the peak rate")
    add("--beam", type=positive, default=4, help="width of the search")
    add(
        "--checkpoint",
        type=Path,
        help="written at the end; if it exists, used in place of training",
    )
    add("--seed", type=int, default=0, help="of all random draws")
    arguments = parser.parse_args()
    if (arguments.source is None) != (arguments.target is None):
        parser.error("--source and --target go together")
    return arguments


def reversal_task(draw: random.Random) -> list[Pair]:
    strings = ("".join(draw.choices("0123456789", k=draw.randint(4, 12))) for _ in range(100_000))
    return [(list(digits), list(digits[::-1])) for digits in strings]


def read_pairs(source: Path, target: Path) -> list[Pair]:
    sources, targets = read_lines(source), read_lines(target)
    pairs: list[Pair] = list(itertools.zip_longest(sources, targets, fillvalue=[]))
    # Skipping an empty line in one file alone would shift every later pair.
    for number, (left, right) in enumerate(pairs, 1):
        if bool(left) != bool(right):
            empty, full = (target, source) if left else (source, target)
            raise InputError(f"line {number} has text in {full} but none in {empty}")
    return [pair for pair in pairs if pair[0]]


def hold_out(pairs: list[Pair], draw: random.Random) -> tuple[list[Pair], list[Pair]]:
    """Split so that no held-out source is also trained on."""
    by_source = {tuple(pair[0]): pair for pair in pairs}
    if len(by_source) < 2:
        raise InputError("--source needs at least two different sentences, to hold one out")
    held = draw.sample(list(by_source.values()), min(MOST_HELD_OUT, len(by_source) // 10 + 1))
    unseen = {tuple(source) for source, _ in held}
    return [pair for pair in pairs if tuple(pair[0]) not in unseen], held


class Vocabulary:
    def __init__(self, sentences: Sequence[list[str]]) -> None:
        found = dict.fromkeys(word for sentence in sentences for word in sentence)
        self.words = ["<pad>", "<s>", "</s>", "<unk>", *found]
        self.numbers = {word: number for number, word in enumerate(found, UNKNOWN + 1)}

    def encode(self, sentences: Sequence[list[str]]) -> Tensor:
        """Return a padded (T, B) batch."""
        rows = [
            [START, *(self.numbers.get(word, UNKNOWN) for word in words), END]
            for words in sentences
        ]
        return torch.tensor(list(itertools.zip_longest(*rows, fillvalue=PAD)))


def batches(pairs: list[Pair], size: int, draw: random.Random) -> Iterator[list[Pair]]:
    while True:
        order = draw.sample(pairs, len(pairs))
        yield from (order[start : start + size] for start in range(0, len(order), size))


def train(
    model: Translator,
    pairs: list[Pair],
    vocabularies: list[Vocabulary],
    arguments: argparse.Namespace,
) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), arguments.lr, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 100, 1, 2 * (1 - step / arguments.steps))
    )
    stream, started = (
        batches(pairs, arguments.batch_size, random.Random(arguments.seed)),
        time.perf_counter(),
    )
    for batch in (
        bar := tqdm(itertools.islice(stream, arguments.steps), total=arguments.steps, disable=None)
    ):
        sides = zip(vocabularies, zip(*batch, strict=True), strict=True)
        loss = model(*(vocabulary.encode(sentences) for vocabulary, sentences in sides))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        bar.set_postfix_str(f"loss {loss.item():.3f}", refresh=False)
    check_has_not_diverged(loss.item(), 0, len(vocabularies[1].words), "before the last step")
    seconds = time.perf_counter() - started
    print(f"trained {arguments.steps} steps in {seconds:.0f} s, to loss {loss.item():.4f}")


def evaluate(
    model: Translator, held: list[Pair], vocabularies: list[Vocabulary], beam: int
) -> None:
    model.eval()
    found = [
        [vocabularies[1].words[token] for token in tokens]
        for start in range(0, len(held), 100)
        for tokens in model.beam_search(
            vocabularies[0].encode([pair[0] for pair in held[start : start + 100]]), beam
        )
    ]
    for (source, _), words in zip(held[:5], found, strict=False):
        print(*source, "->", *words)
    right = sum(words == target for (_, target), words in zip(held, found, strict=True))
    print(f"exactly right: {right / len(held):.1%} of {len(held)} held-out sequences")


def run(arguments: argparse.Namespace) -> None:
    draw = random.Random(arguments.seed)
    pairs = (
        read_pairs(arguments.source, arguments.target) if arguments.source else reversal_task(draw)
    )
    pairs, held = hold_out(pairs, draw)
    vocabularies = [Vocabulary(side) for side in zip(*pairs, strict=True)]
    words = [vocabulary.words for vocabulary in vocabularies]
    torch.manual_seed(arguments.seed)
    model = Translator(
        len(words[0]),
        len(words[1]),
        arguments.size,
        arguments.layers,
        arguments.dropout,
        arguments.devices,
    )
    settings = {"size": arguments.size, "layers": arguments.layers, "vocabulary": words}
    if arguments.checkpoint and (checkpoint := load_checkpoint(arguments.checkpoint, settings)):
        model.load_state_dict(checkpoint["weights"])
        print(f"loaded {arguments.checkpoint}")
    else:
        if arguments.checkpoint:
            prepare_to_save(arguments.checkpoint)
        train(model, pairs, vocabularies, arguments)
        if arguments.checkpoint:
            save_checkpoint(
                {"settings": settings, "weights": model.state_dict()}, arguments.checkpoint
            )
    evaluate(model, held, vocabularies, arguments.beam)


if __name__ == "__main__":
    try:
        run(parse_arguments())
    except InputError as error:
        sys.exit(f"error: {error}")
