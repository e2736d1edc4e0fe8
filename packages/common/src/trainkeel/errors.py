"""The errors that a command shows as one line, without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class UserError(ValueError):
    """Bad input. The message names the cause and the key, file or row; a command exits with 2."""


class RunError(RuntimeError):
    """A run cannot go on, say for a full disk or a non-finite loss; a command exits with 1."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about the unknown `word`: the nearest known one, or else the first few."""
    known = list(known)
    if close := difflib.get_close_matches(word, known, n=1):
        return f"did you mean {close[0]}?"
    return "known: " + ", ".join(known[:12]) + (", ..." if len(known) > 12 else "")


def import_extra(module: str, package: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra of the folder `packages/<package>` brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        folders = "" if package == "common" else "./packages/common "
        command = f"pip install {folders}'./packages/{package}[{extra}]'"
        raise UserError(f"{error.name} is not installed; in a clone of trainkeel, run: {command}") from error
