"""Finding the config files and overrides that are in the original project's style, and replacing them."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from tokenizer_train.original.translation import keys
from tokenizer_train.original.translation.translate import Translator, Values
from tokenizer_train.original.translation.yaml_files import merge, split_override
from trainkeel.config import Overrides, Sources, as_list, flatten, read_yaml
from trainkeel.errors import UserError
from trainkeel.scopes import restores_settings

log = logging.getLogger(__name__)
Translate = Callable[[Translator], Values]


@restores_settings
def translate_layers(
    sources: Sources, overrides: Overrides, translate: Translate, own_keys: set[str]
) -> tuple[list[Any], Overrides]:
    """Replace the layers in the original's style, and the overrides of their keys, by one layer in ours.

    Args:
        sources: Files, mappings or configs, in either style.
        overrides: Overrides in either style.
        translate: The method of `Translator` for the stage.
        own_keys: The top-level keys of this package's configs.

    Returns:
        The layers and the remaining overrides, all in this package's style.
    """
    layers = split_sources(sources)
    read = [_read_if_original(layer, own_keys) for layer in layers]
    originals = [values for values in read if values is not None]
    if not originals:
        return layers, overrides
    known = keys.TOP_LEVEL.union(*originals)
    pairs = list(overrides.items() if isinstance(overrides, Mapping) else map(split_override, overrides))
    their_overrides = {key: value for key, value in pairs if key.partition(".")[0] in known}
    config = merge(originals, their_overrides)
    _report_unknown_keys(config, their_overrides)

    translated = translate(Translator(config))
    kept = [layer for layer, values in zip(layers, read, strict=True) if values is None]
    kept.insert(read.index(originals[0]), translated)
    if their_overrides and kept[-1] is not translated:
        # An override must also win over later layers in our style, so the keys that it sets are repeated at the end.
        without = _try_translating(translate, merge(originals, {}))
        alone = _try_translating(translate, merge([], their_overrides))
        kept.append({key: x for key, x in translated.items() if key in alone or without.get(key, x) != x})
    if isinstance(overrides, Mapping):
        return kept, {key: value for key, value in pairs if key not in their_overrides}
    return kept, [item for item, (key, _) in zip(overrides, pairs, strict=True) if key not in their_overrides]


def split_sources(config: Sources) -> list[Any]:
    """List a config's sources. `a.yaml,b.yaml` means two files, as in the original project's scripts."""
    sources: list[Any] = []
    for source in as_list(config):
        sources += source.split(",") if isinstance(source, str) and not Path(source).exists() else [source]
    return sources


def _report_unknown_keys(config: DictConfig, overrides: Mapping[str, Any]) -> None:
    """Refuse an unknown key among the overrides, and warn of one in a file. A key that is referred to is known."""
    written: Any = OmegaConf.to_container(config)
    for key in flatten(written):
        if not keys.is_known(key) and f"${{{key}}}" not in str(written):
            if key in overrides:
                raise UserError(f"unknown key {key} of the original's config")
            log.warning("%s is not a key of the original that is known here; it has no effect", key)


def _try_translating(translate: Translate, config: DictConfig) -> Values:
    try:
        return translate(Translator(config))
    except UserError:
        return {}


def _read_if_original(layer: Any, own_keys: set[str]) -> Mapping[str, Any] | None:
    """Return a layer's values if its keys show it to be in the original's style, and otherwise None."""
    if dataclasses.is_dataclass(layer):
        return None
    values: Any = OmegaConf.to_container(layer) if isinstance(layer, DictConfig) else layer
    values = values if isinstance(values, Mapping) else read_yaml(layer)
    # Both styles have batch_size and phases, so these tell nothing.
    names = {str(key).partition(".")[0] for key in values} - {"batch_size", "phases"}
    theirs, ours = names & keys.TOP_LEVEL, names & own_keys
    if len(theirs) > len(ours) > 0:
        origin = "" if isinstance(layer, Mapping) else f"{layer}: "
        advice = "give it as an override or in a file of its own"
        raise UserError(f"{origin}{min(ours)} is not a key of the original; {advice}")
    return values if theirs and not ours else None
