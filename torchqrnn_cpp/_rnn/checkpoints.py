"""Refuses a checkpoint of another kind of layer, also where some of its weights would fit.

`DropInLSTM(stages=2)` has the names and shapes of a `QuasiLSTM`, and computes something else. The
two differ in the version that torch writes into a state dict's metadata. csrc/io/checkpoint.cpp has
the same rules.
"""

import re
from typing import Any

from torch import Tensor, nn

from .._legacy import take_quasi_marker

#: The `_version` of QuasiLSTM and QuasiGRU. Torch's default, which DropInLSTM keeps, is 1.
QUASI_VERSION = 2


def check_kind(layer: Any, state_dict: dict[str, Any], prefix: str, version: int | None) -> None:
    """Raise if the entries under `prefix` are another kind of layer's, and drop any marker.

    `version` is None for a dict without metadata.
    """
    name = layer._name_for_users()
    # Weight drop, parametrizations and quantization store a weight under a longer name.
    entries = {
        key.removeprefix(prefix): value
        for key, value in state_dict.items()
        if key.startswith(prefix) and re.search("_(ih|hh|hr)_l", key[len(prefix) :])
    }
    for key, value in entries.items():
        if _is_torchs_weight_hh(key, value, layer.hidden_size):
            raise RuntimeError(
                f"The checkpoint holds an LSTM's or a GRU's weights ('{prefix}{key}'). They cannot "
                f"be converted: a {name} must be retrained. Leave those keys out to load the rest."
            )

    is_marked = take_quasi_marker(layer, state_dict, prefix)
    has_own_state = type(layer).get_extra_state is not nn.Module.get_extra_state
    # A version that equals the layer's own is no evidence: a subclass may have set it.
    other_version = None if version == layer._version else version
    if name != "DropInLSTM":
        if entries and other_version == 1 and not is_marked:
            raise RuntimeError(
                f"The checkpoint's metadata says that '{prefix}{next(iter(entries))}' is not from "
                f"a {name}. An LSTM's or a DropInLSTM's weights cannot be converted, so the layer "
                f"must be retrained. If they are from a scripted or exported {name}, load "
                "dict(state_dict), which has no metadata."
            )
    elif entries and (other_version == QUASI_VERSION or (is_marked and not has_own_state)):
        raise RuntimeError(
            "The checkpoint holds a QuasiLSTM or a QuasiGRU, and this is a DropInLSTM."
        )


def _is_torchs_weight_hh(name: str, value: object, hidden_size: int) -> bool:
    """Whether this is nn.GRU's or nn.LSTM's weight_hh, which has 3H or 4H rows. Ours has fewer."""
    if "weight_hh_l" not in name or not isinstance(value, Tensor) or value.dim() != 2:
        return False
    # An int8 weight's coefficients have three rows, as a GRU of one unit has.
    if name.endswith(".coefficients"):
        return False
    rows, columns = value.shape
    # A checkpoint of another hidden size is told by its aspect ratio. That only holds for the
    # weight itself: under a longer name, weight norm or LoRA may store a tall, thin factor.
    is_whole = name == "weight_hh_l0"
    return rows in (3 * hidden_size, 4 * hidden_size) or (is_whole and rows >= 3 * columns)
