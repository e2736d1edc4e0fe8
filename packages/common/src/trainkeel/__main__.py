"""The `trainkeel` command."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import trainkeel
from trainkeel.commands.cli import CommandLine, calling
from trainkeel.commands.flags import add_allow_code, add_config_files, add_overrides


def _report(args: Namespace) -> Path:
    return trainkeel.write_report(args.runs, args.out, csv=args.csv, against=args.against).absolute()


def _inspect(args: Namespace) -> Any:
    from trainkeel.checkpoints.inspection import describe

    found = trainkeel.inspect_run(args.path)
    return found if args.json else describe(found)


def _sweep(args: Namespace) -> Any:
    results = calling(trainkeel, "sweep")(args)
    if "signal" in results:
        args.status = 128 + results["signal"]
    elif all(trial["status"] == "failed" for trial in results["trials"]):
        args.status = 1
    return results


def _doctor(args: Namespace) -> Any:
    from trainkeel.doctor.findings import format_findings

    findings = trainkeel.run_doctor(args.packages, checks=args.checks, device=args.device)
    args.status = 0 if findings["ok"] else 1
    return findings if args.json else format_findings(findings)


def _add_doctor_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("packages", nargs="*", metavar="PACKAGE", help="default: all that are installed")
    kinds = "only train, verbs, agreement, bf16, graphs, resume, speed or compile; repeatable"
    parser.add_argument("--check", dest="checks", metavar="NAME", action="append", default=[], help=kinds)
    parser.add_argument("--device", default="auto", help="such as cpu, cuda or cuda:1 (default: auto)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def _gpu_numbers(text: str) -> list[int]:
    try:
        return [int(number) for number in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"expected numbers such as 0,1, got {text!r}") from None


def _add_sweep_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("package", metavar="PACKAGE", help="a package's command, or a module of your own")
    parser.add_argument("verb", metavar="VERB", help="its training verb, such as train")
    add_overrides(parser, "keys that are the same in every trial")
    parser.add_argument("--out", metavar="DIR", required=True, help="the sweep's folder; a sweep in it is continued")
    parser.add_argument("--preset", metavar="NAME", help="see `PACKAGE presets`")
    parser.add_argument("--from", dest="source", metavar="DIR", help="for a verb that builds on a trained model")
    add_allow_code(add_config_files(parser))

    add = parser.add_argument_group("what varies").add_argument
    values = "values such as lr=0.01,0.1, or for a search a range such as lr=1e-4..1e-1:log; repeatable"
    add("--vary", metavar="KEY=VALUES", action="append", default=[], help=values)
    add("--seeds", metavar="N", type=int, default=1, help="run each point of the grid with N seeds, from run.seed")

    add = parser.add_argument_group("search, with the extra of that name").add_argument
    add("--search", metavar="N", type=int, help="let Optuna choose and prune N trials, instead of running the grid")
    add("--search-seed", metavar="N", type=int, help="the seed of its choices (default: 0)")
    add("--parallel", metavar="N", type=int, help="how many of its trials may run at once (default: 4)")
    add("--prune-after", metavar="STEP", type=int, help="prune no trial before this step")

    add = parser.add_argument_group("how trials run").add_argument
    add("--workers", metavar="N", type=int, help="trials at once (default: one for each of --gpus, or one)")
    add("--threads", metavar="N", type=int, default=1, help="CPU threads of each trial (default: 1)")
    add("--gpus", metavar="0,1", type=_gpu_numbers, default=[], help="the GPUs that the workers take in turn")
    add("--retry-failed", action="store_true", help="run the trials that have failed again")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one verb and return its exit status."""
    cli = CommandLine("trainkeel", "Look at training runs, run many of them, and check a machine.")
    report = cli.add("report", _report, "write one self-contained HTML page; several runs are compared")
    report.add_argument("runs", nargs="+", metavar="DIR", type=Path, help="run folders, or folders that hold them")
    report.add_argument("--out", metavar="FILE", type=Path, help="default: report.html in DIR, or here for several")
    report.add_argument("--csv", metavar="FILE", type=Path, help="also write the table of runs")
    report.add_argument("--against", default="step", help="the curves' axis: step, time or a logged counter")
    inspect = cli.add("inspect", _inspect, "show a run's step and checkpoints, and whether each verifies")
    inspect.add_argument("path", metavar="DIR", type=Path, help="a run folder, a checkpoint or an export")
    inspect.add_argument("--json", action="store_true", help="print JSON instead of a table")
    _add_sweep_arguments(cli.add("sweep", _sweep, "train over a grid, over seeds or by a search"))
    _add_doctor_arguments(cli.add("doctor", _doctor, "try every installed package on this machine's device"))
    return cli.main(argv)


if __name__ == "__main__":
    sys.exit(main())
