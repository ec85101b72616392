"""Every path runs beside other work, on a part of the card, and without cuBLASLt's kernels."""

import copy
import os
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from gpu_paths import EPSILON, assert_near, available
from helpers import ROOT, assert_equal, gradients, leaf, on_path, run
from torchqrnn_cpp import QuasiLSTM

pytestmark = pytest.mark.cuda

PATHS = ["small", "step", "fused", "portable"]


def work_on(path):
    """Returns a call that has more jobs than the card has room for blocks, in linked tiles."""
    torch.backends.cudnn.allow_tf32 = True
    trains = path != "step"
    module = QuasiLSTM(64, 256 if path == "step" else 64, 2, device="cuda").requires_grad_(trains)
    x = torch.randn((100, 128, 64) if trains else (1, 24, 64), device="cuda")

    def work(in_float64=False):
        own = copy.deepcopy(module).double() if in_float64 else module
        results = own(x.double() if in_float64 else x)
        loss = results[0].square().sum()
        return results, torch.autograd.grad(loss, list(own.parameters())) if trains else []

    with torch.autograd.set_multithreading_enabled(False), on_path(available(path)):
        work()
    return work


def forcing(path):
    return "auto" if path == "step" else path


@pytest.mark.parametrize("path", PATHS)
def test_a_call_does_not_wait_for_another_streams_kernel(monkeypatch, path):
    """One warp spins, as a collective does while it awaits its peer."""
    monkeypatch.setenv("TORCHQRNN_PATH", forcing(path))
    own, other = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(own):
        work = work_on(path)
        # Loading a kernel and allocating memory both wait for the whole card, so they come first.
        torch.cuda._sleep(1)
        expected = work()
        work()
        torch.cuda.synchronize()
        with torch.cuda.stream(other):
            torch.cuda._sleep(4_000_000_000)
        actual = work()
        own.synchronize()
    is_still_spinning = not other.query()
    torch.cuda.synchronize()
    assert is_still_spinning
    assert_equal(actual, expected)


@pytest.mark.parametrize("path", ["small", "step"])
def test_calls_on_many_streams_at_once(monkeypatch, path):
    monkeypatch.setenv("TORCHQRNN_PATH", forcing(path))
    work = work_on(path)
    expected, results = work(), []
    torch.cuda.synchronize()
    streams = [torch.cuda.Stream() for _ in range(6)]
    for stream in streams:
        with torch.cuda.stream(stream):
            # The calls queue up behind this, and so start together.
            torch.cuda._sleep(50_000_000)
    for stream in streams * 3:
        with torch.cuda.stream(stream):
            results.append(work())
    torch.cuda.synchronize()
    assert_equal(results, [expected] * len(results))


@pytest.mark.parametrize("path", ["small", "step"])
def test_graphs_from_one_stream_are_replayed_on_many_at_once(monkeypatch, path):
    monkeypatch.setenv("TORCHQRNN_PATH", forcing(path))
    work, graphs, results = work_on(path), [torch.cuda.CUDAGraph() for _ in range(4)], []
    expected = torch.utils._pytree.tree_map(torch.Tensor.detach, work())
    for graph in graphs:
        with torch.cuda.graph(graph):
            results.append(torch.utils._pytree.tree_map(torch.Tensor.detach, work()))
    for graph in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            for _ in range(5):
                graph.replay()
    torch.cuda.synchronize()
    assert_equal(results, [expected] * len(results))


def run_program(program, **env):
    tests = ROOT / "tests" / "python"
    preamble = f"import sys; sys.path += ['{tests}', '{tests / 'gpu'}']\n"
    return run(sys.executable, "-c", preamble + textwrap.dedent(program), env=env, timeout=120)


def test_more_captures_than_there_are_counters_for():
    """Later graphs clear counters of their own. It uses them all up, so it has its own process."""
    run_program("""
        import torch
        from torchqrnn_cpp import QuasiLSTM

        layer, x = QuasiLSTM(8, 8, 2).cuda().requires_grad_(False), torch.randn(1, 2, 8).cuda()
        torch.cuda.set_stream(torch.cuda.Stream())
        pool, expected, graphs = torch.cuda.graph_pool_handle(), layer(x)[0], []
        for _ in range(2**13 + 1):
            graphs.append(graph := torch.cuda.CUDAGraph(keep_graph=True))
            graph.capture_begin(pool)
            output = layer(x)[0]
            graph.capture_end()
        for _ in range(2):
            output.zero_()
            graph.replay()
            assert output.equal(expected)
    """)


@pytest.mark.parametrize("way", ["as_the_current_context", "by_its_stream"])
def test_every_path_runs_in_a_green_context(way):
    """In a process of its own, since a failure leaves the wrong context current."""
    run_program(f"import test_sharing; test_sharing.check_a_green_context(test_sharing.{way})")


@contextmanager
def as_the_current_context(context):
    context.set_context()
    # Autograd's own thread would stay in the primary context, and not wait for the forward pass.
    with torch.autograd.set_multithreading_enabled(False):
        yield
    torch.cuda.synchronize()
    context.pop_context()


@contextmanager
def by_its_stream(context):
    own = context.Stream()
    stream = torch.cuda.Stream(stream_id=own.stream_id, device_index=0, device_type=own.device_type)
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()


def check_a_green_context(inside):
    torch.zeros(1, device="cuda")
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    for path in PATHS:
        os.environ["TORCHQRNN_PATH"] = forcing(path)
        work = work_on(path)
        expected, on_the_whole_card = work(in_float64=True), work()
        torch.cuda.synchronize()
        with inside(context):
            actual = work()
        # As in test_pairs.py, each layer that turns may be four roundings off.
        assert_near(actual, expected, 8 * EPSILON["tf32"])
        # The other two paths call cuBLASLt, which chooses its kernels by the context.
        if path in ("small", "step"):
            assert_equal(actual, on_the_whole_card)


def test_a_new_thread_whose_first_work_is_a_product():
    """With its memory cached, nothing but the product makes the thread's context current."""
    x, weight = torch.randn(2, 64, 64, device="cuda")
    torch.backends.cudnn.allow_tf32 = False
    expected = torch.ops.torchqrnn._linear(x, weight, None).cpu()
    with ThreadPoolExecutor(1) as pool:
        assert_equal(
            pool.submit(torch.ops.torchqrnn._linear, x, weight, None).result().cpu(), expected
        )


NO_KERNELS = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

typedef int Query(void*, void*, void*, void*, void*, void*, void*, int, void*, int*);

int cublasLtMatmulAlgoGetHeuristic(void* handle, void* product, void* a, void* b, void* c, void* d,
                                   void* preference, int wanted, void* found, int* count) {
  Dl_info caller;
  if (dladdr(__builtin_return_address(0), &caller) && strstr(caller.dli_fname, "libtorchqrnn")) {
    puts("refused");
    return 15;  // CUBLAS_STATUS_NOT_SUPPORTED
  }
  void* library = dlopen(LIBRARY, RTLD_NOW | RTLD_NOLOAD);
  Query* real = dlsym(library, "cublasLtMatmulAlgoGetHeuristic");
  return real(handle, product, a, b, c, d, preference, wanted, found, count);
}
"""


def test_training_where_cublaslt_has_no_kernel(tmp_path):
    """As for bfloat16 before Ampere. A preloaded library answers this one's queries in that way."""
    (tmp_path / "no_kernels.c").write_text(NO_KERNELS)
    library = f'-DLIBRARY="libcublasLt.so.{torch.version.cuda.partition(".")[0]}"'
    run("cc", "-shared", "-fPIC", library, "no_kernels.c", "-o", "no_kernels.so", cwd=tmp_path)
    program = """
        import torch, reference
        from gpu_paths import EPSILON, assert_near_with_gradients, call, exact_twin
        from helpers import leaf
        from torchqrnn_cpp import QuasiLSTM

        torch.manual_seed(0)
        module = QuasiLSTM(24, 40, window=2, bidirectional=True, device="cuda")
        x, twin = leaf(45, 7, 24, device="cuda", dtype=torch.float32), exact_twin(module)
        actual, expected = call(module, "autocast", x), reference.drop_in_lstm(twin, x)[:3]
        assert_near_with_gradients(actual, expected, [x], (module, twin), 4 * EPSILON["autocast"])
    """
    preload = str(tmp_path / "no_kernels.so")
    assert "refused" in run_program(program, LD_PRELOAD=preload, TORCHQRNN_PATH="portable").stdout


def test_backward_takes_the_path_that_forward_took():
    """The length of the one sequence decides against the small path, in both passes."""
    torch.backends.cudnn.allow_tf32 = True
    module, x = (
        QuasiLSTM(64, 64, device="cuda"),
        leaf(30_000, 1, 64, device="cuda", dtype=torch.float32),
    )
    with torch.autograd.set_multithreading_enabled(False), on_path("portable"):
        gradients(module(x)[0], [x])
