"""Typed configs: frozen dataclasses, filled from defaults, a preset, files and `key=value` overrides."""

import dataclasses
import math
import os
import re
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, TypeVar

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainkeel.config.references import check_growth
from trainkeel.config.yaml_text import BOOLEANS, MAX_DEPTH, Text, infer_types, parse_value, read_yaml, write_yaml
from trainkeel.errors import UserError, suggestion
from trainkeel.io.atomic import PathLike

T = TypeVar("T")
KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "null"}


class _BadField(UserError):
    """A section refuses one of its fields. The loader puts the section's name in front of the message."""


def require(holds: bool, field: str, problem: str) -> None:
    """Check a field in a config's `__post_init__`.

    Args:
        holds: The condition that the field must meet.
        field: The field's name. `load_config` puts the section's name in front of it.
        problem: What to tell the user, such as "must divide by heads".

    Raises:
        UserError: If the condition is false.
    """
    if not holds:
        raise _BadField(f"{field}: {problem}")


def at_least(default: T, minimum: float) -> T:
    """Declare a config field with a lower limit.

    Args:
        default: The field's default.
        minimum: The smallest allowed value. For a tuple, it applies to each entry.

    Returns:
        A dataclass field, which `load_config` checks.
    """
    return dataclasses.field(default=default, metadata={"minimum": minimum})


def within(default: T, minimum: float, maximum: float) -> T:
    """Declare a config field with a lower and an upper limit.

    Args:
        default: The field's default.
        minimum: The smallest allowed value.
        maximum: The largest allowed value.

    Returns:
        A dataclass field, which `load_config` checks.
    """
    return dataclasses.field(default=default, metadata={"minimum": minimum, "maximum": maximum})


def fixed(default: T, minimum: float = -math.inf) -> T:
    """Declare a config field, or a whole section, that cannot change when a run continues.

    Args:
        default: The field's default.
        minimum: The smallest allowed value, if there is one.

    Returns:
        A dataclass field, which `Run.restore` compares with the checkpoint's config.
    """
    return dataclasses.field(default=default, metadata={"fixed": True, "minimum": minimum})


def load_config(
    schema: type[T], *sources: PathLike | Mapping[str, Any] | T, overrides: Sequence[str] | Mapping[str, Any] = ()
) -> T:
    """Build a typed config from its defaults, some sources and overrides.

    The type of a field decides how its value is read, so `name=007` stays text. References such as `${other.key}` and
    `${oc.env:NAME}` are resolved last.

    Args:
        schema: A dataclass, whose fields may be dataclasses too.
        sources: YAML files, mappings or instances of `schema`. Later sources win.
        overrides: Strings of the form `key.sub=value`, or a mapping. They win over all sources.

    Returns:
        An instance of `schema`.

    Raises:
        UserError: If a key is unknown, or a value has the wrong type or is outside its limits.

    Example:
        >>> from trainkeel import RunConfig
        >>> config = load_config(RunConfig, {"seed": 3}, overrides=["steps=1e4"])
        >>> config.seed, config.steps
        (3, 10000)
    """
    layers = [(read_yaml(s), f"{s}: ") if isinstance(s, str | os.PathLike) else (_literal(s), "") for s in sources]
    if isinstance(overrides, Mapping):
        layers.append((_literal(overrides), ""))
    else:
        layers += [(_parse_override(item), "") for item in overrides]
    merged = OmegaConf.create(_literal(_defaults(schema)))
    try:
        for layer, origin in layers:
            for key, value in _leaves(schema, layer, origin):
                OmegaConf.update(merged, key, value, merge=False)
        check_growth(OmegaConf.to_container(merged))
        values = OmegaConf.to_container(merged, resolve=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]:.200}") from error
    except RecursionError:
        raise UserError("the config's ${...} references are nested too deeply") from None
    return typing.cast(T, _convert(schema, values, ""))


def to_dict(config: Any) -> dict[str, Any]:
    """Convert a config to plain values.

    Args:
        config: A dataclass instance.

    Returns:
        Nested dicts and lists, which `load_config` reads back.
    """
    return typing.cast(dict[str, Any], _plain(config))


def to_yaml(config: Any) -> str:
    """Convert a config to YAML.

    Args:
        config: A dataclass instance.

    Returns:
        The text of a file that `load_config` reads back as an equal config.
    """
    return write_yaml(_literal(config))


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Merge nested mappings into one mapping with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        nested = isinstance(value, Mapping) and value
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def fixed_keys(config: Any, prefix: str = "") -> Iterator[str]:
    """Yield the dotted keys of the fields and sections that were declared with `fixed`."""
    for field in dataclasses.fields(config):
        if field.metadata.get("fixed"):
            yield prefix + field.name
        elif dataclasses.is_dataclass(section := getattr(config, field.name)):
            yield from fixed_keys(section, f"{prefix}{field.name}.")


def _defaults(schema: Any) -> dict[str, Any]:
    values = {}
    for field in dataclasses.fields(schema):
        if field.default is not dataclasses.MISSING:
            values[field.name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            values[field.name] = field.default_factory()
        elif dataclasses.is_dataclass(section := typing.get_type_hints(schema)[field.name]):
            values[field.name] = _defaults(section)
    return values


def _plain(value: Any, escape: bool = False) -> Any:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _plain(item, escape) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, escape) for item in value]
    if escape and not isinstance(value, Text) and isinstance(value, str | Path):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", str(value))
    if isinstance(value, Path):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _literal(value: Any) -> Any:
    """Convert to plain values, and escape `${` in text from Python so that it is not taken for a reference."""
    return _plain(value, escape=True)


def _parse_override(item: str) -> dict[str, Any]:
    key, equals, value = item.partition("=")
    if not equals or not key.strip():
        raise UserError(f"{item!r} is not an override: expected key=value")
    return {key.strip(): Text(value)}


def _keys(schema: Any, prefix: str = "") -> Iterator[str]:
    for name, hint in typing.get_type_hints(schema).items():
        yield from _keys(hint, f"{prefix}{name}.") if dataclasses.is_dataclass(hint) else [prefix + name]


def _options(hint: Any) -> tuple[Any, ...]:
    """Return the members of a union type, or the type itself."""
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def _hint(schema: Any, key: str, origin: str) -> Any:
    """Return the type at a dotted key, which may end inside a dict or a tuple. Refuse an unknown key."""
    if key.count(".") > MAX_DEPTH:
        raise UserError(f"{origin}{key[:40]}... is past the limit of {MAX_DEPTH} levels")
    hint = schema
    for part in key.split("."):
        inner = {typing.get_origin(option) or option: typing.get_args(option) for option in _options(hint)}
        if dataclasses.is_dataclass(hint) and part in (hints := typing.get_type_hints(hint)):
            hint = hints[part]
        elif part and (dict in inner or hint is Any):
            hint = (inner.get(dict) or (Any,))[-1]
        elif part.isdecimal() and (items := inner.get(tuple) or inner.get(list)):
            hint = items[0]
        else:
            known = list(_keys(schema))
            same_name = [name for name in known if name.endswith(f".{key.lower()}")]
            raise UserError(f"{origin}unknown key {key}; {suggestion((same_name or [key.lower()])[0], known)}")
    return hint


def _leaves(schema: Any, layer: Mapping[Any, Any], origin: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted keys and values of a layer. Each is checked here, so that an error can name the layer's file."""
    for name, value in layer.items():
        key = f"{prefix}{name}"
        hint = _hint(schema, key, origin)
        if isinstance(value, Text) and value.startswith(("[", "{")) and str not in _options(hint):
            value = parse_value(value, key)
        if isinstance(value, Mapping) and (dataclasses.is_dataclass(hint) or (value and _is_dict(hint))):
            yield from _leaves(schema, value, origin, f"{key}.")
        elif dataclasses.is_dataclass(hint):
            if value != "":  # A heading with nothing under it sets nothing.
                raise UserError(f"{origin}{key} is a section; set its keys, such as {next(_keys(hint, f'{key}.'))}")
        elif "${" in str(value):
            yield key, infer_types(value)
        else:
            yield key, _plain(_convert(hint, value, origin + key))


def _is_dict(hint: Any) -> bool:
    return dict in (hint, typing.get_origin(hint))


def _convert(hint: Any, value: Any, key: str) -> Any:
    """Read the value as the first member of its type that fits, or refuse it."""
    if dataclasses.is_dataclass(hint):
        return _section(hint, value, f"{key}." if key else "")
    if hint is Any:
        return infer_types(value)
    options = _options(hint)
    if type(None) in options and (value is None or (isinstance(value, Text) and value.is_null)):
        return None
    for option in sorted(options, key=lambda option: option in (str, Path)):  # Text fits anything, so it comes last.
        if (result := _read(option, value, key)) is not None:
            return result
    comma = " (write decimals with a point)" if float in options and "," in str(value) else ""
    raise UserError(f"{key}: expected {' or '.join(map(_describe, options))}, got {str(value)[:60]!r}{comma}")


def _read(hint: Any, value: Any, key: str) -> Any:
    """Read the value as one type that is not a union. Return None if it does not fit."""
    kind, args = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind is dict and isinstance(value, Mapping):
        return {str(k): _convert(args[1] if args else Any, v, f"{key}.{k}") for k, v in value.items()}
    if kind in (tuple, list) and isinstance(value, list):
        fixed_length = kind is tuple and args and ... not in args
        hints = args if fixed_length else (args[:1] or (Any,)) * len(value)
        if len(hints) != len(value):
            return None
        return kind(_convert(hints[i], item, f"{key}.{i}") for i, item in enumerate(value))
    if value is None or isinstance(value, Mapping | list):
        return None
    word = str(value).strip().lower()
    if kind is Literal:
        return next((choice for choice in args if str(choice).lower() == word), None)
    if kind in (str, Path):
        return kind(value[:] if isinstance(value, str) else str(value))
    if kind is bool:
        return BOOLEANS.get(word)
    if "_" in word and not re.fullmatch(r"[+-]?\d{1,3}(_\d{3})*(\.\d*(_\d{3})*(_\d{1,2})?)?(e[+-]?\d+)?", word):
        return None  # Python would read 2021_03 as a number. We accept only groups of three digits.
    try:
        number = float(word)
    except ValueError:
        return None
    if kind is int and number.is_integer():
        if abs(number) < 2**53:
            return int(number)
        exact = Decimal(word)  # A float has lost the last digits of a large number.
        return int(exact) if exact == int(exact) else None
    return number if kind is float and math.isfinite(number) else None


def _section(schema: Any, values: Mapping[str, Any], prefix: str) -> Any:
    """Build one dataclass from its values, and check their limits."""
    hints, arguments = typing.get_type_hints(schema), {}
    for field in dataclasses.fields(schema):
        key = prefix + field.name
        if field.name not in values:
            raise UserError(f"{key} has no default and must be set")
        value = arguments[field.name] = _convert(hints[field.name], values[field.name], key)
        low, high = field.metadata.get("minimum", -math.inf), field.metadata.get("maximum", math.inf)
        for number in value if isinstance(value, tuple) else [value]:
            if isinstance(number, int | float) and not low <= number <= high:
                limits = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
                raise UserError(f"{key}: must be {limits}, got {number}")
    try:
        return schema(**arguments)
    except _BadField as error:
        raise UserError(f"{prefix}{error}") from None


def _describe(hint: Any) -> str:
    """Name a type in words, for an error message."""
    kind, args = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind is Literal:
        return " or ".join(map(str, args))
    if kind in (tuple, list):
        return f"a list of {len(args)}" if kind is tuple and args and ... not in args else "a list such as [1,2]"
    return KINDS.get(kind, "a mapping" if kind is dict else kind.__name__)
