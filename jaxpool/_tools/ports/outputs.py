"""Finding the arrays in what a function returns, and pairing JAX's with torch's."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Key:
    """One level of the way to an output: a position, a field's name or a mapping's key."""

    name: Any
    is_of_mapping: bool = dataclasses.field(default=False, compare=False)


Keys = tuple[Key, ...]


class UnpairedOutputsError(Exception):
    """The two functions return different keys, or different numbers of arrays."""


def output_name(path: Keys) -> str:
    return "output" + "".join(f"[{key.name!r}]" for key in path)


def flatten(result: Any) -> dict[Keys, Any]:
    """Everything in `result` other than containers and `None`."""
    if result is None:
        return {}
    children = _children(result)
    if children is None:
        return {(): result}
    return {(key, *path): leaf for key, part in children for path, leaf in flatten(part).items()}


def _children(value: Any) -> list[tuple[Key, Any]] | None:
    """`None` if `value` is no container."""
    if isinstance(value, Mapping):
        return [(Key(name, is_of_mapping=True), part) for name, part in value.items()]
    if isinstance(value, tuple | list):
        # Named tuples list their fields here, and so do results such as that of `torch.max`.
        names = getattr(value, "__match_args__", range(len(value)))
        return list(zip(map(Key, names), value, strict=True))
    if not jax.tree_util.all_leaves([value]):
        parts = jax.tree.leaves_with_path(value, is_leaf=lambda part: part is not value)
        return [(Key(getattr(key, "name", i)), part) for i, ((key,), part) in enumerate(parts)]
    if dataclasses.is_dataclass(value):
        return [(Key(f.name), getattr(value, f.name)) for f in dataclasses.fields(value)]
    return None


def in_torchs_order(ours: dict[Keys, Any], theirs: Sequence[Keys]) -> list[Any]:
    """JAX's output for each of torch's: by name if all names agree, else by key and position."""
    if ours.keys() == set(theirs):
        return [ours[path] for path in theirs]
    if len(ours) == len(theirs) == 1 and not (_keys(*ours) and _keys(*theirs)):
        return list(ours.values())
    if collections.Counter(map(_keys, ours)) != collections.Counter(map(_keys, theirs)):
        got, wanted = (", ".join(map(output_name, side)) or "nothing" for side in (ours, theirs))
        raise UnpairedOutputsError(
            f"JAX returns {got}, and torch {wanted}. Return the same from both: mappings pair by "
            "key, and tuples by position."
        )
    groups: dict[Keys, list[Any]] = {}
    for path, leaf in ours.items():
        groups.setdefault(_keys(path), []).append(leaf)
    pending: dict[Keys, Iterator[Any]] = {keys: iter(group) for keys, group in groups.items()}
    return [next(pending[_keys(path)]) for path in theirs]


def _keys(path: Keys) -> Keys:
    return tuple(key for key in path if key.is_of_mapping)
