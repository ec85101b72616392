"""The base of this package's modules."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.modules.module import _IncompatibleKeys


class Module(nn.Module):
    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> _IncompatibleKeys:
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

    def _chosen_options(self, defaults: Mapping[str, object]) -> str:
        chosen = [name for name, default in defaults.items() if getattr(self, name) != default]
        return "".join(f", {name}={getattr(self, name)}" for name in chosen)
