"""The accuracy benchmark asks the questions that it says, and keeps its held-out data apart."""

import dataclasses
import json
import random
import sys

import pytest
import torch

import accuracy
import fine_tuning
import tasks
import words
from helpers import assert_close, assert_equal
from learning import Contender, Learner
from streams import CorpusError, positions, read_text, words_of

CPU = torch.device("cpu")
WORDS = ["the", "cat", "Sat", "on", "café", "mats"]
TEXT = " ".join(random.Random(0).choices(WORDS, k=4000)).replace("mats", "mats,\n")


def test_the_splits_share_no_position():
    train, test = (
        set(positions(10_007, split, 65, 20_000, CPU).flatten().tolist())
        for split in ("train", "test")
    )
    assert len(train) + len(test) > 10_000
    assert max(train) < min(test) < max(test) < 10_007


def test_targets_follow_from_the_inputs():
    x, target = tasks.add(CPU).draw("train", 9)
    assert x[:25, :, 1].sum(0).tolist() == x[25:, :, 1].sum(0).tolist() == [1] * 9
    assert_close(target[:, 0], x.prod(2).sum(0))
    letters, ends = tasks.tag(CPU, "ab, c " * 3000).draw("test", 9)
    assert_equal(ends, (letters > 0).long())
    letters, labels = tasks.classify(CPU, "abc" * 5000, "def" * 4000).draw("test", 99)
    assert_equal(labels, letters[0] // 3 + 2 * ((letters[1] - letters[0]) % 3 - 1))
    swaps, places = tasks.shuffle(CPU).draw("train", 9)
    assert_equal(places, (swaps - torch.cat([0 * places[:1], places[:-1]])) % 3)
    known, target = tasks.raw_forecast(CPU).draw("train", 999)
    assert -10 < known.min() < 40 < 200 < known.max() < 265
    task = words.predict_words(CPU, TEXT, TEXT)
    (first, following), (second, _) = (task.draw("train", 0) for _ in range(2))
    assert_equal(following, torch.cat([first[1:], second[:1]]))
    assert words_of("The <unk> of N_1, N cafés") == "the of n cafés"


def test_the_decoder_is_scored_on_its_own_digits():
    model, digits = tasks.Reverser(torch.nn.LSTM).eval(), torch.randint(10, (8, 5))
    state, last, expected = model.encoder(model.embedding(digits))[1], torch.full((1, 5), 10), []
    for _ in digits:
        output, state = model.decoder(model.embedding(last), state)
        expected.append(model.head(output))
        last = expected[-1].argmax(2)
    assert_close(model(digits), torch.cat(expected))


@pytest.fixture(autouse=True)
def few_samples(monkeypatch):
    monkeypatch.setattr("learning.HELD_OUT", 128)


def test_a_run_learns_and_stops_after_its_own_steps(device):
    device = torch.device(device)
    learner = Learner(tasks.tag(device, TEXT), device)
    gru = Contender(torch.nn.GRU)
    (long, short), again = learner.train([(gru, 60), (gru, 3)], 1), learner.train([(gru, 3)], 1)
    assert long[0] < 3 < short[0]
    assert again == [short]


def test_a_text_as_editors_save_it_is_read_or_named(tmp_path):
    path = tmp_path / "corpus.txt"
    path.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_text(path) == TEXT
    for encoding in ("utf-16", "latin-1"):
        path.write_bytes(TEXT.encode(encoding))
        with pytest.raises(CorpusError, match="corpus.txt is not UTF-8"):
            read_text(path)
    path.write_text("too few words")
    with pytest.raises(CorpusError, match="corpus.txt is too short"):
        read_text(path)


class Scripted(Learner):
    """A score is the count of steps, and the seed. Our layers are three times as fast."""

    def train(self, plan, seeds):
        return [[steps + seed for seed in range(seeds)] for _, steps in plan]

    def eager_step_seconds(self, contenders):
        return {name: {"nn.LSTM": 3, "nn.GRU": 2}.get(name, 1) for name in contenders}


def test_torchs_layer_sets_the_time():
    results = accuracy.compare(Scripted(tasks.add(CPU), CPU), ["QuasiLSTM", "QuasiGRU"], 100, 2)
    assert {name: (own.equal_steps[0], own.equal_time[0]) for name, own in results.items()} == {
        "nn.LSTM": (100, 100),
        "QuasiLSTM": (100, 300),
        "nn.GRU": (100, 100),
        "QuasiGRU": (100, 200),
    }
    assert "| add | 100.500 ± 0.500 | 300.500 ± 0.500 |" in accuracy.report({"add": results})


@pytest.mark.slow
def test_the_command_runs_every_task_that_has_its_texts(tmp_path, monkeypatch, capsys):
    (text := tmp_path / "text.txt").write_text(TEXT)
    options = ["--models", "QuasiGRU,bfloat16", "--steps=4", "--seeds=1", "--device=cpu"]
    command = ["accuracy.py", *options, f"--out={tmp_path}"]
    for extra, count in (
        (["--texts", *[str(text)] * 3, "--tasks", "words", "classify"], 2),
        ([], 8),
    ):
        monkeypatch.setattr(sys, "argv", [*command, *extra])
        accuracy.main()
        assert len(json.loads((tmp_path / "accuracy.json").read_text())["tasks"]) == count
    assert "for want of --texts: words, classify, tag, characters" in capsys.readouterr().out
    sys.argv += ["--tasks", "tag"]
    with pytest.raises(SystemExit):
        accuracy.main()
    assert "too few files for tag" in capsys.readouterr().err


@pytest.mark.slow
def test_fine_tuning_starts_from_all_but_the_lstms_recurrent_weights():
    """At a rate of zero, each model ends as it started."""
    models, task = [], words.predict_words(CPU, TEXT, TEXT)

    def build(layer):
        models.append(task.model(layer))
        return models[-1]

    still = dataclasses.replace(task, model=build, rate=0, steps=9)
    assert len(fine_tuning.compare(still, CPU, seeds=2)) == 5
    lstm, from_scratch, from_checkpoint = models[0], models[4], models[8]
    assert_equal(from_checkpoint.head.weight, lstm.head.weight)
    assert not from_scratch.head.weight.equal(lstm.head.weight)
    assert_equal(from_checkpoint.layer.state_dict(), from_scratch.layer.state_dict())
