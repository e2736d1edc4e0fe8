"""The public surface as lines of text, and which of an earlier listing's lines no longer hold."""

import argparse
import ast
import importlib
from collections.abc import Iterable, Iterator
from inspect import Parameter
from typing import Any
from unittest import mock

from tools.reference.keys import stages
from tools.reference.names import Name, exports
from tools.reference.packages import PACKAGES, Package
from trainkeel.commands.cli import CommandLine

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def listing() -> list[str]:
    lines: list[str] = []
    for package in PACKAGES:
        lines += (line for module in package.modules for name in exports(module) for line in _name(module, name))
        lines += _commands(package)
        lines += _keys(package)
    return lines


def breaks(frozen: Iterable[str], present: Iterable[str]) -> list[str]:
    """Return the frozen lines that no longer hold. A changed signature holds if it accepts every earlier call."""
    present = set(present)
    signatures = {name: rest for name, _, rest in (line.partition("(") for line in present) if rest}

    def holds(line: str) -> bool:
        if line.startswith("command ") and "[" not in line:  # A flag that was required may become optional.
            return any(_requires_less(now, line) for now in present)
        name, _, old = line.partition("(")
        if not line.startswith(("def ", "class ")) or name not in signatures:
            return False
        return not old or _takes_all_calls(_parameters(old), _parameters(signatures[name]))

    return [line for line in frozen if line not in present and not holds(line)]


def _requires_less(new: str, old: str) -> bool:
    """Return whether both lines are of one command with the same arguments, and the new one requires no more flags."""
    new_start, *new_flags = new.split(" --")
    old_start, *old_flags = old.split(" --")
    return new_start == old_start and set(new_flags) <= set(old_flags)


def _name(owner: str, name: Name) -> Iterator[str]:
    signature = "" if name.arguments is None else f"({ast.unparse(_bare(name.arguments))})"
    yield f"{name.kind} {owner}.{name.name}{signature}"
    for member in name.members:
        yield from _name(f"{owner}.{name.name}", member)


def _bare(a: ast.arguments) -> ast.arguments:
    """Drop the annotations, and replace defaults that are not literals by `...`.

    Renaming a type or a constant breaks no caller, so it must not change the listing.
    """

    def plain(arguments: list[ast.arg]) -> list[ast.arg]:
        return [ast.arg(argument.arg) for argument in arguments]

    def literal(node: ast.expr) -> ast.expr:
        return ast.Constant(...) if any(isinstance(part, ast.Name) for part in ast.walk(node)) else node

    star, stars = (argument and ast.arg(argument.arg) for argument in (a.vararg, a.kwarg))
    defaults, keyword_defaults = list(map(literal, a.defaults)), [node and literal(node) for node in a.kw_defaults]
    return ast.arguments(
        plain(a.posonlyargs), plain(a.args), star, plain(a.kwonlyargs), keyword_defaults, stars, defaults
    )


def _parameters(text: str) -> list[Parameter]:
    """Parse a signature's text after its opening bracket. Defaults are kept as source text."""
    function = ast.parse(f"def f({text}: ...").body[0]
    assert isinstance(function, ast.FunctionDef)
    a = function.args
    kinds: list[Any] = [(a.posonlyargs, POSITIONAL[0]), (a.args, POSITIONAL[1]), ([a.vararg], VARIADIC[0])]
    kinds += [(a.kwonlyargs, Parameter.KEYWORD_ONLY), ([a.kwarg], VARIADIC[1])]
    pairs = [*zip((a.posonlyargs + a.args)[::-1], a.defaults[::-1], strict=False)]
    defaults = {x.arg: ast.unparse(y) for x, y in [*pairs, *zip(a.kwonlyargs, a.kw_defaults, strict=True)] if y}
    return [Parameter(x.arg, kind, default=defaults.get(x.arg, Parameter.empty)) for xs, kind in kinds for x in xs if x]


def _takes_all_calls(old: list[Parameter], new: list[Parameter]) -> bool:
    added = list(new)
    for place, was in enumerate(old):
        if was.kind in VARIADIC:
            found = [now for now in new if now.kind == was.kind]
            if was.kind == Parameter.VAR_POSITIONAL and found != new[place : place + 1]:
                return False  # A new argument before *args would take the first of them.
        elif was.kind in POSITIONAL:
            found = [now for now in new[place : place + 1] if now.kind in POSITIONAL]
        else:
            found = [now for now in new if now.name == was.name and now.kind not in VARIADIC]
        if not found or was.default not in (Parameter.empty, found[0].default):
            return False
        by_name = was.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        if by_name and (found[0].name != was.name or found[0].kind == Parameter.POSITIONAL_ONLY):
            return False
        added.remove(found[0])
    return all(now.default is not Parameter.empty or now.kind in VARIADIC for now in added)


def _commands(package: Package) -> Iterator[str]:
    with mock.patch.object(CommandLine, "main", autospec=True) as main:
        importlib.import_module(f"{package.modules[0]}.__main__").main([])
    parsers: dict[str, argparse.ArgumentParser] = main.call_args.args[0]._commands.choices
    for verb, parser in sorted(parsers.items()):
        actions = [action for action in parser._actions if action.dest != "help"]
        places = [action for action in actions if not action.option_strings]
        start = f"command {package.command} {verb}"
        # Required arguments go into the verb's own line, so that requiring one more counts as a break.
        needed = [str(action.metavar or action.dest) for action in places if action.nargs not in ("?", "*")]
        needed += sorted(action.option_strings[-1] for action in actions if action.option_strings and action.required)
        yield " ".join([start, *needed])
        for action in actions:
            if action in places and action.nargs in ("?", "*"):
                yield f"{start} [{action.metavar or action.dest}]"
            for flag in action.option_strings:
                default = "" if action.default in (None, []) or action.nargs == 0 else f" = {action.default}"
                yield f"{start} [{flag}{'' if action.nargs == 0 else ' VALUE'}]{default}"
                yield from (f"{start} [{flag} {choice}]" for choice in action.choices or ())


def _keys(package: Package) -> Iterator[str]:
    for verb, sections in stages(package).items():
        for section in sections:
            for key in section.keys:
                start = f"key {package.command} {verb} {section.prefix}{key.name}"
                yield f"{start} = {key.default}"
                yield from (f"{start} takes {choice}" for choice in key.choices if choice != key.default)
