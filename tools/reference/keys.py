"""Config keys, from the dataclasses and the comments beside or above their fields."""

import ast
import dataclasses
import importlib
import inspect
import math
import re
import types
import typing
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tools.reference.packages import Package
from trainkeel.config.schema import flatten, load_config, to_dict

WORDS = {int: "int", float: "float", bool: "bool", str: "text", Path: "path", type(None): "null", dict: "mapping"}


class Key(NamedTuple):
    name: str
    type: str
    choices: tuple[str, ...]
    default: str
    limits: str
    fixed: bool
    meaning: str


class Section(NamedTuple):
    prefix: str  # Empty, or ending in a dot.
    schema: type
    about: str
    keys: tuple[Key, ...]


def stages(package: Package) -> dict[str, list[Section]]:
    module = importlib.import_module(package.modules[0])
    return {verb: list(sections(load_config(getattr(module, name)))) for verb, name in package.stages.items()}


def sections(config: Any, prefix: str = "", fixed: bool = False, about: str = "") -> Iterator[Section]:
    """Yield a config's own keys, with its values as their defaults, and then those of each nested section."""
    schema: Any = type(config)
    keys, inner = [], list[Section]()
    hints, comments = typing.get_type_hints(schema), _comments(schema)
    for field in dataclasses.fields(config):
        value, hint, comment = getattr(config, field.name), hints[field.name], comments.get(field.name, "")
        is_fixed = fixed or field.metadata.get("fixed", False)
        if dataclasses.is_dataclass(value):
            inner += sections(value, f"{prefix}{field.name}.", is_fixed, comment)
        else:
            limits = _limits(field.metadata.get("minimum", -math.inf), field.metadata.get("maximum", math.inf))
            keys.append(Key(field.name, _type(hint), _choices(hint), _text(value), limits, is_fixed, comment))
    yield Section(prefix, schema, f"{about} {ast.get_docstring(_source(schema)[0]) or ''}".strip(), tuple(keys))
    yield from inner


def changed_defaults(section: Section) -> dict[str, str]:
    """Return the keys of a shared section whose default in a package differs from the class's."""
    plain = flatten(to_dict(section.schema()))
    return {key.name: key.default for key in section.keys if key.default != _text(plain[key.name])}


@cache
def _source(schema: type) -> tuple[ast.ClassDef, list[str]]:
    text = Path(inspect.getfile(schema)).read_text("utf-8")
    classes = {node.name: node for node in ast.parse(text).body if isinstance(node, ast.ClassDef)}
    return classes[schema.__name__], text.splitlines()


def _comments(schema: type) -> dict[str, str]:
    """Return each field's comment. A field that a subclass declares again without one keeps its base's."""
    found = {}
    for node, lines in (_source(base) for base in reversed(schema.__mro__) if dataclasses.is_dataclass(base)):
        for field in (item for item in node.body if isinstance(item, ast.AnnAssign)):
            first = field.lineno - 1
            while lines[first - 1].lstrip().startswith("#"):
                first -= 1
            parts = [line.partition("  # ")[2] for line in lines[first : field.end_lineno]]
            if comment := " ".join(part for part in parts if part and not re.match("noqa|type:", part)):
                found[ast.unparse(field.target)] = comment
    return found


def _type(hint: Any) -> str:
    kind, args = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind in (typing.Union, types.UnionType):
        return ", ".join(map(_type, args))
    if kind is Literal:
        return ", ".join(f"`{_text(choice)}`" for choice in args)
    if kind is tuple and ... not in args:
        return f"[{', '.join(map(_type, args))}]"
    if kind in (tuple, list):
        return "list" if args[0] is Any else f"list of {_type(args[0])}"
    if kind is dict and args[1] is not Any:
        return f"mapping to {_type(args[1])}"
    return WORDS[kind]


def _choices(hint: Any) -> tuple[str, ...]:
    args = typing.get_args(hint)
    return tuple(map(_text, args)) if typing.get_origin(hint) is Literal else sum(map(_choices, args), ())


def _limits(low: float, high: float) -> str:
    if high < math.inf:
        return f"{_text(low)} to {_text(high)}"
    return f"≥ {_text(low)}" if low > -math.inf else ""


def _text(value: Any) -> str:
    """Format a value as it is written in an override."""
    if isinstance(value, tuple | list):
        return f"[{','.join(map(_text, value))}]"
    if isinstance(value, float):
        return f"{value:.12g}".replace("e-0", "e-")
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)
