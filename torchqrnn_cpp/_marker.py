"""Tells checkpoints of QuasiLSTM and QuasiGRU from those of other layers with the same shapes.

They hold one more entry, as the module's extra state. csrc/io/kind_marker.h has its twin.
"""

from typing import Any

import torch
from torch import Tensor

from ._rnn_interface import RNNInterface

MARKER = "_extra_state"

#: By the count of zeros in the marker. A value would not survive an average of checkpoints.
_OWNERS = {1: "QuasiLSTM", 2: "QuasiGRU"}


def owner_of(state_dict: dict[str, Any], prefix: str) -> str | None:
    marker = state_dict.get(prefix + MARKER)
    is_marker = isinstance(marker, Tensor) and marker.dim() == 1
    return _OWNERS.get(len(state_dict[prefix + MARKER])) if is_marker else None


class Marked(RNNInterface):
    def get_extra_state(self) -> Tensor:
        return torch.zeros(1 if self.mode == "LSTM" else 2, dtype=torch.float32, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        """The marker was checked before anything was copied."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Weight drop, parametrizations and quantization store a weight under a longer name.
        has_weights = any(
            key.startswith(prefix) and "weight_ih_l0" in key[len(prefix) :] for key in state_dict
        )
        has_other_state = type(self).get_extra_state is not Marked.get_extra_state
        if has_weights and prefix + MARKER not in state_dict:
            raise RuntimeError(
                f"The checkpoint has no '{prefix}{MARKER}', so it holds the weights of an LSTM, "
                f"a GRU or a DropInLSTM. They cannot be converted: a {self._name_for_users()} must "
                "be retrained. Leave those keys out to load the rest."
            )
        owner = owner_of(state_dict, prefix)
        if has_weights and owner != self._name_for_users() and not has_other_state:
            raise RuntimeError(
                f"The checkpoint holds a {owner or 'layer of another kind'}, "
                f"and this is a {self._name_for_users()}."
            )
        super()._load_from_state_dict(state_dict, prefix, *rest)
