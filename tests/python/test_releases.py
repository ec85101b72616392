"""Programs and files of every release still work. tests/releases/README.md has the fixtures."""

import io
import json
import pickle

import pytest
import torch

import release_cases as cases
from helpers import BIN, assert_close, assert_equal, run

FOLDERS = sorted(path for path in cases.RELEASES.iterdir() if path.is_dir())


def each(file):
    """Parametrize over the entries of this file in every release."""
    found = [
        pytest.param(folder, name, record, id=f"{folder.name} {name}")
        for folder in FOLDERS
        for name, record in torch.load(folder / file, weights_only=False).items()
    ]
    return pytest.mark.parametrize(("folder", "name", "record"), found)


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def release(request):
    return request.param


def test_operators_keep_their_schemas(release):
    released = json.loads((release / "interface.json").read_text())["operators"]
    today = cases.operator_schemas()
    assert {name: today.get(name) for name in released} == released


def test_python_signatures_only_gain_optional_parameters(release):
    today = cases.public_names()
    for path, released in json.loads((release / "interface.json").read_text())["python"].items():
        assert path in today
        if released is not None:
            current = cases.parameters_of(today[path])
            # One that may now be given by position too breaks no call.
            as_keywords = [own.replace("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY") for own in current]
            current = [
                narrow if narrow in released else own
                for own, narrow in zip(current, as_keywords, strict=True)
            ]
            assert [parameter for parameter in current if parameter in released] == released, path
            positional = [parameter for parameter in released if "POSITIONAL" in parameter]
            assert current[: len(positional)] == positional, path
            assert all(" = " in new or "VAR_" in new for new in set(current) - set(released)), path


@each("operators.pt")
def test_operators_give_the_same_results(folder, name, record):
    arguments, expected = record
    with torch.no_grad():
        assert_close(getattr(torch.ops.torchqrnn, name)(*arguments), expected, torch.float32)


@each("modules.pt")
def test_a_seed_gives_the_same_weights(folder, name, record):
    torch.manual_seed(0)
    weights = cases.BUILDERS[name]().state_dict()
    assert list(weights) == list(record["state_dict"])
    # Processors differ in the last bit of a uniform draw.
    assert_close(weights, record["state_dict"])


@each("modules.pt")
def test_state_dicts_and_pickles(folder, name, record):
    args, kwargs = pickle.loads(record["call"])
    torch.manual_seed(1)
    module = cases.BUILDERS[name]().eval()
    module.load_state_dict(record["state_dict"])
    assert_close(module(*args, **kwargs), record["first_results"])
    unpickled = pickle.loads(record["pickle"])
    assert_equal(unpickled.state_dict(), record["state_dict"])
    assert_close(unpickled(*args, **kwargs), record["next_results"])
    assert repr(unpickled) == repr(module)


@each("exported.pt")
def test_exported_programs_run_and_train(folder, name, record):
    x, lengths = record["arguments"]
    for stored in record["programs"]:
        results = torch.export.load(io.BytesIO(stored.numpy().tobytes())).module()(x, lengths)
        grad = torch.autograd.grad(sum(result.sin().sum() for result in results), x)
        assert_close([results, grad], record["results"])


def test_the_cpp_program_and_its_archives(release, tmp_path):
    run(BIN / "released_program", "--replay", release / "cpp", tmp_path / "results.pt")
    expected, actual = (torch.load(folder / "results.pt") for folder in (release / "cpp", tmp_path))
    assert len(expected) > 50
    assert_close([actual[key] for key in expected], expected)


@each("examples/resumed.pt")
def test_examples_resume_their_checkpoints(folder, name, record, tmp_path):
    translations, weights = cases.resume_example(name, folder / "examples", tmp_path)
    assert translations == record[0]
    torch.testing.assert_close({key: weights[key] for key in record[1]}, dict(record[1]))


def test_the_deployment_examples_weights(release):
    expected = torch.load(release / "examples" / "forecast_results.pt")
    assert_close(cases.forecast(release / "examples" / "forecast.pt"), expected)
