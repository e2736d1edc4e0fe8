"""What defines a sweep, which trials that gives, and how a repeated command may differ from the first."""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from trainkeel.config.yaml_text import Text, infer_types, parse_value
from trainkeel.errors import UserError
from trainkeel.sweeps.space import Range, Settings, Space

MAX_TRIALS = 10_000
# These keys say where and how long a trial runs at a time, and what it keeps. They may change between commands.
FREE_KEYS = {
    f"run.{key}" for key in ("device", "max_minutes", "keep", "save_every", "save_in_background", "profile", "wandb")
}
UNSET = "(not set)"


@dataclass(frozen=True)
class Search:
    """The options of a search. Only `trials` may change when it continues."""

    trials: int
    seed: int
    parallel: int  # Trial n is chosen and pruned from the outcomes of the trials up to n - parallel.
    prune_after: int


@dataclass(frozen=True)
class Plan:
    """A sweep's definition, and the settings of its trials so far. A trial's number is its place in `trials`."""

    module: str
    verb: str
    source: str | None
    threads: int
    space: Space
    seeds: int
    search: Search | None
    probe: Settings  # The settings at which `config` was resolved.
    config: dict[str, Any]  # By dotted key. It shows a change of the preset, of a config file or of an override.
    trials: list[Settings] = field(default_factory=list)

    @property
    def size(self) -> int:
        """The number of trials in the whole sweep. A search has no more than there are different settings."""
        if self.search is None:
            return int(self._combinations()) * self.seeds
        return int(min(self.search.trials, self._combinations()))

    def is_whole(self, key: str) -> bool:
        """Return whether a range holds whole numbers. The key's type decides, or else how the range is written."""
        return isinstance(self.config.get(key, self.value(key, self.probe[key])), int)

    def value(self, key: str, text: str) -> Any:
        """Return what the text of an override means: a number, a list and so on, unless its key holds text."""
        if isinstance(self.config.get(key), str):
            return text
        return infer_types(parse_value(text, key) if text.startswith(("[", "{")) else Text(text))

    def identity(self, settings: Settings) -> tuple[str, ...]:
        """Return a value that is equal for equal settings, however they are ordered and spelled."""
        return tuple(self._spelling(key, settings[key]) for key in sorted(settings))

    def _spelling(self, key: str, text: str) -> str:
        value = self.value(key, text)
        return repr(int(value) if isinstance(value, float) and value.is_integer() else value)

    def _combinations(self) -> float:
        counts: list[float] = []
        for key, values in self.space.items():
            if isinstance(values, Range):
                counts.append(values.high - values.low + 1 if self.is_whole(key) else math.inf)
            else:
                counts.append(len(values))
        return math.prod(counts)

    def check(self) -> None:
        """Refuse a plan that cannot be run."""
        for key, values in self.space.items():
            if not isinstance(values, Range) and len({self._spelling(key, text) for text in values}) < len(values):
                raise UserError(f"--vary {key} has the same value twice: {', '.join(values):.200}")
        if self.size > MAX_TRIALS:
            raise UserError(f"the sweep has {self.size:,} trials, which is past the limit of {MAX_TRIALS:,}")
        if self.search and self.config.get("run.best_metric") is None:
            raise UserError("--search needs a metric that ranks the trials; set run.best_metric, and run.best_mode")

    def with_grid(self) -> "Plan":
        """Return the plan with every trial of the grid that it still lacks. A search adds its trials one by one."""
        if self.search:
            return self
        first, known = self.config["run.seed"], set(map(self.identity, self.trials))
        seeds = [str(seed) for seed in range(first, first + self.seeds)]
        lists = [values for values in self.space.values() if not isinstance(values, Range)]
        grid = (
            dict(zip(self.space, values, strict=True)) | {"run.seed": seed}
            for seed, *values in itertools.product(seeds, *lists)
        )
        return replace(self, trials=self.trials + [each for each in grid if self.identity(each) not in known])

    def continued_as(self, new: "Plan", named: Collection[str]) -> "Plan":
        """Return the plan that continues this one, with any further values, seeds or trials of `new`.

        Args:
            new: The plan of the repeated command.
            named: The keys that its overrides set.

        Raises:
            UserError: If `new` differs in any other way.
        """
        before, after = self._fixed(), new._fixed()
        for name in before:
            if before[name] != after[name]:
                _refuse(name, before[name], after[name])
        for key, values in self.space.items():
            old, now = self._members(key, values), self._members(key, new.space[key])
            if not old <= now or (self.search and old != now):
                _refuse(f"--vary {key}", _describe(values), _describe(new.space[key]))
        # A key that only the new config has, and that nobody has set, came with a later version of the package.
        for key in [*self.config, *(key for key in named if key in new.config)]:
            if key not in FREE_KEYS and self.config.get(key, UNSET) != new.config.get(key, UNSET):
                _refuse(key, self.config.get(key, UNSET), new.config.get(key, UNSET))
        if new.seeds < self.seeds:
            _refuse("--seeds", self.seeds, new.seeds)
        if self.search and new.search:
            if new.search.trials < self.search.trials:
                _refuse("--search", self.search.trials, new.search.trials)
            return replace(self, search=new.search)  # The order of its keys and values stays as it was.
        return replace(self, space=new.space, seeds=new.seeds).with_grid()

    def _fixed(self) -> dict[str, Any]:
        fixed = {
            "the command": f"{self.module} {self.verb}",
            "--from": self.source or UNSET,
            "the method": "a search" if self.search else "a grid",
            "the set of varied keys": ", ".join(sorted(self.space)) or "empty",
            "--threads": self.threads,
        }
        if search := self.search:
            fixed |= {"--search-seed": search.seed, "--parallel": search.parallel, "--prune-after": search.prune_after}
        return fixed

    def _members(self, key: str, values: list[str] | Range) -> set[str]:
        return {str(values)} if isinstance(values, Range) else {self._spelling(key, text) for text in values}


def _describe(values: list[str] | Range) -> str:
    return str(values) if isinstance(values, Range) else ",".join(values)


def _refuse(name: str, old: Any, new: Any) -> NoReturn:
    raise UserError(f"{name} was {old} in this sweep and cannot become {new}; for a new sweep, choose another --out")
