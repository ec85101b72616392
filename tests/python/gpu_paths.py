"""How the tests of a GPU's paths call a layer, and hold it to float64."""

import copy
import math
import os

import torch

import reference
from helpers import gradients, leaf, on_path, tensors, with_nan_padding
from torchqrnn_cpp import DropInLSTM

# The distance between neighbouring numbers, for operands of each precision.
EPSILON = {"tf32": 2**-10, "float16": 2**-10, "bfloat16": 2**-7, "autocast": 2**-7}


def placement(precision):
    halves = {"float16": torch.float16, "bfloat16": torch.bfloat16}
    return {"device": "cuda", "dtype": halves.get(precision, torch.float32)}


def available(path):
    """Only Hopper has the fused kernel, and no card before Ampere the small one."""
    card = torch.cuda.get_device_capability()
    is_missing = {"fused": card != (9, 0), "small": card < (8, 0)}.get(path)
    return "portable" if is_missing else path


def on_the_forced_path():
    """The tests that force no path take single steps."""
    forced = os.environ.get("TORCHQRNN_PATH", "step")
    return on_path(available(forced))


def call(module, precision, *arguments, **options):
    with torch.autocast("cuda", torch.bfloat16, precision == "autocast"), on_the_forced_path():
        return module(*arguments, **options)


def kernels_of(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return " ".join(event.name for event in profile.events())


def lost_token_probe(features, units, autocast_dtype=None, **like):
    """Returns a function that says if a batch of some shape loses a token's weight gradient."""
    module = DropInLSTM(features, units, **like)
    with torch.no_grad():
        # A cell without memory and a half-open output: each token's Z has a slope of 1/2.
        module.weight_ih_l0.zero_()
        module.bias_ih_l0.copy_(torch.tensor([0, -30, 0]).repeat_interleave(units))
    # The signs take turns, so that sums stay exact and one lost token shows.
    identity = torch.eye(features, **like)
    tokens = torch.cat([identity, -identity]).repeat(math.ceil(500 * 64 / 2 / features), 1)

    def loses_a_token(steps, batch):
        x = tokens[: steps * batch].view(steps, batch, features)
        with torch.autocast(x.device.type, autocast_dtype, autocast_dtype is not None):
            output = module(x)[0]
        (grad,) = torch.autograd.grad(output, module.weight_ih_l0, torch.ones_like(output))
        return (2 * grad[:units] - x.sum((0, 1))).abs().max() > 0.01

    return loses_a_token


def assert_near(actual, expected, tolerance):
    """In the norm, and twice as much for any one element."""
    for index, (got, wanted) in enumerate(zip(tensors(actual), tensors(expected), strict=True)):
        assert got.shape == wanted.shape
        wanted = reference.exact(wanted.detach())
        error = reference.exact(got.detach()) - wanted
        assert error.norm() <= tolerance * wanted.norm(), index
        assert not error.numel() or error.abs().max() <= 2 * tolerance * wanted.abs().max(), index


def exact_twin(module):
    """The loops would add up the gradients of half parameters in half precision."""
    return copy.deepcopy(module).to("cpu", torch.float64)


def assert_near_with_gradients(actual, expected, sources, modules, tolerance):
    assert_near(actual, expected, tolerance)
    with torch.autograd.set_multithreading_enabled(False):
        with on_the_forced_path():
            grads = gradients(actual, [*sources, *modules[0].parameters()])
        assert_near(grads, gradients(expected, [*sources, *modules[1].parameters()]), tolerance)


def draw_batch(draw, form, steps, batch, features, first, like):
    x, lengths = leaf(*((batch, steps) if first else (steps, batch)), features, **like), None
    if form != "whole":
        lengths = [steps] + [draw.randint(1, steps) for _ in range(batch - 1)]
        lengths[-1] = 0 if form == "lengths" else lengths[-1]
        with_nan_padding(x, lengths, first)
    resets = torch.rand(x.shape[:2]) < 0.05 if form == "resets" else None
    return x, lengths, resets
