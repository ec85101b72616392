"""What C++ reads of the files that Python writes."""

import argparse
import collections
import datetime
import random
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from helpers import BIN, assert_equal, run
from torchqrnn_cpp import QRNN, DropInLSTM


def copy_through_cpp(tmp_path, value, key="", prefix="", strict=True, **options):
    files = tmp_path / "in.pt", tmp_path / "out.pt"
    torch.save(value, files[0], **options)
    return run(BIN / "parity", "--copy", *files, key, prefix, strict, check=False)


@pytest.mark.parametrize("protocol", [2, 4])
def test_every_kind_of_tensor_survives(device, tmp_path, protocol):
    base = torch.randn(300, 300, device=device)
    dtypes = [torch.half, torch.bfloat16, torch.double, torch.long, torch.uint8, torch.bool]
    values = OrderedDict({str(dtype): base[0].abs().to(dtype) for dtype in dtypes})
    values.update(
        view=base[290:, 3::2].T,
        scalar=base[1, 1],
        empty=torch.ones(0, 3),
        parameter=nn.Parameter(base),
        buffer=nn.Buffer(base[2].clone()),
        complex=torch.complex(base[3], base[4]),
    )
    values.update({f"schlüssel.{index}": base[index] for index in range(200)})
    assert copy_through_cpp(tmp_path, values, pickle_protocol=protocol).returncode == 0
    loaded = torch.load(tmp_path / "out.pt", weights_only=True)
    assert list(loaded) == list(values)
    assert_equal(loaded, [value.cpu() for value in values.values()])


def test_a_file_without_checksums_loads(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        assert copy_through_cpp(tmp_path, {"a": torch.ones(3)}).returncode == 0
    finally:
        torch.serialization.set_crc32_options(True)


class MakesAFile:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_foreign_files_are_refused_and_nothing_runs(tmp_path):
    for value, options, message in [
        (QRNN(2, 2), {}, "not the model"),
        ({"a": MakesAFile(tmp_path / "made")}, {}, "'a' is not a tensor"),
        ({"a": torch.eye(2).to_sparse()}, {}, "'a' needs an unsupported call"),
        ({"a": torch.ones(2, dtype=torch.uint16)}, {}, "'a' needs an unsupported call"),
        ({"model": QRNN(2, 2)}, {"key": "model"}, "not the model"),
        ({"model": {}, "epoch": 1}, {"key": "state"}, "no key 'state', but 'model', 'epoch'"),
        ({"model": QRNN(2, 2).state_dict()}, {"strict": False}, "key(...) picks one of 'model'"),
        ({"model": QRNN(2, 2).state_dict()}, {}, "'model' is not a tensor"),
        (torch.ones(3), {}, "holds no dict"),
        ({"a": torch.ones(3)._neg_view()}, {}, "unsupported call"),
        ({}, {"_use_new_zipfile_serialization": False}, "not a zip archive"),
    ]:
        result = copy_through_cpp(tmp_path, value, **options)
        assert result.returncode == 1
        assert "in.pt" in result.stderr
        assert message in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["in.pt"]


def training_checkpoint(folder):
    """Returns it, and the layer that it holds under `state_dict` and `module.encoder.`."""
    model = nn.ModuleDict({"encoder": DropInLSTM(2, 3, stages=2), "head": nn.BatchNorm1d(3)})
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2])
    model.encoder(torch.randn(4, 2))[0].sum().backward()
    optimizer.step()
    circular = [()]
    circular.append((circular, 1))
    checkpoint = {
        "args": argparse.Namespace(lr=0.1, data=Path("data"), device=torch.device("cpu")),
        "optimizer": optimizer.state_dict(),
        "schedule": schedule.state_dict(),
        "random": [random.getstate(), np.random.default_rng(0), torch.get_rng_state(), 7**900],
        "state_dict": nn.ModuleDict({"module": model}).state_dict(),
        "models": {"ema.v1": {"best": model.encoder.state_dict()}},
        "whole": model,
        "odd": [{1, 2}, frozenset("a"), b"\xff" * 300, bytearray(2), 1j, range(3), circular[1]],
        "kinds": [collections.defaultdict(list, a=[1]), collections.deque([1]), torch.float16],
        "scores": [np.float32(1), np.ones(3), torch.eye(2).to_sparse(), datetime.date(2020, 1, 1)],
        "trap": MakesAFile(folder / "made"),
        3: None,
    }
    return checkpoint, model.encoder


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize(
    ("key", "prefix"), [("state_dict", "module.encoder."), ("models.ema.v1.best", "")]
)
@pytest.mark.slow
def test_a_part_of_a_training_checkpoint(tmp_path, protocol, key, prefix):
    checkpoint, layer = training_checkpoint(tmp_path)
    result = copy_through_cpp(tmp_path, checkpoint, key, prefix, pickle_protocol=protocol)
    assert (result.returncode, result.stderr) == (0, "")
    loaded = torch.load(tmp_path / "out.pt", weights_only=True)
    assert list(loaded) == list(layer.state_dict())
    assert_equal(loaded, layer.state_dict())
    assert not (tmp_path / "made").exists()


def test_what_is_no_tensor_is_skipped_unless_strict(tmp_path):
    saved = {"epoch": 3, "layer._extra_state": {"version": 1}, "weight": torch.ones(2)}
    assert "'epoch' is not a tensor" in copy_through_cpp(tmp_path, saved).stderr
    assert copy_through_cpp(tmp_path, saved, strict=False).returncode == 0
    assert list(torch.load(tmp_path / "out.pt")) == ["weight"]


@pytest.mark.parametrize(("first", "message"), [(0, "repacked"), (1, "failed reading zip")])
def test_nothing_is_unpacked(tmp_path, first, message):
    """A small file could fill the memory. Records from `first` on are compressed."""
    files = tmp_path / "repacked.pt", tmp_path / "out.pt"
    torch.save({}, tmp_path / "in.pt")
    with zipfile.ZipFile(tmp_path / "in.pt") as source, zipfile.ZipFile(files[0], "w") as target:
        for index, name in enumerate(source.namelist()):
            target.writestr(name, source.read(name), zipfile.ZIP_DEFLATED * (index >= first))
    assert message in run(BIN / "parity", "--copy", *files, "", "", True, check=False).stderr
