"""The options and the parameters of the layers that stand in for `nn.LSTM` and `nn.GRU`."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .._core import hooks
from .._core.arguments import Sequences, check_probabilities, check_sizes, warn, warn_unless_flags
from .._core.native import extension
from .interface import RNNInterface, StackState

#: Torch takes this many when it registers a spectral norm.
_POWER_ITERATIONS = 15


def weight_hooks(module: nn.Module) -> dict[int, tuple[str, Any]]:
    """Return torch's hooks that compute a weight, by key, each with that weight's name."""
    return {
        key: (hook._tensor_name if isinstance(hook, BasePruningMethod) else hook.name, hook)
        for key, hook in module._forward_pre_hooks.items()
        if isinstance(hook, (WeightNorm, SpectralNorm, BasePruningMethod))
    }


def sources_for(module: Any, name: str, values: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return the parameters behind a weight, each with what it holds if the weight is `values`."""
    if parametrize.is_parametrized(module, name):
        steps = module.parametrizations[name]
        originals = [values] if steps.is_tensor else steps[0].right_inverse(values)
        return list(zip(steps.parameters(recurse=False), originals, strict=True))
    stored = module._parameters
    for hooked, hook in weight_hooks(module).values():
        if hooked == name and isinstance(hook, WeightNorm):
            norms = torch.norm_except_dim(values, 2, hook.dim)
            return [(stored[f"{name}_g"], norms), (stored[f"{name}_v"], values)]
    # Weight drop adds the first suffix; pruning and the older spectral norm add the second.
    return [
        (stored[key], values) for key in (f"{name}_raw", f"{name}_orig", name) if key in stored
    ][:1]


@torch.no_grad()
def settle_spectral_norms(module: nn.Module) -> None:
    """After new values, a spectral norm in eval mode would keep the old singular vectors."""
    for steps in getattr(module, "parametrizations", {}).values():
        if any(isinstance(step, parametrizations._SpectralNorm) for step in steps):
            was_training = steps.training
            for _ in range(_POWER_ITERATIONS):
                steps.train()()
            steps.train(was_training)


class RNNBase(RNNInterface):
    __jit_unused_properties__ = [  # noqa: RUF012
        *RNNInterface.__jit_unused_properties__,
        "all_weights",
        "_flat_weights",
    ]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        window: int = 1,
        zoneout: float = 0.0,
        carry_history: bool | None = None,
    ) -> None:
        super().__init__()
        check_sizes(input_size=input_size, hidden_size=hidden_size)
        check_sizes(num_layers=num_layers, window=window)
        warn_unless_flags(bias=bias, batch_first=batch_first, bidirectional=bidirectional)
        check_probabilities(dropout=dropout, zoneout=zoneout)
        if not 0 <= proj_size < hidden_size:
            raise ValueError(f"proj_size must be in [0, {hidden_size}), got {proj_size}")
        if isinstance(carry_history, str):
            raise TypeError(f"carry_history must be True, False or None, got {carry_history!r}")
        if carry_history and bidirectional:
            raise ValueError("carry_history=True needs bidirectional=False, got True")
        if proj_size:
            check_sizes(proj_size=proj_size)
        if dropout > 0 and num_layers == 1:
            warn(
                f"dropout acts between layers, so dropout={dropout} does nothing with num_layers=1"
            )
        self.input_size = int(input_size)
        self.hidden_size = int(hidden_size)
        self.num_layers = int(num_layers)
        self.bias = bias
        self.batch_first = batch_first
        self.dropout = float(dropout)
        self.bidirectional = bidirectional
        self.proj_size = int(proj_size)
        self.window = int(window)
        self.zoneout = float(zoneout)
        self.carry_history = carry_history
        # It is a set so that DataParallel's shallow replicas share it.
        self._warned: set[str] = set()

        directions = ["", "_reverse"] if bidirectional else [""]
        self._all_weights: list[list[str]] = []
        for layer in range(num_layers):
            features = (proj_size or hidden_size) * len(directions) if layer else input_size
            shapes = extension.parameter_shapes(
                self._kind, window * features, hidden_size, self.proj_size, bool(bias)
            )
            for direction in directions:
                names = [f"{name}_l{layer}{direction}" for name, _ in shapes]
                for name, (_, shape) in zip(names, shapes, strict=True):
                    values = torch.empty(shape, device=device, dtype=dtype)
                    setattr(self, name, nn.Parameter(values))
                self._all_weights.append(names)
        self._flat_weights_names = [name for names in self._all_weights for name in names]
        self.reset_parameters()

    @property
    def all_weights(self) -> list[list[Tensor]]:
        return [[getattr(self, name) for name in names] for names in self._all_weights]

    @property
    def _flat_weights(self) -> list[Tensor]:
        return [hooks.parameter_of(self, name) for name in self._flat_weights_names]

    @_flat_weights.setter
    def _flat_weights(self, weights: list[Tensor]) -> None:
        """Meta-learning tools refresh this list, which here is never stale."""
        for name, weight in zip(self._flat_weights_names, weights, strict=True):
            if not parametrize.is_parametrized(self, name) and weight is not getattr(self, name):
                raise AttributeError(f"_flat_weights only lists the weights. Set {name} itself.")

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)
        with torch.no_grad():
            for name in self._flat_weights_names:
                if name in self._parameters:
                    self._shift_initial_values(name, getattr(self, name))
                elif (derived := getattr(self, name, None)) is not None:
                    values = torch.empty_like(derived).uniform_(-bound, bound)
                    self._shift_initial_values(name, values)
                    for source, start in sources_for(self, name, values):
                        source.copy_(start)
        settle_spectral_norms(self)

    def _shift_initial_values(self, name: str, values: Tensor) -> None:
        """Add, in place, whatever a weight starts with besides noise."""

    def _run(self, sequences: Sequences, state: StackState) -> list[Tensor]:
        if not is_scripting():
            self._refuse_unfit_tools()
        # The weights are looked up at each call: weight drop and parametrizations replace them.
        return self._run_in_engine(
            sequences, state, self._flat_weights, " ".join(self._all_weights[0])
        )

    def _refuse_unfit_tools(self) -> None:
        if "activation_post_process" in self._modules:
            hooks.refuse_static_int8(self._name_for_users())
        if self._backward_hooks or hooks.is_expanded(self._parameters.get("weight_ih_l0")):
            hooks.refuse_per_example_hooks(self, self._name_for_users())

    def _add_script_attributes(self) -> None:
        # TorchScript takes an attribute's type from here, and its value from the property.
        self.__dict__["_flat_weights"] = [torch.empty(0)]

    def __setattr__(self, name: str, value: Tensor | nn.Module | object) -> None:
        if name == "qconfig" and value is None:
            kind = self._name_for_users()
            advice = (
                f"To include it, name its class: quantize_dynamic(model, {{{kind}, nn.Linear}})."
            )
            if not type(self).__module__.startswith("torchqrnn_cpp."):
                advice = f"Torch would not keep what the subclass {type(self).__name__} adds to it."
            warn(f"Quantization leaves this {kind} as it is. {advice}")
        super().__setattr__(name, value)  # type: ignore[arg-type]
