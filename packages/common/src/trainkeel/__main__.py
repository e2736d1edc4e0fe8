"""The `trainkeel` command."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import trainkeel
from trainkeel.commands.cli import CommandLine


def _report(args: Namespace) -> Path:
    return trainkeel.write_report(args.runs, args.out, csv=args.csv).absolute()


def _inspect(args: Namespace) -> Any:
    from trainkeel.checkpoints.inspection import describe

    found = trainkeel.inspect_run(args.path)
    return found if args.json else describe(found)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one verb and return its exit status."""
    cli = CommandLine("trainkeel", "Look at training runs.")
    report = cli.add("report", _report, "write one self-contained HTML page; several runs are compared")
    report.add_argument("runs", nargs="+", metavar="DIR", type=Path, help="run folders, or folders that hold them")
    report.add_argument("--out", metavar="FILE", type=Path, help="default: report.html in DIR, or here for several")
    report.add_argument("--csv", metavar="FILE", type=Path, help="also write the table of runs")
    inspect = cli.add("inspect", _inspect, "show a run's step and checkpoints, and whether each verifies")
    inspect.add_argument("path", metavar="DIR", type=Path, help="a run folder, a checkpoint or an export")
    inspect.add_argument("--json", action="store_true", help="print JSON instead of a table")
    return cli.main(argv)


if __name__ == "__main__":
    sys.exit(main())
