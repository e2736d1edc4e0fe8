"""Finds and reads the plans in which packages tell the doctor what to run."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from trainkeel.config.schema import load_config
from trainkeel.config.yaml_text import infer_types, read_yaml
from trainkeel.errors import UserError

T = TypeVar("T")
PLAN = "trainkeel-doctor.yaml"


@dataclass(frozen=True, kw_only=True)
class TrainerPlan:
    """One trainer. In a command, `{NAME}` stands for the folder of an earlier trainer."""

    command: str = ""  # The verb and its arguments at the tiny size, without --out.
    # What to check besides a short run.
    checks: tuple[Literal["agreement", "bf16", "resume", "compile"], ...] = ("agreement", "bf16", "resume", "compile")
    compared: str = ""  # Overrides for runs whose losses are compared. They turn off dropout.
    cuda_graph: str = ""  # The key that turns CUDA graphs on.
    mid: str = ""  # The verb and its arguments at a size that keeps a GPU busy.
    mid_on_cpu: str = ""  # Overrides that shorten that step for a CPU.
    jitted: str = ""  # For JAX, the dotted path from the trainer to the function whose FLOPs a step consists of.


@dataclass(frozen=True, kw_only=True)
class VerbPlan:
    """One use of a verb. In its command, `{out}` is its folder, `{NAME}` an earlier one, and `{device}` the device."""

    command: str = ""  # The verb and its arguments.
    csv: str = ""  # The text of a table that the command reads as input.csv.
    skip: str = ""  # Why the doctor cannot run this verb.
    cuda_graph: str = ""  # The key that turns CUDA graphs on. The .npz files in `{out}` are compared.


@dataclass(frozen=True, kw_only=True)
class Libraries:
    """What a package computes with."""

    framework: Literal["torch", "jax", "numpy"] = "numpy"
    requires: tuple[str, ...] = ()  # The other top-level modules without which the package is skipped.


@dataclass(frozen=True)
class Plan:
    """All that the doctor knows about the package `module`."""

    module: str
    libraries: Libraries
    trainers: dict[str, TrainerPlan]
    verbs: dict[str, VerbPlan]


def find_plans() -> dict[str, Path]:
    """Return the plan of each package on the import path, by the name of its command. Nothing is imported."""
    found: dict[str, Path] = {}
    for entry in sys.path:
        for path in Path(entry).absolute().glob(f"*/{PLAN}"):
            if path.parent.name.isidentifier():
                found.setdefault(path.parent.name.replace("_", "-"), path)  # As for an import, the first one counts.
    return dict(sorted(found.items()))


def read_plan(path: Path) -> Plan:
    """Read the plan at `path`, and raise a `UserError` that names the entry if it is not valid."""
    values = infer_types(read_yaml(path))
    trainers = _entries(TrainerPlan, values.pop("trainers", None), "trainers")
    verbs = _entries(VerbPlan, values.pop("verbs", {}), "verbs")
    if shared := sorted(trainers.keys() & verbs.keys()):
        raise UserError(f"{PLAN}: {shared[0]} names both a trainer and a verb")
    return Plan(path.parent.name, _load(Libraries, values, PLAN), trainers, verbs)


def _entries(schema: type[T], section: Any, name: str) -> dict[str, T]:
    if not isinstance(section, dict):
        raise UserError(f"{PLAN}: {name} must map names to entries")
    for key, entry in section.items():
        if not isinstance(entry, dict) or not (entry.get("command") or entry.get("skip")):
            raise UserError(f"{PLAN}: {name}.{key} has no command")
    return {key: _load(schema, entry, f"{PLAN}: {name}.{key}") for key, entry in section.items()}


def _load(schema: type[T], values: dict[str, Any], where: str) -> T:
    try:
        return load_config(schema, values)
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
