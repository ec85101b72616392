import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("TORCHQRNN_BUILD_DIR", ROOT / "build" / "dev")) / "bin"

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]

# Relative to an element, and to the largest element. A half type is allowed its own epsilon.
TOLERANCES = {
    torch.float64: 1e-11,
    torch.float32: 1e-5,
    torch.float16: 2**-10,
    torch.bfloat16: 2**-7,
}


@contextmanager
def paths_taken():
    """Yields a list, which at the end holds each level's passes, such as "fused_forward"."""
    passes = []
    with torch.autograd.profiler.profile(use_kineto=True) as profile:
        yield passes
    pattern = re.compile(
        r"torchqrnn::((?:fused|fused_cpu|portable|step|small|composed)_(?:forward|backward))"
    )
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    passes += [found[1] for event in events if (found := pattern.fullmatch(event.name()))]


@contextmanager
def on_path(name):
    """Asserts that levels ran, and all on this path."""
    with paths_taken() as passes:
        yield
    assert {own.rpartition("_")[0] for own in passes} == {name}


@contextmanager
def decomposed():
    with torch.library._scoped_library("torchqrnn", "IMPL") as library, on_path("composed"):
        for key in ("AutogradCPU", "AutogradCUDA"):
            library.impl("_levels", torch.ops.torchqrnn._decomposed_levels.default, key)
        yield


def tensors(value):
    leaves = tree_leaves(value, lambda leaf: isinstance(leaf, PackedSequence))
    found = [leaf.data if isinstance(leaf, PackedSequence) else leaf for leaf in leaves]
    return [leaf for leaf in found if isinstance(leaf, torch.Tensor)]


def assert_close(actual, expected, dtype=None):
    """Compare tensor by tensor, at the precision of `dtype` or else of each actual one."""
    for got, wanted in zip(tensors(actual), tensors(expected), strict=True):
        tolerance = TOLERANCES[dtype or got.dtype]
        got, wanted = (tensor.detach().to("cpu", torch.float64) for tensor in (got, wanted))
        largest = wanted.abs().max().item() if wanted.numel() else 0
        torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance * largest + 1e-14)


def assert_near(actual, expected, share):
    """For quantized results: each error is at most this share of its tensor's norm."""
    for got, wanted in zip(tensors(actual), tensors(expected), strict=True):
        assert got.dtype == torch.float32
        assert (got - wanted).norm() <= share * wanted.norm()


def assert_equal(actual, expected):
    torch.testing.assert_close(tensors(actual), tensors(expected), rtol=0, atol=0)


def gradients(results, sources):
    """Of a fixed random weighting of all results. The weights are exact in every dtype."""
    generator = torch.Generator().manual_seed(1)
    loss = sum(source.flatten()[:0].sum().cpu() for source in sources)
    for result in tensors(results):
        weights = torch.randint(-8, 9, result.shape, generator=generator) / 8
        loss = loss + (result * weights.to(result)).sum().cpu()
    return torch.autograd.grad(loss, sources)


def assert_same_with_gradients(actual, expected, sources, dtype=None):
    assert_close(actual, expected, dtype)
    # The backward of an assignment to a slice adds to a table that another device's thread reads
    # without a lock, and now and then fails with "unordered_map::at".
    with torch.autograd.set_multithreading_enabled(False):
        assert_close(gradients(actual, sources), gradients(expected, sources), dtype)


def assert_the_pair_equals_its_decomposition(call, sources, order):
    """Under one seed, up to the derivatives of this order."""

    def work():
        torch.manual_seed(1)
        results = tensors(call())
        if order == 2:
            loss = sum(result.sin().sum() for result in results)
            results = torch.autograd.grad(loss, sources, create_graph=True)
        return results, gradients(results, sources)

    with decomposed():
        expected = work()
    assert_close(work(), expected)


def call_packed(call, x, lengths, *state, batch_first=False, enforce_sorted=False):
    """Pack a padded batch for the call, and pad its output again."""
    output, last = call(pack_padded_sequence(x, lengths, batch_first, enforce_sorted), *state)
    return pad_packed_sequence(output, batch_first, total_length=x.size(int(batch_first)))[0], last


def leaf(*shape, device="cpu", dtype=torch.float64, draw=torch.randn):
    return draw(shape).to(device, dtype).requires_grad_()


def with_nan_padding(x, lengths, batch_first=False):
    with torch.no_grad():
        for b, length in enumerate(lengths):
            (x[b, length:] if batch_first else x[length:, b]).fill_(torch.nan)
    return x


def run(*command, check=True, env=None, cwd=ROOT, timeout=600):
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    result = subprocess.run(
        [str(word) for word in command],
        capture_output=True, text=True, errors="replace", cwd=cwd, timeout=timeout,
        env={**os.environ, "PYTHONPATH": path, **(env or {})},
    )  # fmt: skip
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *command, **options):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--local-addr=127.0.0.1"]
    return run(*launcher, *address, *command, **options)


def python_samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
