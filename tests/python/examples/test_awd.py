"""The AWD-QRNN example."""

import math
import re
import sys

import pytest
import torch
from test_examples import EXAMPLES, TEXT

import reference
from awd_model import AwdModel
from helpers import assert_close, assert_equal, run


def test_the_model_in_eval_is_its_layers_around_a_tied_embedding():
    model, tokens = AwdModel(11, 4, 6, 3).double().eval(), torch.randint(11, (9, 1))
    features = model.embedding.weight[tokens[:, 0]]
    for layer in model.layers:
        features = reference.layer(features, layer.linear.weight, layer.linear.bias, 3)[0]
    early, state = model(tokens[:4])
    actual = torch.cat([early, model(tokens[4:], state)[0]])[:, 0]
    assert_close(actual, features @ model.embedding.weight.T + model.output.bias)
    assert [layer.window for layer in model.layers] == [2, 1, 1]


def test_dropout_takes_whole_words_single_weights_and_a_feature_for_all_steps():
    model, tokens = AwdModel(500, 50, 60, 2), torch.arange(500).view(50, 10)
    raw, dropped, _ = model.encode(tokens, ())
    assert_close(dropped, raw * (dropped[0] != 0) / 0.6)
    assert 0.33 < (dropped[0] == 0).float().mean() < 0.47
    dropped.sum().backward()
    assert 0.06 < (model.embedding.weight.grad == 0).all(1).float().mean() < 0.14
    assert 0.08 < (model.layers[1].linear.weight.grad == 0).float().mean() < 0.13


# Backwards, so that validation soon gets worse.
VALID = TEXT[:300].split()[::-1]


@pytest.fixture
def train(tmp_path, device):
    for split, text in {"train": TEXT, "valid": " ".join(VALID), "test": TEXT}.items():
        (tmp_path / f"{split}.txt").write_text(text)

    def train(name, *options, check=True):
        sizes = ["--embedding", 16, "--size", 24, "--layers", 2, "--steps", 10, "--batch-size", 4]
        places = ["--data", tmp_path, "--checkpoint", tmp_path / name, "--device", device]
        command = [EXAMPLES / "awd_qrnn.py", *sizes, *places, "--lr", 10, "--patience", 1]
        return run(sys.executable, *command, *options, check=check), torch.load(tmp_path / name)

    return train


@pytest.mark.slow
def test_it_averages_fine_tunes_keeps_the_best_and_resumes(train):
    result, whole = train("whole.pt", "--epochs", 12, "--fine-tune", 3)
    events = re.findall("averaging|fine-tuning|test perplexity", result.stdout)
    assert events == ["averaging", "fine-tuning", "test perplexity"]
    losses = whole["valid_losses"]
    assert len(losses) == 15
    assert min(losses) < losses[-1]
    trained = [float(score) for score in re.findall(r"train perplexity +(\S+)", result.stdout)]
    assert trained[11] < 0.7 * trained[0]
    # Two of an epoch's 20 or so steps join the average.
    assert whole["average"]["n_averaged"] == 3 * 2
    words = whole["settings"]["vocabulary"]
    model = AwdModel(len(words), 16, 24, 2)
    model.load_state_dict(whole["weights"])
    tokens = torch.tensor(
        [[words.index(word) if word in words else 1] for word in [*VALID, "<eos>"]]
    )
    assert math.isclose(model.mean_loss(tokens), min(losses), rel_tol=1e-3)

    train("parts.pt", "--epochs", 11, "--fine-tune", 0)
    parts = train("parts.pt", "--epochs", 12, "--fine-tune", 3)[1]
    assert_close(parts, whole, torch.float32)
    refused, kept = train("parts.pt", "--epochs", 20, check=False)
    assert "has been fine-tuned since epoch 12" in refused.stderr
    assert_equal(kept, parts)
