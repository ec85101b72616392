"""Record what this build promises, as tests/releases/VERSION. Run it once, at the release.

usage: record_release.py VERSION
"""

import io
import itertools
import json
import os
import pickle
import sys
import tempfile
import zipfile
from pathlib import Path

import torch

import release_cases as cases
from helpers import BIN, ROOT, run, tensors
from models import MODELS, example
from operator_calls import NAMES, valid_arguments
from shipping import HOLDERS


def interface():
    signatures = {path: cases.parameters_of(value) for path, value in cases.public_names().items()}
    return {"operators": cases.operator_schemas(), "python": signatures}


@torch.no_grad()
def operator_calls():
    calls = {name: valid_arguments(name, "cpu") for name in NAMES}
    return {
        name: (arguments, tensors(getattr(torch.ops.torchqrnn, name)(*arguments)))
        for name, arguments in calls.items()
    }


@torch.no_grad()
def module_record(name):
    torch.manual_seed(0)
    module = cases.BUILDERS[name]().eval()
    args, kwargs = cases.module_call(name)
    first = tensors(module(*args, **kwargs))
    # Pickled after a call, so that a saved history is in it.
    return {
        "state_dict": module.state_dict(),
        "call": pickle.dumps((args, kwargs)),
        "first_results": first,
        "pickle": pickle.dumps(module),
        "next_results": tensors(module(*args, **kwargs)),
    }


def serialized(program):
    for node in program.graph.nodes:
        # These name the folders of the recording machine.
        node.meta.pop("stack_trace", None)
        node.meta.pop("from_node", None)
    torch.export.save(program, file := io.BytesIO())
    return as_tensor(file)


def as_tensor(file):
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)


def serialized_script(program):
    torch.jit.save(program, whole := io.BytesIO())
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(file := io.BytesIO(), "w") as target:
        # The debug records name the folders of the recording machine.
        for name in [name for name in source.namelist() if not name.endswith(".debug_pkl")]:
            target.writestr(name, source.read(name))
    return as_tensor(file)


def scripted_record(name):
    model = HOLDERS[name]("all")
    scripted, arguments = torch.jit.script(model), model.example(19, 2)
    programs = [scripted, torch.jit.freeze(scripted), torch.jit.trace(model, model.example(7, 3))]
    return {
        "programs": [serialized_script(program) for program in programs],
        "arguments": arguments,
        "results": [result.detach() for result in model(*arguments)],
    }


def int8_record(name):
    model = cases.quantized(HOLDERS[name]("all"))
    arguments = model.example(19, 2)
    torch.save(model.rnn, whole := io.BytesIO())
    return {
        "state_dict": model.state_dict(),
        "pickle": as_tensor(whole),
        "program": serialized_script(torch.jit.script(model)),
        "arguments": arguments,
        "results": model(*arguments),
    }


def exported_record(name):
    model = MODELS[name]()
    steps, batch = torch.export.Dim("T", min=2), torch.export.Dim("B", min=2)
    program = torch.export.export(
        model, example(7, 3, "cpu"), dynamic_shapes=({0: steps, 1: batch}, {0: batch})
    )
    x, lengths = example(19, 2, "cpu")
    results = model(x, lengths)
    (grad,) = torch.autograd.grad(sum(result.sin().sum() for result in results), x)
    return {
        "programs": [serialized(program), serialized(program.run_decompositions())],
        "arguments": (x, lengths),
        "results": [*(result.detach() for result in results), grad],
    }


@torch.no_grad()
def converted_record(name):
    """A converted model in each form in which it can be shipped."""
    model, example, x = cases.BUILDERS[name]().eval(), torch.randn(7, 3, 4), torch.randn(19, 2, 4)
    sizes = {0: torch.export.Dim("T", min=2), 1: torch.export.Dim("B", min=2)}
    small = cases.quantized(model)
    return {
        "exported": serialized(torch.export.export(model, (example,), dynamic_shapes=(sizes,))),
        "scripted": serialized_script(torch.jit.script(model)),
        "int8": small.state_dict(),
        "input": x,
        "result": model(x),
        "int8_result": small(x),
    }


def record_examples(folder):
    folder.mkdir()
    text = "".join(f"{' '.join(words)}\n" for words in itertools.product("abcd", repeat=3))
    for split in ("train", "valid", "test"):
        (folder / f"{split}.txt").write_text(text)
    resumed = {}
    for name, command in cases.example_commands(folder, 1).items():
        run(*command, "--checkpoint", folder / name)
        with tempfile.TemporaryDirectory() as scratch:
            resumed[name] = cases.resume_example(name, folder, Path(scratch))
    torch.save(resumed, folder / "resumed.pt")
    run(sys.executable, ROOT / "examples" / "cpp" / "deploy" / "train.py", folder / "forecast.pt")
    torch.save(cases.forecast(folder / "forecast.pt"), folder / "forecast_results.pt")


def main(version):
    # A wrapper would otherwise remember this machine's GPUs.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    folder = cases.RELEASES / version
    folder.mkdir()
    torch.manual_seed(0)
    (folder / "interface.json").write_text(json.dumps(interface(), indent=1) + "\n")
    torch.save(operator_calls(), folder / "operators.pt")
    torch.save({name: module_record(name) for name in cases.BUILDERS}, folder / "modules.pt")
    torch.save({name: exported_record(name) for name in MODELS}, folder / "exported.pt")
    torch.save({name: scripted_record(name) for name in HOLDERS}, folder / "scripted.pt")
    recurrent = [name for name in HOLDERS if name != "ForgetMult"]
    torch.save({name: int8_record(name) for name in recurrent}, folder / "int8.pt")
    torch.save({"converted": converted_record("converted")}, folder / "converted.pt")
    (folder / "cpp").mkdir()
    run(BIN / "released_program", "--record", folder / "cpp")
    record_examples(folder / "examples")


if __name__ == "__main__":
    main(*sys.argv[1:])
