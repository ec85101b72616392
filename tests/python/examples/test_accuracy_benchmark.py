"""The accuracy benchmark asks the questions that it says, and keeps its held-out data apart."""

import json
import random
import sys

import pytest
import torch

import accuracy
import tasks
from helpers import assert_close, assert_equal
from learning import Learner, Result
from streams import CorpusError, positions, read_text, words_of

CPU = torch.device("cpu")
WORDS = ["the", "cat", "Sat", "on", "café", "mats"]
TEXT = " ".join(random.Random(0).choices(WORDS, k=4000)).replace("mats", "mats,\n")


def test_the_splits_share_no_position():
    train, valid, test = (
        set(positions(10_007, split, 65, 20_000, CPU).flatten().tolist())
        for split in ("train", "valid", "test")
    )
    assert len(train) + len(valid) + len(test) == len(train | valid | test) > 10_000
    assert max(train) < min(valid | test) < max(valid | test) < 10_007


def test_targets_follow_from_the_inputs():
    x, target = tasks.add(CPU).draw("train", 9)
    assert x[:25, :, 1].sum(0).tolist() == x[25:, :, 1].sum(0).tolist() == [1] * 9
    assert_close(target[:, 0], x.prod(2).sum(0))
    letters, ends = tasks.tag(CPU, "ab, c " * 3000).draw("test", 9)
    assert_equal(ends, (letters > 0).long())
    letters, labels = tasks.classify(CPU, "abc" * 5000, "def" * 4000).draw("valid", 99)
    assert_equal(labels, letters[0] // 3 + 2 * ((letters[1] - letters[0]) % 3 - 1))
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
    monkeypatch.setattr("learning.HELD_OUT", {"valid": 128, "test": 128})


def test_a_run_learns_and_repeats(device):
    device = torch.device(device)
    learner = Learner(tasks.tag(device, TEXT), device)
    with torch.get_device_module(device).stream(torch.get_device_module(device).Stream()):
        first, second = (learner.train(torch.nn.GRU, 0.02, 30, 0) for _ in range(2))
    assert first.test == second.test < 3 < first.curve[0]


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
    """Validation prefers a low rate and the test a high one. Our layers are three times as fast."""

    def train(self, recurrent, rate, steps, seed):
        return Result(rate, steps, [rate], seed - rate, 1)

    def eager_step_seconds(self, layers):
        return {name: 3 if name == "nn.LSTM" else 1 for name in layers}


def test_validation_chooses_the_rate_and_the_lstm_sets_the_time():
    ours = "stages=2,window=1"
    results = accuracy.compare(Scripted(tasks.add(CPU), CPU), [ours], 100, 2, "")
    for runs, steps in [
        (results[ours].equal_steps, 100),
        (results[ours].equal_time, 300),
        (results["nn.LSTM"].equal_time, 100),
    ]:
        assert [(run.rate, run.steps, run.test) for run in runs] == [
            (0.005, steps, seed - 0.005) for seed in range(2)
        ]
    assert f"| {ours} | 0.495 ± 0.500 |" in accuracy.report({"add": results})


def test_the_command_runs_the_tasks_that_need_no_text(tmp_path, monkeypatch, capsys):
    options = ["--models", "stages=2,window=2", "--steps=4", "--seeds=1", "--device=cpu"]
    monkeypatch.setattr(sys, "argv", ["accuracy.py", *options, f"--out={tmp_path}"])
    accuracy.main()
    assert "left out for want of --texts: classify, tag, characters" in capsys.readouterr().out
    results = json.loads((tmp_path / "accuracy.json").read_text())["tasks"]
    assert list(results) == ["forecast, MSE %", "add, MSE %", "reverse, error %"]
    assert (tmp_path / "accuracy.png").exists()
    sys.argv += ["--tasks", "tag"]
    with pytest.raises(SystemExit):
        accuracy.main()
    assert "too few files for tag" in capsys.readouterr().err
