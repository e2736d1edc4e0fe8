"""A user's own code, named as `module:factory`."""

import importlib
import inspect
import re
import sys
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from trainkeel.errors import UserError


def is_factory(name: str) -> bool:
    """Whether `name` has the form `module:factory` and is not a path that exists."""
    return re.fullmatch(r"[^\W\d][\w.]*:[^\W\d][\w.]*", name) is not None and not Path(name).exists()


def call_factory(name: str, kwargs: Mapping[str, Any], key: str) -> Any:
    """Import `module:factory`, also from the current folder, and call it. Errors name the config `key`."""
    module, _, attribute = name.partition(":")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # It stays, so that spawned workers find the module too.
    try:
        factory = reduce(getattr, attribute.split("."), importlib.import_module(module))
    except (ModuleNotFoundError, AttributeError) as error:
        raise UserError(f"{key}={name}: {error}") from error
    if not callable(factory):
        raise UserError(f"{key}={name}: {attribute} is not a function or a class")
    try:
        inspect.signature(factory).bind(**kwargs)
    except TypeError as error:
        raise UserError(f"{key}={name}: {error}") from error
    return factory(**kwargs)
