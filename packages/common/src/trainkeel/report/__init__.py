"""One self-contained HTML page about a run, or about a sweep."""

from trainkeel.report.page import write_report

__all__ = ["write_report"]
