"""A program that asks a training command for its config at several settings, through `--print-config`.

It runs in a process of its own, so that the package is imported once and never into the sweep's process. It reads a
request as JSON from standard input, and prints the answer as its last line.
"""

import io
import itertools
import json
import runpy
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

MAX_COMBINATIONS = 32  # A value is refused once it has failed in this many combinations with the other keys.


class _Refused(Exception):
    """The command does not accept its arguments."""


def _print_config(module: str, arguments: list[str], settings: dict[str, str]) -> str:
    sys.argv = [module, *arguments, *(f"{key}={value}" for key, value in settings.items()), "--print-config"]
    out, errors = io.StringIO(), io.StringIO()
    try:
        with redirect_stdout(out), redirect_stderr(errors):
            runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as stop:
        if stop.code:
            last = errors.getvalue().strip().rpartition("\n")[2] or f"{module} exited with {stop.code}"
            raise _Refused(last.split(": error: ", 1)[-1]) from None
    return out.getvalue()


def _answer(
    module: str, arguments: list[str], values: dict[str, list[str]], probe: dict[str, str] | None
) -> dict[str, Any]:
    """Return the config at `probe`, or else at the first settings that are accepted.

    Each value must be accepted in some combination. Other combinations may be invalid, and become failed trials.
    """
    accepted: list[tuple[dict[str, str], str]] = []
    if probe is not None or not values:
        accepted.append((probe or {}, _print_config(module, arguments, probe or {})))
    for key, value in ((name, text) for name in values for text in values[name]):
        if any(settings[key] == value for settings, _ in accepted):
            continue
        nearby = [settings | {key: value} for settings, _ in accepted[:1]]
        others = (
            dict(zip(values, each, strict=True)) for each in itertools.product(*(values | {key: [value]}).values())
        )
        refusals = []
        for settings in itertools.islice(itertools.chain(nearby, others), MAX_COMBINATIONS):
            try:
                accepted.append((settings, _print_config(module, arguments, settings)))
                break
            except _Refused as refusal:
                refusals.append(refusal)
        else:
            raise refusals[0]
    return {"probe": accepted[0][0], "config": accepted[0][1]}


def main() -> None:
    """Answer one request."""
    try:
        answer = _answer(**json.load(sys.stdin))
    except (_Refused, ImportError) as error:
        answer = {"error": str(error)}
    print("\n" + json.dumps(answer))


if __name__ == "__main__":
    main()
