"""The phases laid out over the steps of a run."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from tokenizer_train.phases.parsing import Phase, Target, effective_target, get_phase
from trainkeel.config import as_count


class Plan:
    """The phases, stretched in proportion to fill a run. Batch numbers and update counts follow from it.

    Args:
        phases: What `parse_phases` has returned.
        steps: The length of the run. Steps count from 1.
        gan_start: The number of first steps without the GAN flags or, if below 1, their share of the run.
    """

    def __init__(self, phases: Sequence[Phase], steps: int, gan_start: float = 0) -> None:
        total = sum(phase.num_steps for phase in phases)
        self.phases, self.steps = phases, steps
        self.gan_start = as_count(gan_start, steps)
        self.done = 0
        self._asked = repr((list(phases), float(gan_start)))
        self.ends = [end * steps // total for end in accumulate(phase.num_steps for phase in phases)]

    def state_dict(self) -> dict[str, Any]:
        return {"done": self.done, "ends": self.ends, "gan_start": self.gan_start, "of": self._asked}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Restore the plan. An extended run keeps the boundaries it has passed, so that it repeats no phase."""
        self.done = done = saved["done"]
        if saved["of"] == self._asked:
            passed = [end for end in saved["ends"][:-1] if end <= done]
            self.ends = passed + [max(end, done) for end in self.ends[len(passed) :]]
            self.gan_start = saved["gan_start"] if saved["gan_start"] < done else self.gan_start

    def at(self, step: int) -> tuple[int, Target]:
        """Return the index of a step's target in its cycle, and the target. Only index 0 draws a new batch."""
        _, entry, target, _ = get_phase(step - 1, self.phases, self.ends, self.gan_start)
        return entry, target

    def count(self, chosen: Callable[[int, Target], bool], step: int) -> int:
        """Count the steps from 1 to `step` for which `chosen(*self.at(step))` is true."""
        early = min(step, self.gan_start)
        with_gan = self._count(chosen, step, gan=True) - self._count(chosen, early, gan=True)
        return self._count(chosen, early, gan=False) + with_gan

    def _count(self, chosen: Callable[[int, Target], bool], step: int, gan: bool) -> int:
        """Count as if the GAN flags were allowed in all steps, or in none."""
        total = 0
        for phase, start, end in zip(self.phases, [0, *self.ends], self.ends, strict=False):
            cycles, rest = divmod(max(min(step, end) - start, 0), sum(phase.internal_steps))
            for entry, (target, repeats) in enumerate(zip(phase.targets, phase.internal_steps, strict=True)):
                if chosen(entry, effective_target(target, gan)):
                    total += cycles * repeats + min(max(rest, 0), repeats)
                rest -= repeats
        return total
