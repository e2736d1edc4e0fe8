"""Reading the original project's layered YAML into the DictConfig that its code expects."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import omegaconf
from omegaconf import DictConfig, OmegaConf
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import OmegaConfBaseException

from tokenizer_train.original.translation.arithmetic import calculate
from trainkeel.config import Text, check_growth, infer_types, parse_value, read_yaml
from trainkeel.errors import UserError
from trainkeel.scopes import until_call_ends

VERSION = tuple(map(int, omegaconf.__version__.split(".")[:2]))


def load_config(argv: Sequence[str] | None = None) -> DictConfig:
    """Merge YAML files and `key=value` overrides from a command line, as the original project's scripts do.

    Args:
        argv: The arguments, by default from `sys.argv`. `--config=a` or `--configs=a,b` names the files, of which
            later ones win. Other options are ignored.

    Returns:
        The config. Its references are resolved when they are read, and `${eval:'...'}` does arithmetic only.

    Raises:
        UserError: If no file is named, a file cannot be read, or an argument is not an override.
    """
    files: list[str] = []
    overrides, words = [], iter(sys.argv[1:] if argv is None else argv)
    for word in words:
        option, equals, value = word.partition("=")
        if option in ("--config", "--configs"):
            value = value if equals else next(words, "")
            names = value.split(",") if option == "--configs" else [value]
            files += [name.strip() for name in names if name.strip()]
        elif equals and not option.startswith("-"):
            overrides.append(word)
        elif not option.startswith("-"):  # Options are left to the caller's own parser, or to a launcher's.
            raise UserError(f"{word!r} is not an override: expected key=value")
    if not files:
        raise UserError("no config file: pass --config=FILE or --configs=FILE,FILE")
    return merge([read_yaml(file) for file in files], dict(map(split_override, overrides)))


def split_override(item: str) -> tuple[str, Any]:
    """Split `key=value`. A list, mapping or quoted value is parsed, and any other stays text for now."""
    key, _, value = item.partition("=")
    return key.strip(), parse_value(value, key) if value.startswith(("[", "{", "'", '"')) else Text(value)


@contextmanager
def _callers_resolver_restored() -> Iterator[None]:
    resolvers = BaseContainer._resolvers  # OmegaConf has no public way to read a resolver.
    before = resolvers.get("eval")
    try:
        yield
    finally:
        resolvers.pop("eval", None)
        if before is not None:
            resolvers["eval"] = before


def merge(layers: Sequence[Mapping[str, Any]], overrides: Mapping[str, Any]) -> DictConfig:
    """Merge the layers and then the overrides, with types guessed from the text."""
    # In OmegaConf 2.3, which the original pins, `register_resolver` is an older function with other arguments.
    register: Any = OmegaConf.register_new_resolver if VERSION < (2, 4) else OmegaConf.register_resolver
    until_call_ends(_callers_resolver_restored())  # After `load_config`, ours must stay, since references are lazy.
    register("eval", calculate, replace=True)
    try:
        config = OmegaConf.merge({}, *(infer_types(dict(layer)) for layer in layers))
        for key, value in overrides.items():
            OmegaConf.update(config, key, infer_types(value))
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]:.200}") from error
    except RecursionError:
        raise UserError("the config's ${...} references are nested too deeply") from None
    check_growth(OmegaConf.to_container(config))
    assert isinstance(config, DictConfig)
    return config
