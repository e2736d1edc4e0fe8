"""Imports a user's own code, which is named as `module:factory`."""

import importlib
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import reduce
from pathlib import Path
from typing import Any

from trainkeel.errors import UserError
from trainkeel.scopes import until_call_ends

PYTHON_OBJECT = "<python object>"  # What a saved config names in place of an object that a caller passed.


def is_factory(name: str) -> bool:
    """Return whether `name` has the form `module:factory` and is not a path that exists."""
    return re.fullmatch(r"[^\W\d][\w.]*:[^\W\d][\w.]*", name) is not None and not Path(name).exists()


def search_current_folder() -> None:
    """Add the current folder to the import path until the command ends, so that its workers find the modules too.

    Outside a command it stays there, since the objects that the caller gets may import more or go to workers later.
    """
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
        removal = ExitStack()
        removal.callback(_stop_searching, here)
        until_call_ends(removal)


def _stop_searching(folder: str) -> None:
    if folder in sys.path:
        sys.path.remove(folder)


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
