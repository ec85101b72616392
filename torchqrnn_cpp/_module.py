"""The base of this package's modules."""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

if TYPE_CHECKING:
    from torch.nn.modules.module import _IncompatibleKeys


class Module(nn.Module):
    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> "_IncompatibleKeys":
        """As `nn.Module`'s, but a refused checkpoint leaves the module as it was."""
        # Torch copies whatever fits before it reports what does not.
        current = self.state_dict(keep_vars=assign)
        backup = current if assign else copy.deepcopy(current)
        try:
            keys: _IncompatibleKeys = super().load_state_dict(state_dict, strict, assign)
        except Exception:
            super().load_state_dict(backup, strict=False, assign=assign)
            raise
        return keys

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Inside another model too, one wrong shape keeps all of this module as it was."""
        own = {prefix + name: parameter for name, parameter in self.named_parameters()}
        fits = {
            name: getattr(state_dict[name], "shape", None) == parameter.shape
            for name, parameter in own.items()
            if name in state_dict and not nn.parameter.is_lazy(parameter)
        }
        may_adapt = any(module._load_state_dict_pre_hooks for module in self.modules())
        if not all(fits.values()) and not may_adapt:
            # This is torch's own copy of the dict, and it goes on to name the wrong shapes.
            state_dict.update({name: own[name] for name in fits if fits[name]})
            errors = rest[-1]
            errors.append(f"{prefix[:-1] or type(self).__name__} is left as it was:")
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _chosen_options(self, defaults: Mapping[str, object]) -> str:
        chosen = [name for name, default in defaults.items() if getattr(self, name) != default]
        return "".join(f", {name}={getattr(self, name)}" for name in chosen)
