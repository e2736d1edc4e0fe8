"""Reads YAML with limits on its size, and leaves every scalar as text for the schema to interpret."""

import logging
import re
from typing import Any

import yaml

from trainkeel.errors import UserError
from trainkeel.io.atomic import PathLike
from trainkeel.io.text import read_text

log = logging.getLogger(__name__)
MAX_BYTES = 2**18
MAX_NODES = 10_000  # The most values in a file, counted by `size_cost` and with aliases expanded.
MAX_DEPTH = 32
MAX_BRACKETS = 32  # The most in a value with references. OmegaConf's parser is very slow on deeply nested ones.
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Text(str):
    """A scalar as the user typed it. The type of the field that receives it decides what it means."""

    quoted = False

    @property
    def is_null(self) -> bool:
        return not self.quoted and self.strip().lower() in ("", "~", "null", "none")


def size_cost(text: str) -> int:
    """Return how many values a text counts as against a limit: one, plus one for every 256 characters."""
    return 1 + len(text) // 256


def infer_types(value: Any) -> Any:
    """Convert the `Text` in a nested value to null, booleans and numbers, for where no type is declared."""
    if isinstance(value, dict):
        return {key: infer_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [infer_types(item) for item in value]
    if not isinstance(value, Text):
        return value
    if not value.quoted:
        if value in ("", "~", "null"):
            return None
        if value.lower() in BOOLEANS:
            return BOOLEANS[value.lower()]
        if re.fullmatch(r"[+-]?(0|[1-9]\d{0,30})", value):
            return int(value)
        if re.fullmatch(r"[+-]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][+-]?\d+)?", value):
            return float(value)
    return value[:]


def read_yaml(path: PathLike) -> dict[str, Any]:
    """Return the mapping in a YAML file, with every scalar as `Text`."""
    # Text copied from a web page has no-break spaces in its indents and after its colons.
    text = read_text(path, MAX_BYTES)
    text = re.sub(r"(?m)^[ \xa0]*([\w.-]+:[ \xa0]+)?", lambda start: start[0].replace("\xa0", " "), text)
    values = parse_value(text, str(path))
    if not isinstance(values, dict) and values != "":
        raise UserError(f"{path}: expected lines of `key: value`")
    if not values:
        log.warning("%s is empty, so it sets nothing", path)
    return values or {}


def write_yaml(values: dict[str, Any]) -> str:
    """Return YAML with one key on each line, in a form that `read_yaml` reads back."""

    class Dumper(yaml.SafeDumper):
        def represent_data(self, data: Any) -> yaml.Node:
            node = super().represent_data(data)
            if isinstance(node, yaml.SequenceNode):
                node.flow_style = True
            elif isinstance(node, yaml.ScalarNode) and isinstance(data, str):
                node.style = "'" if Text(data).is_null or infer_types(Text(data)) != data else node.style
            return node

    return yaml.dump(values, Dumper=Dumper, sort_keys=False, allow_unicode=True, width=1000)


class _Loader(yaml.SafeLoader):
    """PyYAML's loader without any tag's constructor, so that a scalar stays `Text`. It still merges `<<` keys."""

    yaml_constructors = {}  # noqa: RUF012

    def construct_scalar(self, node: Any) -> Text:
        text = Text(node.value)
        text.quoted = node.style is not None
        return text

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


def parse_value(text: str, origin: str) -> Any:
    """Parse YAML into dicts, lists and `Text`. Errors name `origin`."""
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return Text("")
        _check(root, origin, MAX_NODES, 0)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: not valid YAML ({error.problem})") from error
    except (yaml.YAMLError, RecursionError) as error:
        problem = "nested too deeply" if isinstance(error, RecursionError) else str(error).splitlines()[0]
        raise UserError(f"{origin}: not valid YAML ({problem})") from None


def _check(node: yaml.Node, origin: str, budget: int, depth: int) -> int:
    """Refuse custom tags, duplicate keys and what is past a limit. Return how much of the `budget` is left."""
    where = f"{origin}, line {node.start_mark.line + 1}"
    budget -= size_cost(node.value) if isinstance(node, yaml.ScalarNode) else 1
    if budget < 0 or depth > MAX_DEPTH:
        raise UserError(f"{where}: past the limit of {MAX_NODES:,} values or {MAX_DEPTH} levels")
    if not re.fullmatch(r"tag:yaml.org,2002:\w+", node.tag):
        raise UserError(f"{where}: the tag {node.tag} is not allowed")
    if isinstance(node, yaml.ScalarNode):
        if "${" in node.value and sum(map(node.value.count, "{[")) > MAX_BRACKETS:
            raise UserError(f"{where}: a value with ${{...}} is past the limit of {MAX_BRACKETS} opening brackets")
        return budget
    children = node.value
    if isinstance(node, yaml.MappingNode):
        values = {}
        for key, child in node.value:
            if not isinstance(key.value, str) or key.value in values:
                problem = f"duplicate key {key.value}" if isinstance(key.value, str) else "a key must be text"
                raise UserError(f"{origin}, line {key.start_mark.line + 1}: {problem}")
            values[key.value] = child
        children = values.values()
    for child in children:
        budget = _check(child, origin, budget, depth + 1)
    return budget
