"""The errors that a command shows as one line, without a traceback."""

import difflib
import importlib
import re
from collections.abc import Iterable
from types import ModuleType


class UserError(ValueError):
    """The user's input is wrong. The message names the cause and the key, file or row, and a command exits with 2."""


class RunError(RuntimeError):
    """A run cannot continue, for example because of a full disk or a non-finite loss. A command exits with 1."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a hint for an unknown `word`: the closest known word, or else the first few known words."""
    known = list(known)
    if close := difflib.get_close_matches(word, known, n=1):
        return f"did you mean {close[0]}?"
    return "known: " + ", ".join(known[:12]) + (", ..." if len(known) > 12 else "")


def import_extra(module: str, package: str, extra: str) -> ModuleType:
    """Import an optional dependency. If it is missing, the error says how to install that extra of `package`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        # The advice names the libraries themselves, because our packages are on no index and there may be no clone.
        if needs := _extra_requirements("trainkeel-common" if package == "common" else package, extra):
            advice = "run: pip install " + " ".join(f'"{need}"' for need in needs)
        else:
            folders = "" if package == "common" else "./packages/common "
            advice = f'in a clone of trainkeel, run: pip install {folders}"./packages/{package}[{extra}]"'
        raise UserError(f"{error.name} is not installed; for the extra {extra}, {advice}") from error


def _extra_requirements(distribution: str, extra: str) -> list[str]:
    """Return the requirements of an installed distribution's extra, with the core's own extras expanded."""
    from importlib import metadata

    try:
        lines = metadata.requires(distribution) or []
    except metadata.PackageNotFoundError:
        return []
    needs = []
    for need, _, marker in (line.partition(";") for line in lines):
        if re.search(rf"extra == ['\"]{re.escape(extra)}['\"]", marker):
            if core := re.match(r"trainkeel-common\[(.+)\]", need):
                needs += [each for name in core[1].split(",") for each in _extra_requirements("trainkeel-common", name)]
            else:
                needs.append(need.strip())
    return needs
