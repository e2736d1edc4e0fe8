"""When to collect and when to learn. Every rank has the same counts."""

import math
from collections.abc import Mapping
from typing import Any

from rl_tools.config import TrainConfig
from rl_tools.original.helpers.counters import Every
from rl_tools.training.collector import Collector
from trainkeel.errors import RunError, UserError
from trainkeel.ranks import Ranks


class Pace:
    """
    Attributes:
        actions: Taken so far, on all ranks.
        due: Updates that they call for and that have not been made.
        unlogged, recent: Summaries of the episodes that have ended since the last row, and of the last few.
        fault: What stopped an environment of any rank. All else is then as it was before that environment's step.
    """

    def __init__(self, config: TrainConfig, collector: Collector, ranks: Ranks) -> None:
        self.config, self.collector, self.ranks = config, collector, ranks
        self.actions, self.due, self._every = 0, 0, Every(config.actions_per_update)
        self.unlogged: list[dict[str, float]] = []
        self.recent: list[dict[str, float]] = []
        self.fault: Exception | None = None
        self._upcoming, self._rows = 0, 0  # The actions of the next tick, and the shortest replay's length.

    @property
    def env_steps(self) -> int:
        return self.actions * self.config.env.action_repeat

    @property
    def ready(self) -> bool:
        """Whether an update can be made."""
        return self.due > 0 and self._rows >= self.config.first_rows

    @property
    def out_of_budget(self) -> bool:
        env = self.config.env
        return env.steps is not None and (self.actions + self._upcoming) * env.action_repeat > env.steps

    def collect(self) -> None:
        """Until an update is due, the budget is spent, or an environment fails."""
        if not self._rows:
            self._agree(0, [], None)
        while not (self.ready or self.out_of_budget or self.fault):
            taken, actions = int(self.collector.running.sum()), self.collector.choose()
            try:
                ended = self.collector.tick(actions)
            except (RunError, UserError) as error:
                self._agree(0, [], error)
            else:
                self._agree(taken, ended, None)
            if self._rows >= self.config.first_rows:
                self.due += self._every(self.actions)

    def _agree(self, taken: int, ended: list[dict[str, float]], fault: Exception | None) -> None:
        ours = taken, ended, fault, int(self.collector.running.sum()), len(self.collector.replay)
        actions, episodes, faults, upcoming, rows = zip(*self.ranks.gather(ours), strict=True)
        self.actions, self._upcoming, self._rows = self.actions + sum(actions), sum(upcoming), min(rows)
        self.fault = next(filter(None, faults), None)
        if new := [summary for summaries in episodes for summary in summaries]:
            self.unlogged, self.recent = self.unlogged + new, (self.recent + new)[-self.config.eval.episodes :]

    def state_dict(self) -> dict[str, Any]:
        episodes = {"unlogged": self.unlogged, "recent": self.recent}
        return {"actions": self.actions, "due": self.due, "ratio": self._every.state_dict(), **episodes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.actions, self.due, self.unlogged, self.recent = (
            state[x] for x in ("actions", "due", "unlogged", "recent")
        )
        self._every.load_state_dict(state["ratio"])


def steps_to_spend_budget(config: TrainConfig, step: int, pace: Mapping[str, Any]) -> int:
    """`config.most_updates` for a run that is at `step`, perhaps by another train ratio."""
    left = (config.env.steps or 0) / config.env.action_repeat - pace["actions"]
    return math.ceil(step + pace["due"] + left / config.actions_per_update) + 1  # type: ignore[no-any-return]
