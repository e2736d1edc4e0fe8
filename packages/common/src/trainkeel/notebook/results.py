"""Shows a command's results in a notebook as a table, with a picture where there is one."""

import base64
import reprlib
from collections.abc import Callable, Iterator, Mapping
from html import escape
from typing import Any

from trainkeel.notebook.kernel import notebook_shell

Picture = Callable[[Mapping[str, Any]], bytes | None]


def as_table(results: dict[str, Any], picture: Picture | None = None) -> dict[str, Any]:
    """Have a notebook display this dict as a table, and return the same dict.

    A subclass with `_repr_html_` would break programs that need a plain dict, as `yaml.safe_dump`, OmegaConf and
    `torch.load` do. So IPython is given a printer for this one object. The printer does not keep the object alive.

    Args:
        results: What a command is about to return.
        picture: Takes the results when they are displayed, and returns a PNG file to show above the table, or None.
    """
    if (shell := notebook_shell()) is None:
        return results
    formatter, keys = shell.display_formatter.formatters["text/html"], set(results)

    def printer(value: object) -> Any:
        if type(value) is dict and value.keys() >= keys:
            return _html(value, picture(value) if picture else None)
        # The results are gone, and another object has their address.
        del formatter.singleton_printers[id(value)]
        return formatter(value)

    formatter.singleton_printers[id(results)] = printer
    return results


def _html(results: Mapping[str, Any], png: bytes | None) -> str:
    image = ""
    if png is not None:
        style = "image-rendering:pixelated;min-width:min(100%,480px);max-width:100%"
        image = f'<img alt="samples" style="{style}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
    left = 'style="text-align:left"'
    rows = (f"<tr><th {left}>{escape(name)}</th><td {left}>{escape(text)}</td></tr>" for name, text in _rows(results))
    return f'{image}<table class="tex2jax_ignore">{"".join(rows)}</table>'  # The class keeps $ from starting a formula.


def _rows(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted name and the text of each value. An array is described by its type and shape."""
    for key, value in values.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from _rows(value, f"{name}.")
        elif isinstance(value, float):
            yield name, f"{value:.5g}"
        elif getattr(value, "shape", ()):
            yield name, f"{getattr(value, 'dtype', type(value).__name__)} {list(value.shape)}"
        else:
            yield name, reprlib.repr(value) if isinstance(value, list | tuple) else str(value)
