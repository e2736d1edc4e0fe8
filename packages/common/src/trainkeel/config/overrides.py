"""Helpers for the `config` and `overrides` arguments that every package's commands take."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from trainkeel.config.run_keys import HasRun
from trainkeel.config.schema import flatten
from trainkeel.errors import UserError
from trainkeel.io.atomic import PathLike, refuse_url
from trainkeel.io.hub import hub_id

Source = PathLike | Mapping[str, Any] | HasRun  # A YAML file, its values, or a config.
Sources = Source | Sequence[Source]
Overrides = Sequence[str] | Mapping[str, Any]
T = TypeVar("T")


def as_list(config: Sources) -> list[Any]:
    """Return one config source, or several, as a list."""
    return [config] if isinstance(config, str) or not isinstance(config, Sequence) else list(config)


def named_keys(overrides: Overrides) -> set[str]:
    """Return the dotted keys that the overrides set."""
    items = flatten(overrides) if isinstance(overrides, Mapping) else overrides
    return {item.partition("=")[0].strip() for item in items}


def refuse_idle(keys: Iterable[str], idle: Iterable[str], why: str) -> None:
    """Refuse a key that is one of the `idle` keys or lies in an `idle` section. `why` follows "has no effect"."""
    starts = tuple(f"{key}." for key in idle)
    if found := sorted(key for key in keys if f"{key}.".startswith(starts)):
        raise UserError(f"{found[0]} has no effect {why}")


def absolute_paths(config: T, keys: Mapping[str, Sequence[str]]) -> T:
    """Make the paths at these keys of these sections absolute, so that later commands find them from any folder."""

    def absolute(section: Any, names: Sequence[str]) -> Any:
        paths = {name: getattr(section, name) for name in names if hasattr(section, name)}
        paths = {name: os.path.expanduser(path) for name, path in paths.items() if path}  # noqa: PTH111
        paths = {name: path for name, path in paths.items() if name != "init_from" or not hub_id(path)}
        local = {name: os.path.abspath(refuse_url(p)) for name, p in paths.items() if _is_local(p)}  # noqa: PTH100
        return dataclasses.replace(section, **local)

    whole: Any = config
    changes = {name: absolute(getattr(whole, name), keys[name]) for name in keys if hasattr(whole, name)}
    replaced: T = dataclasses.replace(whole, **changes)
    return replaced


def _is_local(source: str) -> bool:
    """Return whether `source` is a path, perhaps into a zip or with a pattern, and not a data set or a factory."""
    if source.partition(":")[0] in ("sample", "fashion-mnist"):
        return False
    return Path(source).exists() or "/" in source or source.endswith((".tar", ".parquet"))
