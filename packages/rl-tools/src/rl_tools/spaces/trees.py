"""Walking nested Gymnasium spaces, and describing them in JSON."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from trainkeel.errors import UserError

Route = tuple[str | int, ...]  # The keys and indices that lead to a leaf.
SUPPORTED = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def leaves(space: Space[Any], route: Route = ()) -> Iterator[tuple[Route, Space[Any]]]:
    """Yield the route to each leaf of a space, and the leaf."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from leaves(child, (*route, key))
    else:
        yield route, space


def pick(value: Any, route: Route, what: str) -> Any:
    """Return one leaf of a nested value. `what` names the value in the error for a missing leaf."""
    try:
        for key in route:
            value = value[key]
    except (KeyError, IndexError, TypeError):
        raise UserError(f"{what} lacks {'/'.join(map(str, route))}") from None
    return value


def pick_numbers(value: Any, route: Route, what: str) -> NDArray[Any]:
    """Return one leaf of a nested value as an array of numbers."""
    leaf = pick(value, route, what)
    with suppress(ValueError):  # NumPy refuses parts of unequal shapes, such as a pair of an array and a dict.
        array = np.asarray(leaf.detach().cpu() if hasattr(leaf, "detach") else leaf)
        if array.dtype.kind in "biuf":
            return array
    raise UserError(f"{' '.join([what, '/'.join(map(str, route))]).strip()} is {str(leaf)[:40]!r}, not numbers")


def assemble(space: Space[Any], values: Iterator[Any]) -> Any:
    """Build a value of the space from the values of its leaves, in the order of `leaves`."""
    if isinstance(space, spaces.Dict):
        return {key: assemble(child, values) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(child, values) for child in space.spaces)
    return next(values)


def choices(space: Space[Any]) -> tuple[list[int], list[int]]:
    """Return the number of classes and the first value of each entry of a discrete space."""
    if isinstance(space, spaces.MultiBinary):
        count = int(np.prod(space.shape))
        return [2] * count, [0] * count
    assert isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(sizes).tolist(), np.ravel(space.start).tolist()


def describe_space(space: Space[Any]) -> dict[str, Any]:
    """Return a description of the space that JSON can store and `build_space` can read."""

    def bound(x: Any) -> Any:
        """Return one number if all entries are equal. JSON has no infinity, so such bounds become text."""
        x = x.flat[0] if x.size and (x == x.flat[0]).all() else x
        return x.tolist() if np.isfinite(x).all() else np.asarray(x, np.float64).astype(str).tolist()

    if isinstance(space, spaces.Dict):
        return {"dict": [[key, describe_space(child)] for key, child in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"tuple": [describe_space(child) for child in space.spaces]}
    if isinstance(space, spaces.Box):
        bounds = {"low": bound(space.low), "high": bound(space.high)}
        return {"shape": list(space.shape), "dtype": str(space.dtype), **bounds}
    if isinstance(space, spaces.Discrete):
        return {"n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
    if isinstance(space, spaces.MultiBinary):
        return {"binary": np.asarray(space.n).tolist()}
    return {"other": type(space).__name__}


def build_space(description: Mapping[str, Any]) -> Space[Any]:
    """Return the space that `describe_space` described. A mapping of descriptions gives a `Dict` with sorted keys."""
    try:
        return _build(description)
    except (AssertionError, AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise UserError(f"not the description of a space ({type(error).__name__}: {error})") from error


def _build(description: Mapping[str, Any]) -> Space[Any]:
    if description and all(isinstance(child, Mapping) for child in description.values()):
        return spaces.Dict({key: _build(description[key]) for key in sorted(description)})
    if "dict" in description:
        return spaces.Dict([(key, _build(child)) for key, child in description["dict"]])
    if "tuple" in description:
        return spaces.Tuple([_build(child) for child in description["tuple"]])
    if "n" in description:
        return spaces.Discrete(description["n"], start=description.get("start", 0))
    if "nvec" in description:
        return spaces.MultiDiscrete(description["nvec"], start=description.get("start"))
    if "binary" in description:
        return spaces.MultiBinary(description["binary"])
    if "other" in description:
        return Space()
    dtype = np.dtype(description.get("dtype", "float32"))
    low, high = (np.full(description["shape"], np.array(description[end], dtype)) for end in ("low", "high"))
    return spaces.Box(low, high, dtype=dtype.type)
