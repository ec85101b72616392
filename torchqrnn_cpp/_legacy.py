"""Brings what older versions stored up to date.

The attributes that old pickles lack are not here, since their classes have defaults for them.
"""

from typing import Any

from torch import nn


def take_quasi_marker(layer: nn.Module, state_dict: dict[str, Any], prefix: str) -> bool:
    """Whether the entries under `prefix` have format 3's mark of a QuasiLSTM or a QuasiGRU.

    The mark is a vector of zeros named `_extra_state`, and is removed. A subclass's own
    `get_extra_state` writes under that name too, so then the entry stays.
    """
    is_marked = prefix + "_extra_state" in state_dict
    if is_marked and type(layer).get_extra_state is nn.Module.get_extra_state:
        del state_dict[prefix + "_extra_state"]
    return is_marked


def forget_guessed_layout(state: dict[str, Any]) -> None:
    """A DataParallel with these two attributes may hold a `batch_first` that it only guessed."""
    was_told = state.pop("_was_told_batch_first", False)
    if state.pop("_argument_names", None) is not None and not was_told:
        state["batch_first"] = None


def take_packed_linear(state_dict: dict[str, Any], prefix: str) -> tuple[Any, Any] | None:
    """Remove the entries of torch's quantized Linear, and return its weight and bias.

    Up to format 3, int8 weights were stored so.
    """
    for unused in ("scale", "zero_point", "_packed_params.dtype"):
        state_dict.pop(prefix + unused, None)
    packed: tuple[Any, Any] | None = state_dict.pop(prefix + "_packed_params._packed_params", None)
    return packed
