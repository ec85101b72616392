"""Programs and files of every release still work. tests/releases/README.md has the fixtures."""

import io
import json
import pickle
import re

import pytest
import torch

import release_cases as cases
from cpu_replicas import OnCpus
from helpers import BIN, assert_close, assert_equal, assert_near, run
from shipping import HOLDERS, needs_torchscript

FOLDERS = sorted(path for path in cases.RELEASES.iterdir() if path.is_dir())

#: CHANGELOG.md has the upgrade step for each of these.
CHANGED_DEFAULTS = {"carry_history KEYWORD_ONLY = False": "carry_history KEYWORD_ONLY = None"}
REMOVED_NAMES = {"torchqrnn_cpp.replace_lstm"}


#: No stored program names these, so their recorded calls are not replayed. Backward and a wrapper's
#: helpers were never exported, and an export looks through each `_decomposed` operator.
NEVER_STORED = re.compile(r"(torchqrnn::)?(.*_backward|_decomposed_.*|_packed_range)")


def without_markers(state_dict):
    """Format 3 has one for each QuasiLSTM and QuasiGRU. It is no weight."""
    return {name: value for name, value in state_dict.items() if not name.endswith("_extra_state")}


def each(file, prefix=""):
    """Parametrize over the entries of this file in every release that has it."""
    found = [
        pytest.param(folder, name, record, id=f"{folder.name} {name}")
        for folder in FOLDERS
        if (folder / file).exists()
        for name, record in torch.load(folder / file, weights_only=False).items()
        if name.startswith(prefix) and not NEVER_STORED.fullmatch(name)
    ]
    return pytest.mark.parametrize(("folder", "name", "record"), found)


def as_file(stored):
    return io.BytesIO(stored.numpy().tobytes())


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def release(request):
    return request.param


def fields(arguments):
    return [
        (own.name, str(own.real_type), own.has_default_value(), own.default_value, own.kwarg_only)
        for own in arguments
    ]


def test_stored_operators_only_gain_trailing_arguments_with_defaults(release):
    today = cases.operator_schemas()
    for name, text in json.loads((release / "interface.json").read_text())["operators"].items():
        if NEVER_STORED.fullmatch(name):
            continue
        released, current = (torch._C.parse_schema(own) for own in (text, today[name]))
        count = len(released.arguments)
        assert fields(current.arguments[:count]) == fields(released.arguments), name
        assert fields(current.returns) == fields(released.returns), name
        assert all(argument.has_default_value() for argument in current.arguments[count:]), name


def test_python_signatures_only_gain_optional_parameters(release):
    today = cases.public_names()
    for path, released in json.loads((release / "interface.json").read_text())["python"].items():
        # nn.Module's own stand in for the last two.
        if path in REMOVED_NAMES or path.endswith((".get_extra_state", ".set_extra_state")):
            continue
        assert path in today
        if released is not None:
            current = cases.parameters_of(today[path])
            released = [CHANGED_DEFAULTS.get(parameter, parameter) for parameter in released]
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
    expected = without_markers(record["state_dict"])
    assert list(weights) == list(expected)
    # Processors differ in the last bit of a uniform draw.
    assert_close(weights, expected)


@each("modules.pt")
def test_state_dicts_and_pickles(folder, name, record):
    args, kwargs = pickle.loads(record["call"])
    torch.manual_seed(1)
    module = cases.BUILDERS[name]().eval()
    module.load_state_dict(record["state_dict"])
    assert_close(module(*args, **kwargs), record["first_results"])
    unpickled = pickle.loads(record["pickle"])
    assert_equal(unpickled.state_dict(), without_markers(record["state_dict"]))
    assert_close(unpickled(*args, **kwargs), record["next_results"])
    # A stored module keeps the False that was the default then.
    shown = [repr(own).replace(", carry_history=False", "") for own in (unpickled, module)]
    assert shown[0] == shown[1]
    for part in unpickled.modules():
        assert getattr(part, "carry_history", False) is not None


@each("modules.pt", "DataParallel")
def test_a_pickled_data_parallel_splits_as_it_was_told(folder, name, record):
    """It was pickled without a GPU, so it would otherwise only call its module."""
    (args, kwargs), unpickled = pickle.loads(record["call"]), pickle.loads(record["pickle"])
    wrapper = OnCpus(unpickled.module)
    for option in ("batch_first", "input_dims", "output_dims"):
        setattr(wrapper, option, getattr(unpickled, option))
    if name == "DataParallel model":
        with pytest.raises(ValueError, match="Add batch_first"):
            wrapper(*args, **kwargs)
        wrapper.batch_first, wrapper.output_dims = False, 1
    assert_close(wrapper(*args, **kwargs), record["next_results"])
    assert wrapper.runs == [2]


@each("exported.pt")
def test_exported_programs_run_and_train(folder, name, record):
    x, lengths = record["arguments"]
    for stored in record["programs"]:
        results = torch.export.load(as_file(stored)).module()(x, lengths)
        grad = torch.autograd.grad(sum(result.sin().sum() for result in results), x)
        assert_close([results, grad], record["results"])


@needs_torchscript
@each("scripted.pt")
def test_scripted_frozen_and_traced_programs(folder, name, record):
    for stored in record["programs"]:
        assert_close(torch.jit.load(as_file(stored))(*record["arguments"]), record["results"])


def assert_holds_int8_weights(model, state_dict, arguments, results):
    """Each weight and bias is exact. Up to format 3, the whole batch's range rounded a token."""
    suffix = "._packed_params._packed_params"
    linears = {key.removesuffix(suffix): own for key, own in state_dict.items() if suffix in key}
    assert linears
    for path, (weight, bias) in linears.items():
        linear = model.get_submodule(path)
        scales, sums, biases = linear.coefficients
        assert_equal([linear.weight, sums], [weight.int_repr(), weight.int_repr().sum(1).float()])
        assert_equal(linear.weight * scales[:, None], weight.dequantize())
        assert_equal(biases, torch.zeros_like(biases) if bias is None else bias)
    assert_near(model(*arguments), results, 0.03)


@each("int8.pt")
def test_int8_weights_pickles_and_programs(folder, name, record):
    loaded, unpickled = (cases.quantized(HOLDERS[name]("all")) for _ in range(2))
    loaded.load_state_dict(record["state_dict"])
    unpickled.rnn = torch.load(as_file(record["pickle"]), weights_only=False)
    assert_holds_int8_weights(loaded, record["state_dict"], record["arguments"], record["results"])
    models = [unpickled]
    if hasattr(torch.jit, "script"):
        models += [torch.jit.load(as_file(record["program"])), torch.jit.script(unpickled)]
    for model in models:
        assert_close(model(*record["arguments"]), record["results"])


@each("converted.pt")
def test_a_converted_models_programs_and_int8_weights(folder, name, record):
    x, small = record["input"], cases.quantized(cases.BUILDERS[name]().eval())
    small.load_state_dict(record["int8"])
    assert_holds_int8_weights(small, record["int8"], [x], record["int8_result"])
    assert_close(torch.export.load(as_file(record["exported"])).module()(x), record["result"])
    if hasattr(torch.jit, "script"):
        assert_close(torch.jit.load(as_file(record["scripted"]))(x), record["result"])


def test_the_cpp_program_and_its_archives(release, tmp_path):
    run(BIN / "released_program", "--replay", release / "cpp", tmp_path / "results.pt")
    expected, actual = (torch.load(folder / "results.pt") for folder in (release / "cpp", tmp_path))
    assert len(expected) > 50
    assert_close([actual[key] for key in expected], expected)


@each("examples/resumed.pt")
@pytest.mark.slow
def test_examples_resume_their_checkpoints(folder, name, record, tmp_path):
    translations, weights = cases.resume_example(name, folder / "examples", tmp_path)
    assert translations == record[0]
    expected = without_markers(record[1])
    torch.testing.assert_close({key: weights[key] for key in expected}, expected)


def test_the_deployment_examples_weights(release):
    expected = torch.load(release / "examples" / "forecast_results.pt")
    assert_close(cases.forecast(release / "examples" / "forecast.pt"), expected)
