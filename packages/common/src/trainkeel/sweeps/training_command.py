"""The command line that all trials of a sweep share."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from trainkeel.config.overrides import Overrides, Sources, as_list
from trainkeel.config.schema import flatten, to_yaml
from trainkeel.config.yaml_text import infer_types, parse_value
from trainkeel.errors import UserError
from trainkeel.sweeps.space import Settings, Space, as_text, landmarks


@dataclass(frozen=True)
class TrainingCommand:
    """`python -m MODULE VERB`, with the options and overrides that do not vary."""

    module: str
    verb: str
    preset: str | None
    config_files: list[str]
    overrides: list[str]
    source: str | None
    allow_code: bool

    def __post_init__(self) -> None:
        if not all(part.isidentifier() for part in self.module.split(".")) or self.module.endswith(".py"):
            raise UserError(f"{self.module!r:.60} is not the name of a package or a module, as `python -m` takes it")
        if not re.fullmatch(r"\w[\w-]*", self.verb):
            raise UserError(f"{self.verb!r:.60} is not a verb; name one after the package, such as train")

    def for_trial(self, settings: Settings, out: Path) -> list[str]:
        """Return the command that starts or continues one trial."""
        own = [f"{key}={value}" for key, value in settings.items()]
        return [sys.executable, "-m", self.module, *self._arguments(), *own, f"--out={out}"]

    def resolve(self, space: Space, probe: Settings | None) -> tuple[Settings, dict[str, Any]]:
        """Have the package check its arguments and every value in `space`.

        Args:
            space: The varied keys.
            probe: The settings at which to resolve the config. The default is the first that the package accepts.

        Returns:
            Those settings, and the whole config at them, by dotted key.
        """
        values = {key: landmarks(each) for key, each in space.items()}
        request = {"module": self.module, "arguments": self._arguments(), "values": values, "probe": probe}
        program = [sys.executable, "-m", "trainkeel.sweeps.config_check"]
        done = subprocess.run(program, input=json.dumps(request), capture_output=True, text=True, errors="replace")
        name = f"{self.module} {self.verb}"
        if done.returncode:
            last = done.stderr.strip().rpartition("\n")[2]
            raise UserError(f"{name} --print-config failed: {last or f'exit status {done.returncode}'}")
        answer = json.loads(done.stdout.splitlines()[-1])
        if "error" in answer:
            raise UserError(f"{name}: {answer['error']}")
        start = re.search(r"^\w+:", answer["config"], re.MULTILINE)  # A module may print as it is imported.
        config = infer_types(parse_value(answer["config"][start.start() :], name)) if start else None
        if not isinstance(config, dict) or "run.seed" not in flatten(config):
            raise UserError(f"{name} --print-config shows no run.seed, so it is not a training command")
        return answer["probe"], flatten(config)

    def with_copied_files(self, folder: Path) -> Self:
        """Return the command with copies of its config files, so that a later edit cannot reach some of the trials."""
        copies = [shutil.copyfile(path, folder / f"copy-{n}.yaml") for n, path in enumerate(self.config_files)]
        return replace(self, config_files=list(map(str, copies)))

    def _arguments(self) -> list[str]:
        options = [f"--config={path}" for path in self.config_files]
        if self.preset is not None:
            options.append(f"--preset={self.preset}")
        if self.source is not None:
            options.append(f"--from={self.source}")
        if self.allow_code:
            options.append("--allow-code")
        return [self.verb, *options, *self.overrides]


def as_files(config: Sources, folder: Path) -> list[str]:
    """Return a path for each source of config. Mappings and config objects are written into `folder`."""
    paths = []
    for number, source in enumerate(as_list(config)):
        if not isinstance(source, str | os.PathLike):
            text, source = to_yaml(source), folder / f"config-{number}.yaml"
            source.write_text(text, "utf-8")
        elif Path(source).is_fifo() or Path(source).is_char_device():
            raise UserError(f"--config {source} is a pipe, which only one trial could read; save it as a file")
        paths.append(os.fspath(source))
    return paths


def as_arguments(overrides: Overrides) -> list[str]:
    """Return overrides as `key=value` strings."""
    if isinstance(overrides, Mapping):
        overrides = [f"{key}={as_text(value)}" for key, value in flatten(overrides).items()]
    for item in overrides:
        if not re.match(r"\s*\w[^=]*=", item):
            raise UserError(f"{item!r:.60} is not an override: expected key=value")
    return list(overrides)
