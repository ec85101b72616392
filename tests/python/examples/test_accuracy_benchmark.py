"""The accuracy benchmark gives each model what it says, and never peeks at the test split."""

import dataclasses
import json
import math
import sys

import pytest
import torch
from made_up_data import written
from torch import nn

import accuracy
import fine_tuning
from helpers import assert_equal
from learning import Setting, train
from tasks import Task

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return written(tmp_path_factory.mktemp("data"))


class Climbing(Task):
    """Training raises one weight by the rate at each step. A test gives that weight."""

    metric, units, steps, batch_size = "distance", 1, 40, 1

    def __init__(self, device, best_weight):
        self.device, self.best_weight, self.tests = device, best_weight, 0

    def model(self, recurrent, units, dropout):
        model = nn.Linear(1, 1, bias=False)
        nn.init.constant_(model.weight, -dropout / 10)
        return model

    def draw(self):
        return (torch.ones(1, device=self.device),) * 2

    def loss(self, output, target):
        return -output.sum()

    def rate_factor(self, share_done):
        return 1

    def score(self, predict, split):
        self.tests += split == "test"
        weight = predict(self.draw()[0]).item()
        return abs(weight - self.best_weight) if split == "valid" else weight


def test_a_run_ends_with_the_weights_that_validated_best_in_its_own_steps(device):
    device = torch.device(device)
    settings = [Setting(nn.LSTM, 1, 0.005, 0, steps) for steps in (40, 6)]
    runs = train(Climbing(device, 0.05), settings, 1, device)
    assert [run.score("test") for (run,) in runs] == pytest.approx([0.05, 0.03], abs=1e-5)


def test_validation_alone_chooses_the_recipe(device):
    device = torch.device(device)
    task = Climbing(device, 0.05)
    task.rates = (1e-5, 1e-3, 1)
    best = accuracy.tuned(task, nn.LSTM, device)
    assert (best.rate, best.dropout, task.tests) == (1e-3, 0.1, 0)


def test_torchs_layer_sets_the_time_and_the_measure_of_error(monkeypatch):
    def three_times_as_fast(task, settings, device):
        return {name: 3 if name == "nn.LSTM" else 1 for name in settings}

    monkeypatch.setattr(accuracy, "eager_step_seconds", three_times_as_fast)
    task = Climbing(CPU, 1000)
    task.rates, task.dropouts = (1,), (0,)
    report = accuracy.report({"music": accuracy.compare(task, "nn.LSTM", 2, CPU)})
    assert "| music, nats" + " | 40.000 ± 0.000" * 4 + " |" in report
    assert "| music, nats | 40.000 ± 0.000 | 120.000 ± 0.000 |  |  |" in report
    assert "| QuasiLSTM, at equal steps | 1.000 |" in report
    assert "| QuasiLSTM, at equal time | 3.000 |" in report


def test_a_gru_of_equal_size_is_the_widest_that_fits(folder):
    task = accuracy.TASKS["music"](folder, CPU)
    theirs = Setting(nn.GRU, task.units, 1, 0, 1)
    ours = accuracy.setting_of(accuracy.CONTENDERS["QuasiGRU, equal size"], task, theirs)
    wider = dataclasses.replace(ours, units=ours.units + 8)
    fitting, budget, too_many = (
        accuracy.count_parameters(task, own) for own in (ours, theirs, wider)
    )
    assert fitting <= budget < too_many


def test_a_task_without_its_data_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["accuracy.py", "--tasks", "rollout", "music"])
    with pytest.raises(SystemExit):
        accuracy.main()
    assert "the folder of data sets, which music must read" in capsys.readouterr().err
    monkeypatch.setattr(sys, "argv", ["accuracy.py", str(tmp_path), "--device=cpu"])
    with pytest.raises(SystemExit, match=r"cannot read .*train\.txt.*docs/accuracy\.md"):
        accuracy.main()


@pytest.mark.slow
def test_the_command_runs_every_task(device, folder, tmp_path, monkeypatch, capsys):
    for task in accuracy.TASKS.values():
        small = {"units": 4, "batch_size": 2, "rates": [0.01], "dropouts": [0.1]}
        for name, value in small.items():
            monkeypatch.setattr(task, name, value)
    monkeypatch.setattr("learning.VALIDATIONS", 1)
    monkeypatch.setattr("synthetic_tasks.HELD_OUT", 16)
    monkeypatch.setattr("accuracy.eager_step_seconds", lambda _, names, __: dict.fromkeys(names, 1))
    options = [str(folder), "--steps=4", "--seeds=1", f"--device={device}", f"--out={tmp_path}"]
    monkeypatch.setattr(sys, "argv", ["accuracy.py", *options])
    accuracy.main()
    results = json.loads((tmp_path / "accuracy.json").read_text())["tasks"]
    scores = [own["equal_steps"][0] for models in results.values() for own in models.values()]
    assert len(scores) == 11 * 7
    assert all(map(math.isfinite, scores))
    assert "| QuasiGRU, equal size, at equal steps |" in capsys.readouterr().out
    assert (tmp_path / "accuracy.png").exists()


def test_fine_tuning_starts_from_all_but_the_lstms_recurrent_weights(folder):
    """At a rate of zero, each model ends as it started."""
    task = accuracy.TASKS["words"](folder, CPU)
    task.rates, task.units, task.steps = (0,), 8, 9
    runs = fine_tuning.compare(task, 2, CPU)
    lstm, from_scratch, from_checkpoint = (
        runs[name][-1].model
        for name in (
            "nn.LSTM, 3 epochs",
            "QuasiLSTM from scratch, 1 epoch",
            "QuasiLSTM from the checkpoint, 1 epoch",
        )
    )
    assert_equal(from_checkpoint.head.weight, lstm.head.weight)
    assert not from_scratch.head.weight.equal(lstm.head.weight)
    assert_equal(from_checkpoint.layer.state_dict(), from_scratch.layer.state_dict())
