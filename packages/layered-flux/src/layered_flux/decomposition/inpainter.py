"""Load and identify a user's own inpainter, which fills in the parts that layers hid."""

import inspect
from pathlib import Path

from layered_flux.posters.filling.complete import Inpainter
from trainkeel.commands import call_factory, find_factory, is_factory
from trainkeel.errors import UserError
from trainkeel.io import sha256


def code_name(code: object) -> str:
    """Return `module:name` of a function, or of an object's class."""
    return f"{code.__module__}:{getattr(code, '__qualname__', type(code).__name__)}"


def inpainter_identity(given: str | Inpainter) -> list[str]:
    """Return the inpainter's name and a digest of the file that defines it, so that an edit renews the results."""
    if isinstance(given, str) and not is_factory(given):
        raise UserError(f"--inpainter {given}: expected module:factory")
    code = find_factory(given, "--inpainter") if isinstance(given, str) else given
    if not callable(code):
        raise UserError(f"inpainter: expected module:factory or a function of an image and a mask, got {given!r:.40}")
    file = Path(getattr(inspect.getmodule(code), "__file__", None) or "")  # Code in a notebook has no file.
    return [given if isinstance(given, str) else code_name(code), sha256(file) if file.is_file() else ""]


def make_inpainter(given: str | Inpainter) -> Inpainter:
    """Call the factory, if one is named, and return the inpainter."""
    inpainter: Inpainter = call_factory(given, {}, "--inpainter") if isinstance(given, str) else given
    if not callable(inpainter):
        raise UserError(f"--inpainter {given} must return a function of an image and a mask, not {inpainter!r:.40}")
    return inpainter
