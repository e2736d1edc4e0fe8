"""A user's own way to fill in what layers hid."""

import inspect
from collections.abc import Callable
from pathlib import Path

import numpy as np

from trainkeel.errors import UserError
from trainkeel.factories import call_factory, find_factory, is_factory
from trainkeel.files import sha256

Inpainter = Callable[[np.ndarray, np.ndarray], np.ndarray]  # From uint8 [H, W, 3] and bool [H, W] to uint8 [H, W, 3].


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
    file = Path(getattr(inspect.getmodule(code), "__file__", None) or "")  # A notebook has none.
    return [given if isinstance(given, str) else code_name(code), sha256(file) if file.is_file() else ""]


def make_inpainter(given: str | Inpainter) -> Inpainter:
    """Call the factory, if one is named, and return an inpainter whose every result is checked."""
    inpaint = call_factory(given, {}, "--inpainter") if isinstance(given, str) else given
    if not callable(inpaint):
        raise UserError(f"--inpainter {given} must return a function of an image and a mask, not {inpaint!r:.40}")

    def checked(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
        filled = np.asarray(inpaint(image, mask))
        if filled.dtype != np.uint8 or filled.shape != image.shape:
            found = f"{filled.dtype} {list(filled.shape)}"
            raise UserError(f"the inpainter must return uint8 pixels {list(image.shape)}, not {found}")
        return filled

    return checked
