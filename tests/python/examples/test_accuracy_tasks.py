"""The accuracy benchmark's tasks read their files, split them and score rightly."""

import gzip
import json
import math
from datetime import date

import pytest
import torch
from made_up_data import FILES, FLOWS, FORCING, written
from torch import nn

import real_data
import real_tasks
import synthetic_tasks
from accuracy import TASKS
from helpers import assert_close, assert_equal
from real_data import DataError
from real_tasks import REAL_TASKS
from tasks import SPLITS
from torchqrnn_cpp import QuasiGRU
from words import Words

CPU = torch.device("cpu")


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


@pytest.mark.parametrize("name", [*REAL_TASKS, "words"])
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
        batches.append(TASKS[name](own, CPU).draw())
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
        ("words", "ptb/ptb.valid.txt", FILES["ptb/ptb.valid.txt"], "a b", "too few words: 3"),
    ],
    ids=lambda value: value[:20],
)  # fmt: skip
def test_a_bad_file_is_named(task, name, old, new, message, tmp_path):
    written(tmp_path, **{name: FILES[name].replace(old, new, 1)})
    with pytest.raises(DataError, match=message):
        TASKS[task](tmp_path, CPU)
    (tmp_path / name).unlink()
    with pytest.raises(DataError, match=f"cannot read .*{name}: No such file"):
        TASKS[task](tmp_path, CPU)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
def test_a_file_in_another_encoding_is_named(encoding, tmp_path):
    path = tmp_path / "corpus.txt"
    path.write_bytes(("café" if encoding == "latin-1" else "cafe").encode(encoding))
    with pytest.raises(DataError, match=r"corpus\.txt is not UTF-8"):
        real_data.read_words(path)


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


def test_words_come_in_order_and_start_anew(folder):
    task = Words(folder, CPU)
    (first, following), (second, _) = task.draw(), task.draw()
    assert_equal(following, torch.cat([first[1:], second[:1]]))
    words = list(task.numbers)
    assert [words[n] for n in first[:10, 0]] == [*FILES["ptb/ptb.train.txt"].split()[:9], "\n"]
    task.restart()
    assert_equal(task.draw()[0], first)
    assert task.score(lambda x: torch.zeros(*x.shape, 400), "test") == pytest.approx(400, rel=1e-4)


def test_synthetic_targets_follow_from_their_inputs():
    counting, shuffle, raw = (
        TASKS[name](None, CPU) for name in ("counting", "shuffle", "raw-inputs")
    )
    digits, sums = counting.draw()
    assert_equal(sums, (digits + torch.cat([0 * sums[:1], sums[:-1]])) % 5)
    assert counting.score(lambda x: nn.functional.one_hot(x.cumsum(0) % 5), "test") == 0
    swaps, places = shuffle.draw()
    assert_equal(places, (swaps - torch.cat([0 * places[:1], places[:-1]])) % 3)
    known, target = raw.held_out["test"]
    assert -10 < known.min() < 40 < 200 < known.max() < 265
    assert torch.isin(target, raw.series["test"]).all()
    assert_equal(torch.cat(list(raw.series.values()))[:, 0], synthetic_tasks.mackey_glass(22_000))
    assert raw.score(lambda x: target.mean().expand_as(target), "test") == pytest.approx(100, 1e-3)


def test_the_rollout_is_scored_on_its_own_predictions(monkeypatch):
    monkeypatch.setattr(synthetic_tasks, "HELD_OUT", 3)
    task = synthetic_tasks.Rollout(None, CPU)
    model, (known, _) = task.model(nn.LSTM, 4, 0).eval(), task.held_out["test"]
    last, state, expected = known, None, []
    for _ in range(30):
        output, state = model.layer(last, state)
        expected.append(last := model.head(output[-1:]))
    assert_close(model(known), torch.cat(expected))
