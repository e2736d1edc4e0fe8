"""Shows a command's results in a notebook as a table, with a picture where there is one."""

import base64
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from html import escape
from typing import Any

from trainkeel.notebook.kernel import notebook_shell

MAX_ITEMS = 20  # A longer list is cut, and says so.
MAX_RECORDS = 100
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
    rows = (_cell("th", escape(name)) + _cell("td", _content(value)) for name, value in _leaves(results))
    return image + _table(rows)


def _table(rows: Iterable[str]) -> str:
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table class="tex2jax_ignore">{body}</table>'  # The class keeps $ from starting a formula.


def _cell(tag: str, html: str) -> str:
    return f'<{tag} style="text-align:left">{html}</{tag}>'


def _leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value that is no mapping, with its dotted name."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _content(value: Any) -> str:
    """Return a value as HTML. A list of mappings, such as a sweep's trials, gets a table of its own."""
    if isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value):
        return _records(value)
    return escape(_text(value))


def _records(records: Sequence[Mapping[str, Any]]) -> str:
    shown = [dict(_leaves(record)) for record in records[:MAX_RECORDS]]
    columns = dict.fromkeys(name for record in shown for name in record)
    rows = ["".join(_cell("th", escape(name)) for name in columns)]
    for record in shown:
        texts = ("" if record.get(name) is None else _text(record[name]) for name in columns)
        rows.append("".join(_cell("td", escape(text)) for text in texts))
    return _table(rows) + (f"and {len(records) - len(shown):,} more" if len(shown) < len(records) else "")


def _text(value: Any) -> str:
    """Return a value in short. An array is described by its type and shape."""
    if isinstance(value, float):
        return f"{value:.5g}"
    if getattr(value, "shape", ()):
        return f"{getattr(value, 'dtype', type(value).__name__)} {list(value.shape)}"
    if isinstance(value, list | tuple):
        rest = [f"and {len(value) - MAX_ITEMS:,} more"] if len(value) > MAX_ITEMS else []
        return f"[{', '.join([*map(_text, value[:MAX_ITEMS]), *rest])}]"
    return str(value)
