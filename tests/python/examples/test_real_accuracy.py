"""The benchmark on real data reads and scores rightly, and never peeks at the test split."""

import dataclasses
import gzip
import json
import math
import random
import sys
from datetime import date, datetime, timedelta

import pytest
import torch
from torch import nn

import real_accuracy
import real_data
import real_tasks
from helpers import assert_close, assert_equal
from learning import Contender
from real_tasks import REAL_TASKS, SPLITS
from streams import CorpusError
from torchqrnn_cpp import QuasiGRU

CPU = torch.device("cpu")
FORCING, FLOWS = "camels/01031500_lump_cida_forcing_leap.txt", "camels/01031500_05_model_output.txt"


def made_up_files():
    """Small files in the publishers' formats. Each series has its row's number in one column."""
    draw = random.Random(0)
    words = sorted({"".join(draw.choices("abc", k=draw.randint(2, 6))) for _ in range(300)})

    def sentences(count):
        rows = (
            f"{a} DT B-NP\n{b} NN I-NP\n. . O\n"
            for a, b in (draw.sample(words, 2) for _ in range(count))
        )
        return "\n".join(rows) + "\n"

    def pieces(count):
        return [[draw.sample(range(21, 109), 3) for _ in range(3 + n)] for n in range(count)]

    hours = (f"{datetime(2016, 7, 1) + timedelta(hours=n)},{n}" for n in range(14400))
    days = [f"{date(1980, 9, 29) + timedelta(n):%Y %m %d} 12" for n in range(10965)]
    return {
        "conll2000/train.txt": sentences(200),
        "conll2000/test.txt": sentences(40),
        "cmudict/cmudict.dict": "".join(
            f"{word} {' '.join(word.upper())}\n{word}(2) AH0 {' '.join(word.upper())} # name\n"
            for word in words
        ),
        "HIV.csv": "smiles,activity\n"
        + "".join(f"{word.replace('a', 'N')}(Cl)[O+],CI\n" for word in words),
        "jsb-chorales-quarter.json": json.dumps({split: pieces(4) for split in SPLITS}),
        "ETTh1.csv": "date,HUFL,HULL,MUFL,MULL,LUFL,LULL,OT\n"
        + "".join(hour + f",{draw.random():.2f}" * 6 + "\n" for hour in hours),
        FORCING: "45.06\n318.00\n771486538\n"
        "Year Mnth Day Hr prcp(mm/day) srad(W/m2) tmax(C) tmin(C) vp(Pa)\n"
        + "".join(f"{day}\t{n}" + f"\t{n % 7}" * 4 + "\n" for n, day in enumerate(days)),
        FLOWS: "YR MNTH DY HR OBS_RUN\n" + "".join(f"{day} {n}\n" for n, day in enumerate(days)),
    }  # fmt: skip


FILES = made_up_files()


def written(folder, **changes):
    for name, text in (FILES | changes).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return written(tmp_path_factory.mktemp("data"))


def test_the_readers_give_what_the_files_say(folder):
    assert real_data.read_chunks(folder / "conll2000/test.txt")[0][2] == (".", "O")
    assert real_data.read_pronunciations(folder / "cmudict/cmudict.dict")["ab"] == [
        ("A", "B"),
        ("AH", "A", "B"),
    ]
    assert ["N", "b", "(", "Cl", ")", "[O+]"] in real_data.read_molecules(folder / "HIV.csv")
    chord = json.loads(FILES["jsb-chorales-quarter.json"])["valid"][1][2]
    keys = real_data.read_chorales(folder / "jsb-chorales-quarter.json")["valid"][1][2]
    assert keys == [note - 21 for note in chord]
    days = real_data.read_river(
        folder / FORCING, folder / FLOWS, date(1980, 10, 1), date(1980, 10, 2)
    )
    assert days == [[2] * 6, [3] * 6]


@pytest.mark.parametrize("name", REAL_TASKS)
def test_files_as_windows_and_the_publisher_save_them(name, folder, tmp_path):
    saved = {
        name: (text + "\n").replace("\n", "\r\n").encode("utf-8-sig")
        for name, text in FILES.items()
    }
    train = written(tmp_path, **saved) / "conll2000/train.txt"
    train.with_suffix(".txt.gz").write_bytes(gzip.compress(train.read_bytes()))
    train.unlink()
    batches = []
    for own in (folder, tmp_path):
        torch.manual_seed(0)
        batches.append(REAL_TASKS[name](own, CPU).draw())
    assert_equal(*batches)


@pytest.mark.parametrize(
    ("task", "name", "old", "new", "message"),
    [
        ("chunking", "conll2000/test.txt", " NN I-NP", " NN", "test.txt, line 2: expected a word"),
        ("chunking", "conll2000/test.txt", FILES["conll2000/test.txt"], "", "too few sentences"),
        ("pronunciation", "cmudict/cmudict.dict", "aa A", "AA A", "line 1: expected a word in"),
        ("molecules", "HIV.csv", "smiles,", "smiles;", "line 1: expected a header with smiles"),
        ("molecules", "HIV.csv", ",CI", "", "line 2: expected 2 fields"),
        ("molecules", "HIV.csv", "(Cl)", "Total", "line 2: expected a SMILES string"),
        ("music", "jsb-chorales-quarter.json", '"valid"', '"dev"', "KeyError: 'valid'"),
        ("music", "jsb-chorales-quarter.json", "[[[", "[[[5, ", "MIDI notes from 21 to 108"),
        ("forecasting", "ETTh1.csv", ":00,3,", ":00,nan,", "line 5: expected finite numbers"),
        ("forecasting", "ETTh1.csv", "07-01 02:", "07-01 03:", "line 4: expected the hour"),
        ("river", FLOWS, " 12 9\n", " 12 -999\n", "line 11: expected a measurement"),
        ("river", FORCING, "1980 10 03", "1980 10 04", "line 9: expected the day 1980-10-03"),
        ("river", FLOWS, FILES[FLOWS][-4000:].partition("\n")[2], "", "must hold each day"),
    ],
    ids=lambda value: value[:20],
)  # fmt: skip
def test_a_bad_file_is_named(task, name, old, new, message, tmp_path):
    written(tmp_path, **{name: FILES[name].replace(old, new, 1)})
    with pytest.raises(CorpusError, match=message):
        REAL_TASKS[task](tmp_path, CPU)
    (tmp_path / name).unlink()
    with pytest.raises(CorpusError, match=f"cannot read .*{name}: No such file"):
        REAL_TASKS[task](tmp_path, CPU)


@pytest.mark.parametrize("name", ["forecasting", "river"])
def test_a_series_splits_predict_different_times(name, folder):
    task = REAL_TASKS[name](folder, CPU)
    targets = [task.all_of(split)[1][..., 0] for split in SPLITS]
    assert targets[0].max() < targets[1].min() < targets[1].max() < targets[2].min()
    assert task.draw()[1][..., 0].max() <= targets[0].max()


def test_no_held_out_word_or_molecule_is_trained_on(folder):
    for tables in (
        real_tasks.Pronunciation(folder, CPU).sources,
        real_tasks.Molecules(folder, CPU).tables,
    ):
        train, valid, test = ({*map(tuple, tables[split].T.tolist())} for split in SPLITS)
        assert len(train | valid | test) == len(train) + len(valid) + len(test)


def test_scores_of_predictors_whose_scores_are_known(folder):
    tags = ["B-NP", "I-NP", "B-NP", "I-VP", "O", "I-VP"]
    assert real_tasks.chunks_of(tags) == {(0, 2, "NP"), (2, 3, "NP"), (3, 4, "VP"), (5, 6, "VP")}
    chunking = real_tasks.Chunking(folder, CPU)

    def tags_phrases(features):
        is_stop = features[..., 0] == chunking.vocabularies[0]["."]
        tags = torch.where(is_stop, chunking.tags["O"], chunking.tags["I-NP"])
        return nn.functional.one_hot(tags).float()

    assert chunking.score(tags_phrases, "test") == 0
    # The made-up words are spoken as they are spelled, and "AH" comes before "B" and "C".
    phones = torch.tensor([0, 1, 2, 3, 5, 6])
    pronunciation = real_tasks.Pronunciation(folder, CPU)
    assert pronunciation.score(lambda x: nn.functional.one_hot(phones[x[..., 0]]), "test") == 0
    assert pronunciation.score(lambda x: nn.functional.one_hot(x[..., 1]), "test") == 100

    molecules, music, river = (
        REAL_TASKS[own](folder, CPU) for own in ("molecules", "music", "river")
    )
    assert molecules.score(lambda x: torch.zeros(*x.shape, 16), "test") == pytest.approx(4)
    assert music.score(torch.zeros_like, "test") == pytest.approx(88 * math.log(2))
    mean = river.all_of("test")[1].mean()
    assert river.score(lambda x: mean.expand(x.size(1), 1), "test") == pytest.approx(100)


def test_the_speller_is_scored_on_its_own_phones(folder):
    task = real_tasks.Pronunciation(folder, CPU)
    model, (pairs, _) = task.model(QuasiGRU, 8, 0), task.draw()
    free = model.eval()(pairs)
    pairs[..., 1] = real_tasks.tokens_before(free.argmax(2))
    assert_close(model.train()(pairs), free)


class Overfitting(real_tasks.RealTask):
    """Training raises one weight by the rate at each step. It validates best at 0.05."""

    metric, units, steps, batch_size = "distance", 1, 40, 1

    def __init__(self, device):
        self.device, self.tests = device, 0

    def model(self, recurrent, units, dropout):
        model = nn.Linear(1, 1, bias=False)
        nn.init.constant_(model.weight, -dropout / 10)
        return model

    def draw(self):
        return (torch.ones(1, device=self.device),) * 2

    def loss(self, output, target):
        return -output.sum()

    def score(self, predict, split):
        self.tests += split == "test"
        weight = predict(self.draw()[0]).item()
        return abs(weight - 0.05) if split == "valid" else weight


def test_validation_chooses_the_weights_and_the_recipe(device, monkeypatch):
    device = torch.device(device)
    task, contender = Overfitting(device), Contender(nn.LSTM)
    ((run,),) = real_accuracy.train(
        task, [real_accuracy.Setting(contender, 1, 0.005, 0, 40)], 1, device
    )
    assert run.model.weight.item() > 0.15
    assert run.best_model.weight.item() == pytest.approx(0.05, abs=1e-5)
    monkeypatch.setattr(real_accuracy, "RATES", (1e-5, 1e-3, 1))
    best = real_accuracy.tuned(task, contender, 40, device)
    assert (best.rate, best.dropout, task.tests) == (1e-3, 0.1, 0)


def test_a_gru_of_equal_size_is_the_widest_that_fits(folder):
    task = real_tasks.Music(folder, CPU)
    theirs = real_accuracy.Setting(Contender(nn.GRU), task.units, 1, 0, 1)
    budget = real_accuracy.count_parameters(task, theirs)
    ours = real_accuracy.widened(
        task, dataclasses.replace(theirs, contender=Contender(QuasiGRU)), budget
    )
    wider = dataclasses.replace(ours, units=ours.units + 8)
    assert (
        real_accuracy.count_parameters(task, ours)
        <= budget
        < real_accuracy.count_parameters(task, wider)
    )


@pytest.mark.slow
def test_the_command_runs_every_task(device, folder, tmp_path, monkeypatch, capsys):
    for task in REAL_TASKS.values():
        monkeypatch.setattr(task, "units", 4)
        monkeypatch.setattr(task, "batch_size", 2)
    for name, value in {"RATES": [0.01], "DROPOUTS": [0.1], "VALIDATIONS": 1}.items():
        monkeypatch.setattr(real_accuracy, name, value)
    monkeypatch.setattr(
        real_accuracy, "eager_step_seconds", lambda _, names, __: dict.fromkeys(names, 1)
    )
    options = [str(folder), "--steps=4", "--seeds=1", f"--device={device}", f"--out={tmp_path}"]
    monkeypatch.setattr(sys, "argv", ["real_accuracy.py", *options])
    real_accuracy.main()
    results = json.loads((tmp_path / "real_accuracy.json").read_text())["tasks"]
    scores = [own["equal_steps"][0] for models in results.values() for own in models.values()]
    assert len(scores) == 36
    assert all(map(math.isfinite, scores))
    assert "| QuasiGRU,equal size |" in capsys.readouterr().out
    assert (tmp_path / "real_accuracy.png").exists()
