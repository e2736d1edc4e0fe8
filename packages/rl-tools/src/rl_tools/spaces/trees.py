"""Nested Gymnasium spaces: their leaves, and their description as plain values."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from trainkeel.errors import UserError

Route = tuple[str | int, ...]  # The keys and indices that lead to a leaf.
SUPPORTED = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def leaves(space: Space[Any], route: Route = ()) -> Iterator[tuple[Route, Space[Any]]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from leaves(child, (*route, key))
    else:
        yield route, space


def assemble(space: Space[Any], values: Iterator[Any]) -> Any:
    """A value of the space, from those of its leaves in order."""
    if isinstance(space, spaces.Dict):
        return {key: assemble(child, values) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(child, values) for child in space.spaces)
    return next(values)


def choices(space: Space[Any]) -> tuple[list[int], list[int]]:
    """The number of classes and the first value of each entry of a space that is no Box."""
    if isinstance(space, spaces.MultiBinary):
        count = int(np.prod(space.shape))
        return [2] * count, [0] * count
    assert isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(sizes).tolist(), np.ravel(space.start).tolist()


def describe_space(space: Space[Any]) -> dict[str, Any]:
    """Plain values that `build_space` takes back."""

    def bound(x: Any) -> Any:
        x = x.flat[0] if x.size and (x == x.flat[0]).all() else x
        return (
            x.tolist() if np.isfinite(x).all() else np.asarray(x, np.float64).astype(str).tolist()
        )  # JSON has no inf.

    if isinstance(space, spaces.Dict):
        return {"dict": [[key, describe_space(child)] for key, child in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"tuple": [describe_space(child) for child in space.spaces]}
    if isinstance(space, spaces.Box):
        return {
            "shape": list(space.shape),
            "dtype": str(space.dtype),
            "low": bound(space.low),
            "high": bound(space.high),
        }
    if isinstance(space, spaces.Discrete):
        return {"n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
    if isinstance(space, spaces.MultiBinary):
        return {"binary": np.asarray(space.n).tolist()}
    return {"other": type(space).__name__}


def build_space(about: Mapping[str, Any]) -> Space[Any]:
    """The space that `describe_space` described. A mapping of names to descriptions is a `Dict` with sorted keys."""
    try:
        return _build(about)
    except (AssertionError, AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise UserError(f"not the description of a space ({type(error).__name__}: {error})") from error


def _build(about: Mapping[str, Any]) -> Space[Any]:
    if about and all(isinstance(child, Mapping) for child in about.values()):
        return spaces.Dict({key: _build(about[key]) for key in sorted(about)})
    if "dict" in about:
        return spaces.Dict([(key, _build(child)) for key, child in about["dict"]])
    if "tuple" in about:
        return spaces.Tuple([_build(child) for child in about["tuple"]])
    if "n" in about:
        return spaces.Discrete(about["n"], start=about.get("start", 0))
    if "nvec" in about:
        return spaces.MultiDiscrete(about["nvec"], start=about.get("start"))
    if "binary" in about:
        return spaces.MultiBinary(about["binary"])
    if "other" in about:
        return Space()
    dtype = np.dtype(about.get("dtype", "float32"))
    low, high = (np.broadcast_to(np.array(about[end], dtype), about["shape"]).copy() for end in ("low", "high"))
    return spaces.Box(low, high, dtype=dtype.type)
