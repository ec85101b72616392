"""Weights that a module computes from other tensors, by a parametrization or a hook of torch's."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.weight_norm import WeightNorm

from ._plain import WEIGHT_HOOKS

#: As many as torch takes when it registers a spectral norm.
_POWER_ITERATIONS = 15


def holds_tensors(step: nn.Module) -> bool:
    """Such a parametrization fits one shape only."""
    return any(True for _ in chain(step.parameters(), step.buffers()))


def weight_hooks(module: nn.Module) -> dict[int, tuple[str, Any]]:
    """By key, the name of a weight and the hook of torch's that computes it."""
    return {
        key: (hook._tensor_name if isinstance(hook, BasePruningMethod) else hook.name, hook)
        for key, hook in module._forward_pre_hooks.items()
        if isinstance(hook, WEIGHT_HOOKS)
    }


def sources_for(module: Any, name: str, values: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The parameters behind a weight, each with what it holds if the weight starts as `values`."""
    if parametrize.is_parametrized(module, name):
        steps = module.parametrizations[name]
        originals = [values] if steps.is_tensor else steps[0].right_inverse(values)
        return list(zip(steps.parameters(recurse=False), originals, strict=True))
    own = module._parameters
    for hooked, hook in weight_hooks(module).values():
        if hooked == name and isinstance(hook, WeightNorm):
            norms = torch.norm_except_dim(values, 2, hook.dim)
            return [(own[f"{name}_g"], norms), (own[f"{name}_v"], values)]
    # Weight drop adds the first suffix; pruning and the older spectral norm add the second.
    return [(own[key], values) for key in (f"{name}_raw", f"{name}_orig", name) if key in own][:1]


@torch.no_grad()
def settle_spectral_norms(module: nn.Module) -> None:
    """After new values. In eval mode, a spectral norm would keep the old ones' singular vectors."""
    for steps in getattr(module, "parametrizations", {}).values():
        if any(isinstance(step, parametrizations._SpectralNorm) for step in steps):
            was_training = steps.training
            for _ in range(_POWER_ITERATIONS):
                steps.train()()
            steps.train(was_training)
