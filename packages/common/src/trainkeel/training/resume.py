"""Checks what may differ between a run's checkpoint and the command that continues it."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from trainkeel.checkpoints.checkpoint import Checkpoint
from trainkeel.checkpoints.serialization import State
from trainkeel.config.schema import fixed_keys, flatten, to_dict
from trainkeel.errors import UserError
from trainkeel.io.atomic import to_json

log = logging.getLogger(__name__)
Settings = dict[str, list[dict[str, Any]]]
UNSET = "(not set)"


def check_changes(
    checkpoint: Checkpoint, config: Any, identity: Mapping[str, str], state: State, processes: int
) -> None:
    """Refuse a change of a fixed key or of the data, and warn about every other change."""
    about, advice = checkpoint.about, "to start a new run, choose another --out"
    old, new = flatten(about.get("config", {})), flatten(to_dict(config))
    # The keys inside a mapping are the user's, so one that comes or goes is a change. Any other key that the
    # checkpoint lacks came with a later version, whose default keeps the old behaviour.
    for mapping in _mapping_keys(config):
        if any(f"{key}.".startswith(f"{mapping}.") for key in old):
            inner = sorted(key for key in {*old, *new} if key.startswith(f"{mapping}."))
            old, new = dict.fromkeys(inner, UNSET) | old, dict.fromkeys(inner, UNSET) | new
    changed = [key for key in new if key in old and old[key] != new[key]]
    for key in changed:
        if any(f"{key}.".startswith(f"{fixed}.") for fixed in fixed_keys(config)):
            raise UserError(f"{key} was {old[key]} in this run and cannot become {new[key]}; {advice}")
    # A package's config class may say, in words for the user, what each key of its identity stands for.
    subjects: Mapping[str, str] = getattr(config, "_identity_subjects", {})
    for key, fingerprint in identity.items():
        if about.get("identity", {}).get(key, fingerprint) != fingerprint:
            raise UserError(f"{subjects.get(key, key)} is not what this run was trained on; {advice}")
    if changed and (missing := [name for name in state if name not in checkpoint]):
        needs = f"needs {missing[0]}, which this run has not kept"
        raise UserError(f"changing {', '.join(changed)} {needs}; start a new run from it with run.init_from")
    for key in changed:
        idle = checkpoint.step >= config.run.steps or key == "run.init_from"
        effect = f", to no effect: the run is already at step {checkpoint.step}" if idle else ""
        if key == "batch_size" and not idle:
            effect = ": in data that is read in epochs the position moves, so examples come again or are skipped"
        log.warning("%s changes from %s to %s%s", key, old[key], new[key], effect)
    if about["processes"] != processes:
        log.warning(
            "the number of processes changes from %d to %d: the resume is not exact", about["processes"], processes
        )


def _mapping_keys(section: Any, prefix: str = "") -> Iterator[str]:
    """Yield the dotted keys whose values are mappings, such as a factory's keyword arguments."""
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if isinstance(value, Mapping):
            yield prefix + field.name
        elif dataclasses.is_dataclass(value):
            yield from _mapping_keys(value, f"{prefix}{field.name}.")


def optimizer_settings(state: State) -> Settings:
    """Return the settings of each torch optimizer in the state, before a checkpoint overwrites them."""
    groups = {name: getattr(part, "param_groups", None) for name, part in state.items()}
    return {name: [_settings(group) for group in found] for name, found in groups.items() if found}


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if isinstance(value, int | float | tuple)}


def apply_new_settings(state: State, then: Settings, now: Settings) -> None:
    """Reapply the settings that the user has changed, since loading an optimizer restores its saved ones."""
    for name in then.keys() & now.keys():
        for group, old, new in zip(state[name].param_groups, then[name], now[name], strict=True):  # type: ignore[union-attr]
            for key in (key for key in new if key in old and to_json(old[key]) != to_json(new[key])):
                if key in ("lr", "initial_lr") and "initial_lr" in group:
                    raise UserError(f"{name}.lr cannot change on resume: its scheduler's saved state would undo that")
                group[key] = new[key]
