"""Progress bars in a notebook's cell. They are plain HTML, so they need no widgets."""

import uuid
from contextvars import ContextVar
from html import escape

from trainkeel.notebook.kernel import notebook_shell

_outermost: ContextVar["CellBar | None"] = ContextVar("bar", default=None)


class CellBar:
    """A bar that is updated in place.

    A bar that starts while another is open, as in an evaluation, is drawn below that one and is removed when it stops.
    A long run therefore leaves one output in its cell.
    """

    def __init__(self, title: str, total: int) -> None:
        self.title, self.total = title, total
        self._lines: dict[CellBar, tuple[int, str]] = {}  # The count and the text of each bar in this one's output.
        self._display_id: str | None = None
        self._owner = self
        self._cell = notebook_shell().execution_count

    def start(self) -> None:
        outer = _outermost.get()
        if outer is not None and outer._cell == self._cell:  # A traceback can keep an earlier cell's bar open.
            self._owner = outer
        _outermost.set(self._owner)

    def update(self, done: int, text: str) -> None:
        self._owner._lines[self] = done, text
        self._owner._draw()

    def stop(self) -> None:
        if _outermost.get() is self:
            _outermost.set(None)
        elif self._owner is not self and self in self._owner._lines:
            del self._owner._lines[self]
            self._owner._draw()

    def _draw(self) -> None:
        html, plain = [], []
        for bar, (done, text) in self._lines.items():
            element = f'<progress value="{done}" max="{bar.total}"></progress>'
            html.append(f'<div class="tex2jax_ignore">{escape(bar.title)} {element} {escape(text)}</div>')
            plain.append(f"{bar.title} {text}")
        is_drawn = self._display_id is not None
        self._display_id = self._display_id or uuid.uuid4().hex
        data = {"text/html": "".join(html), "text/plain": "\n".join(plain)}
        notebook_shell().display_pub.publish(data, transient={"display_id": self._display_id}, update=is_drawn)
