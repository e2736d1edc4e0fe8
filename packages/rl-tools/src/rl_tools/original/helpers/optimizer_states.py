"""Saving and loading every optimizer that an object holds."""

from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from torch import nn
from torch.optim import Optimizer

States = dict[str, dict[str, Any]]


def recursively_collect_optim_state_dict(
    obj: object, path: str = "", optimizers_state_dicts: States | None = None, visited: set[int] | None = None
) -> States:
    """Collect the state of every optimizer that an object holds.

    Args:
        obj: The object. Its attributes, child modules, lists, tuples and dicts are searched.
        path: A prefix for the paths.
        optimizers_state_dicts: A dict to add the states to, instead of a new one.
        visited: The ids of objects to skip. The ids of the objects that are searched are added to it.

    Returns:
        Each optimizer's `state_dict` under its dotted path, such as `optimizers.0`.
    """
    found = {} if optimizers_state_dicts is None else optimizers_state_dicts
    visited = set() if visited is None else visited
    if id(obj) not in visited:
        visited.add(id(obj))
        for name, member in _members(obj):
            at = f"{path}.{name}" if path else name
            if isinstance(member, Optimizer):
                found[at] = member.state_dict()
            elif isinstance(member, dict | list | tuple) or hasattr(member, "__dict__"):
                recursively_collect_optim_state_dict(member, at, found, visited)
    return found


def recursively_load_optim_state_dict(obj: object, optimizers_state_dicts: Mapping[str, dict[str, Any]]) -> None:
    """Load states into the optimizers that an object holds.

    Args:
        obj: The object.
        optimizers_state_dicts: A result of `recursively_collect_optim_state_dict`.

    Raises:
        AttributeError: If a path leads to no optimizer. Nothing is loaded then.
    """
    pairs = []
    for path, state in optimizers_state_dicts.items():
        if (optimizer := _optimizer_at(obj, path)) is None:
            raise AttributeError(f"{type(obj).__name__} has no optimizer at {path}")
        pairs.append((optimizer, state))
    for optimizer, state in pairs:
        optimizer.load_state_dict(state)


def _members(obj: object) -> Iterator[tuple[str, object]]:
    """Yield the name and value of each item and attribute of an object."""
    if isinstance(obj, ModuleType | type):  # These lead to everything in the process.
        return
    if isinstance(obj, dict | list | tuple):
        yield from ((str(key), item) for key, item in (obj.items() if isinstance(obj, dict) else enumerate(obj)))
    for name, member in getattr(obj, "__dict__", {}).items():
        if isinstance(obj, nn.Module) and name == "_modules":
            yield from member.items()
        else:
            yield name, member


def _optimizer_at(obj: object, path: str) -> Optimizer | None:
    # The path is matched by prefix and not split, because a dict's key may contain a dot.
    for name, member in _members(obj):
        if name == path and isinstance(member, Optimizer):
            return member
        if path.startswith(f"{name}.") and (found := _optimizer_at(member, path[len(name) + 1 :])) is not None:
            return found
    return None
