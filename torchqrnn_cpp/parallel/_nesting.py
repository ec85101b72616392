"""The containers in a model's arguments and results."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree

Rebuild = Callable[[Sequence[Any]], Any]


def entries_of(value: Any) -> tuple[dict[str, Any], Rebuild] | None:
    """A container's entries by key, and how to make one like it from others."""
    if not _pytree.tree_is_leaf(value) and not isinstance(value, PackedSequence):
        paths, structure = _pytree.tree_flatten_with_path(value, lambda inner: inner is not value)
        return {str(path[0]): entry for path, entry in paths}, structure.unflatten
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
        return {
            f".{name}": entry for name, entry in fields.items()
        }, lambda new: dataclasses.replace(value, **dict(zip(fields, new, strict=True)))
    return None


def has_an_entry_per_sequence(lists: Sequence[Any], sizes: list[int]) -> bool:
    return all(type(own) in (list, tuple) for own in lists) and list(map(len, lists)) == sizes


def zip_results(
    visit: Callable[[str, Sequence[Any], Any], Any],
    is_leaf: Callable[[str, Sequence[Any]], bool],
    results: Sequence[Any],
    stated: Any = None,
    name: str = "result",
) -> Any:
    """Descend the structure that `results` share, and rebuild it from what `visit` returns.

    `visit` gets a part's name, that part of each result, and that part of `output_dims`.
    """
    containers = [] if is_leaf(name, results) else list(filter(None, map(entries_of, results)))
    keys = [list(entries) for entries, _ in containers]
    if not keys or keys.count(keys[0]) < len(results):
        return visit(name, results, stated)
    parts = [
        zip_results(visit, is_leaf, [own[key] for own, _ in containers], dim, name + key)
        for key, dim in zip(keys[0], _dims_of_entries(stated, keys[0], name), strict=True)
    ]
    return containers[0][1](parts)


def _dims_of_entries(stated: Any, keys: list[str], name: str) -> list[Any]:
    if stated is None or isinstance(stated, int):
        return [stated] * len(keys)
    entries, _ = entries_of(stated) or ({}, None)
    if entries.keys() == set(keys):
        return [entries[key] for key in keys]
    if isinstance(stated, (list, tuple)) and len(stated) == len(keys):
        return list(stated)
    raise ValueError(f"output_dims must have the structure of {name}, with {keys}, got {stated}")
