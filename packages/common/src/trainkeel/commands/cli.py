"""The command line that every package shares. Handlers import what they need themselves, so `--help` is quick."""

import argparse
import io
import logging
import os
import re
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn, TextIO, cast

from trainkeel.commands.flags import add_checkpoint, add_config_files, add_overrides, add_weights
from trainkeel.commands.streams import Forgiving, silence
from trainkeel.errors import RunError, UserError, suggestion
from trainkeel.io.atomic import to_json
from trainkeel.scopes import assigned

Handler = Callable[[argparse.Namespace], Any]
TRAINING = ("preset", "config", "overrides")
# torch, JAX and numpy have no class of their own for a size or a number that the machine cannot hold.
NO_MEMORY = re.compile(
    r"can't allocate memory|out of memory|RESOURCE_EXHAUSTED|size calculation overflowed|array is too big"
    r"|Maximum allowed (dimension|size) exceeded",
    re.IGNORECASE,
)
OVERFLOW = re.compile(r"cannot be converted to type \S+ without overflow|Overflow when unpacking long")
NONDETERMINISTIC = re.compile(r"(.+?) does not have a deterministic implementation")


def calling(package: ModuleType, function: str, only: Sequence[str] = ()) -> Handler:
    """Return a handler that calls a package's function with the command's arguments. The import waits until then."""

    def handler(args: argparse.Namespace) -> Any:
        names = only or vars(args).keys() - {"handler", "print_config"}
        return getattr(package, function)(**{name: getattr(args, name) for name in names})

    return handler


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see {self.prog} --help")


def _add_debug(parser: argparse.ArgumentParser) -> None:
    """Add --debug, unless a user's own command has a flag of that name."""
    with suppress(argparse.ArgumentError):
        parser.add_argument("--debug", dest="_debug", action="store_true", help="show the traceback of an error")


def _one_line(error: Exception) -> str | None:
    """Return what to tell the user, or None for an error that may be a bug and so keeps its traceback."""
    text = " ".join(str(error).splitlines())
    if isinstance(error, UserError | RunError | OSError):
        return text
    if isinstance(error, MemoryError) or NO_MEMORY.search(text):
        return f"not enough memory; lower the batch size or a size of the model ({text or 'MemoryError':.300})"
    if OVERFLOW.search(text):
        return f"a number is too large for its type; check the learning rate and the sizes ({text:.300})"
    if found := NONDETERMINISTIC.match(text):
        return f"torch has no deterministic kernel for {found[1]}; set run.deterministic=false"
    return None


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time: a progress bar replaces it, to keep lines above itself.
        print(("warning: " if record.levelno == logging.WARNING else "") + record.getMessage(), file=sys.stderr)


class CommandLine:
    """A program with several verbs, and the shared handling of output, errors and exit statuses.

    A verb's handler takes the parsed arguments and returns what to print. A mapping is printed as JSON, None prints
    nothing, and anything else is printed as text.

    Args:
        program: The command's name.
        description: The text at the top of `--help`.

    Example:
        >>> cli = CommandLine("greeter", "Greets people.")
        >>> parser = cli.add("greet", lambda args: f"hello, {args.name}", "greet someone")
        >>> _ = parser.add_argument("name")
        >>> cli.main(["greet", "Ada"])
        hello, Ada
        0
    """

    def __init__(self, program: str, description: str) -> None:
        self.program = program
        self._parser = _Parser(prog=program, description=description, allow_abbrev=False)
        self._commands = self._parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(self, name: str, handler: Handler, summary: str) -> argparse.ArgumentParser:
        """Add a verb.

        Args:
            name: The verb.
            handler: Takes the parsed arguments and returns what to print.
            summary: One line for `--help`.

        Returns:
            The verb's parser, to which you add its arguments.
        """
        parser = self._commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        parser.set_defaults(handler=handler)
        return parser

    def add_training(self, name: str, configure: Handler, train: Handler, summary: str) -> argparse.ArgumentParser:
        """Add a verb that trains, with `--preset`, `--out`, `--config`, `--print-config` and overrides.

        Args:
            name: The verb.
            configure: Takes the parsed arguments and returns the config that `--print-config` shows.
            train: Takes the parsed arguments, trains, and returns the results of `fit`.
            summary: One line for `--help`.

        Returns:
            The verb's parser.
        """

        def handler(args: argparse.Namespace) -> Any:
            if args.print_config:
                from trainkeel.config.schema import to_yaml

                return to_yaml(configure(args)).rstrip()
            if args.out is None:
                parser.error("--out is required")
            results = train(args)
            args.status = 128 + results["signal"] if "signal" in results else 0  # This stops `a && b` too.
            return results

        parser = self.add(name, handler, summary)
        parser.add_argument("--preset", metavar="NAME", help=f"see `{self.program} presets`")
        parser.add_argument("--out", metavar="DIR", type=Path, help="the run folder; a run in it is continued")
        add_config_files(parser)
        parser.add_argument("--print-config", action="store_true", help="show the merged config and stop")
        return add_overrides(parser, "such as run.steps=2000")

    def add_reading(self, name: str, handler: Handler, summary: str) -> argparse.ArgumentParser:
        """Add a verb that reads a trained model, with its folder, `--checkpoint`, `--weights` and overrides.

        Args:
            name: The verb.
            handler: Takes the parsed arguments and returns what to print.
            summary: One line for `--help`.

        Returns:
            The verb's parser.
        """
        return add_overrides(self._add_model(name, handler, summary), "changes to the model's config")

    def add_export(self, handler: Handler) -> argparse.ArgumentParser:
        """Add the verb `export`, with a model's folder, `--checkpoint`, `--weights` and `--out`.

        Args:
            handler: Takes the parsed arguments and writes the export.

        Returns:
            The verb's parser.
        """
        parser = self._add_model("export", handler, "write weights and config for sharing")
        parser.add_argument("--out", metavar="FOLDER", required=True)
        return parser

    def _add_model(self, name: str, handler: Handler, summary: str) -> argparse.ArgumentParser:
        parser = self.add(name, handler, summary)
        parser.add_argument("path", metavar="DIR", help="a run folder, a checkpoint, an export, or one's id on the Hub")
        add_checkpoint(parser)
        return add_weights(parser, "the EMA weights, if the run kept them")

    def add_presets(self, folder: Path) -> None:
        """Add the verb `presets`, which lists the presets.

        Args:
            folder: The folder of presets, as for `Presets`.
        """

        def handler(args: argparse.Namespace) -> str:
            from trainkeel.config.presets import Presets

            presets = Presets(folder).describe()
            return "\n".join(f"{name:{max(map(len, presets))}}  {about}" for name, about in presets.items())

        self.add("presets", handler, "list the presets")

    def main(self, argv: Sequence[str] | None = None) -> int:
        """Run one verb.

        Args:
            argv: The arguments after the program's name. The default is those of the process.

        Returns:
            The exit status: 0 on success, 1 if a run cannot continue, 2 for bad input, or 128 plus a signal's number.
        """
        is_main = os.environ.get("RANK", "0") == "0"
        with self._terminal_output(is_main):
            try:
                with redirect_stderr(cast(TextIO, Forgiving(sys.stderr))):
                    return self._run(list(sys.argv[1:] if argv is None else argv), is_main)
            finally:
                for stream in (sys.stdout, sys.stderr):
                    try:
                        stream.flush()
                    except OSError:
                        silence(stream)

    @contextmanager
    def _terminal_output(self, is_main: bool) -> Iterator[None]:
        """Set up logging, warnings and standard output for a terminal, inside a block."""
        with warnings.catch_warnings(), ExitStack() as stack:
            warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Our own limit is lower than Pillow's.
            if isinstance(sys.stdout, io.TextIOWrapper):
                stack.callback(sys.stdout.reconfigure, errors=sys.stdout.errors)
                sys.stdout.reconfigure(errors="backslashreplace")  # A name that the locale cannot spell is no failure.
            for name in ("trainkeel", self.program.replace("-", "_")):
                logger = logging.getLogger(name)
                stack.enter_context(assigned(logger, "handlers", [_StandardError()]))
                stack.enter_context(assigned(logger, "propagate", False))
                stack.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.INFO if is_main else logging.ERROR)
            yield

    def _run(self, argv: list[str], is_main: bool) -> int:
        debug = False
        try:
            args = self._parse(argv)
            debug = vars(args).pop("_debug", False)  # Handlers pass all that is left on to their functions.
            with redirect_stdout(sys.stderr):  # What a user's environment or simulator prints is no part of the result.
                result = args.handler(args)
            status = getattr(args, "status", 0)
            if result is not None and is_main:
                try:
                    print(to_json(result, indent=2) if isinstance(result, Mapping) else result, flush=True)
                except BrokenPipeError:
                    return status or 128 + signal.SIGPIPE  # As for any program whose reader has gone.
        except KeyboardInterrupt:
            if debug:
                traceback.print_exc()
            return 130
        except Exception as error:
            if (line := _one_line(error)) is None:
                raise
            sys.last_value = error  # Exit hooks look here, as they do after an uncaught error.
            if debug:
                traceback.print_exc()
            print(f"{self.program}: error: {line}", file=sys.stderr)
            return 2 if isinstance(error, UserError | PermissionError | FileNotFoundError) else 1
        return status

    def _parse(self, argv: list[str]) -> argparse.Namespace:
        commands: Mapping[str, argparse.ArgumentParser] = self._commands.choices
        if argv[:1] == ["--debug"] and len(argv) > 1:  # It may also stand before the command.
            argv = [argv[1], "--debug", *argv[2:]]
        if not argv or argv[0].startswith("-"):
            return self._parser.parse_args(argv or ["--help"])
        if argv[0] not in commands:
            raise UserError(f"unknown command {argv[0]}; {suggestion(argv[0], commands)}")
        _add_debug(commands[argv[0]])
        return commands[argv[0]].parse_intermixed_args(argv[1:])  # Overrides may stand on both sides of an option.
