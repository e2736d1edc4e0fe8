"""Imports a user's own code, which is named as `module:factory`."""

import importlib
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from trainkeel.errors import UserError

PYTHON_OBJECT = "<python object>"  # What a saved config names in place of an object that a caller passed.


def is_factory(name: str) -> bool:
    """Return whether `name` has the form `module:factory` and is not a path that exists."""
    return re.fullmatch(r"[^\W\d][\w.]*:[^\W\d][\w.]*", name) is not None and not Path(name).exists()


def search_current_folder() -> None:
    """Add the current folder to the import path for good, so that spawned workers also find the user's modules."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)


def find_factory(name: str, key: str) -> Callable[..., Any]:
    """Import `module:factory`, also from the current folder. Errors name the config `key`."""
    module, _, attribute = name.partition(":")
    search_current_folder()
    try:
        factory = reduce(getattr, attribute.split("."), importlib.import_module(module))
    except (ModuleNotFoundError, AttributeError) as error:
        raise UserError(f"{key}={name}: {error}") from error
    if not callable(factory):
        raise UserError(f"{key}={name}: {attribute} is not a function or a class")
    return factory


def call_factory(name: str, kwargs: Mapping[str, Any], key: str, *args: Any) -> Any:
    """Import `module:factory` and call it. Arguments that do not fit its signature are a `UserError`."""
    factory = find_factory(name, key)
    try:
        inspect.signature(factory).bind(*args, **kwargs)
    except TypeError as error:
        raise UserError(f"{key}={name}: {error}") from error
    return factory(*args, **kwargs)
