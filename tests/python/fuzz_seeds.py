"""Write the first inputs of tests/cpp/fuzz_checkpoint.cpp into a folder."""

import argparse
import collections
import io
import sys
import zipfile
from pathlib import Path

import torch

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
weights = collections.OrderedDict(
    w0=torch.ones(0, 2),
    w1=torch.nn.Parameter(torch.ones(2, 2).T),
    w2=torch.nn.Buffer(torch.ones(4, dtype=torch.long)[1::2]),
    w3=torch.ones(48, dtype=torch.bool),
)
others = [argparse.Namespace(x=1.0), {1}, frozenset([2]), b"a", bytearray(1), 7**40, (None, True)]
for protocol in (2, 5):
    for name, value in {"flat": weights, "nested": {"a": {"b": weights}, "c": others}}.items():
        torch.save(value, file := io.BytesIO(), pickle_protocol=protocol)
        (folder / f"{name}{protocol}.pt").write_bytes(file.getvalue())
        # An input's length chooses the options.
        for padding in range(4):
            pickle = zipfile.ZipFile(file).read("archive/data.pkl") + bytes(padding)
            (folder / f"{name}{protocol}-{padding}").write_bytes(pickle)
