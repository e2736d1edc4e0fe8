"""Random sequences of commands on one run folder, checked against a model of what must survive them."""

import shutil
import tempfile
from pathlib import Path
from unittest import mock

from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as explore

from tests.common import toys
from tests.common.training.test_loop import contents
from trainkeel import Checkpoints, Image, Trainer, UserError, fit, open_checkpoint, read_metrics, write_export

SCORES = {"early": lambda step: -abs(step - 2.2), "wavy": lambda step: step * 7 % 11}
FOREIGN = (
    "notes.txt",
    ".tmp-notes",
    "checkpoints/step_100/model.bin",
    "checkpoints/step_2/model.bin",
    "checkpoints/.tmp-mine/model.bin",
    "media/frames/0001.png",
    "media/picture/00009999.png",
    "tensorboard/events.out.tfevents.other",
)
keeps, metrics = st.sampled_from([1, 2, 3, 100]), st.sampled_from([None, *SCORES])


class Counter(Trainer):
    metric_modes = dict.fromkeys(SCORES, "max")

    def __init__(self):
        self.state = {"model": {"count": 0}}

    def step(self, step):
        self.state["model"]["count"] += 1
        return {"loss": 1 / step}

    def evaluate(self, step):
        return {"picture": Image([[step / 99]]), **{name: score(step) for name, score in SCORES.items()}}


def best_of(steps, metric):
    return {max(steps, key=lambda step: (SCORES[metric](step), step))} if metric and steps else set()


class RunFolder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.run = self.root / "run"
        self.whole = {}  # The rule under which each whole checkpoint was saved, by step.
        self.spared = set()  # Pairs of a step that an earlier rule kept, and the first step saved under the next.
        self.rows, self.foreign = set(), set()

    def teardown(self):
        shutil.rmtree(self.root)

    def path(self, step):
        return self.run / "checkpoints" / f"step_{step:08d}"

    @initialize(keep=keeps, metric=metrics)
    def begin(self, keep, metric):
        self.train(3, keep, metric)

    @rule(more=st.integers(0, 4), keep=keeps, metric=metrics)
    def train(self, more, keep, metric):
        """Continue the run with any rule of retention; with no more steps, the command is merely repeated."""
        start = max(self.whole, default=0)
        keys = {"steps": start + more, "keep": keep, "best_metric": metric or "null"}
        keys |= {"save_every": 1, "eval_every": 1}
        config = toys.configure(*(f"run.{key}={value}" for key, value in keys.items()))
        assert fit(Counter(), config, self.run)["step"] == start + more
        assert [row["step"] for row in read_metrics(self.run)] == list(range(1, start + more + 1))
        self.spared = {(step, since) for step, since in self.spared if since <= start}
        if more and self.whole:
            earlier_keep, earlier_metric = self.whole[start]
            spared = set(self.whole) if keep < earlier_keep else set()
            spared |= best_of(self.whole, earlier_metric) if metric != earlier_metric else set()
            self.spared |= {(step, start + 1) for step in spared}
        self.whole |= dict.fromkeys(range(start + 1, start + more + 1), (keep, metric))
        kept = {*sorted(self.whole)[-keep:], *best_of(self.whole, metric), *(step for step, _ in self.spared)}
        if more:
            # Whatever else is left may stay only for the file that the user has put into it.
            pruned = {step for step in self.whole.keys() - kept if self.path(step) / "mine" not in self.foreign}
            assert not any(self.path(step).exists() for step in pruned)
            self.whole = {step: saved_under for step, saved_under in self.whole.items() if step not in pruned}

    @rule()
    def repeat_with_another_seed(self):
        before = contents(self.run)
        try:
            fit(Counter(), toys.configure("run.seed=1", "run.best_metric=null"), self.run)
        except UserError as error:
            assert "run.seed" in str(error) and contents(self.run) == before
        else:
            raise AssertionError("another seed was accepted")

    @rule(data=st.data(), keep=keeps)
    def restore(self, data, keep):
        step = data.draw(st.sampled_from([None, *self.whole]))
        before, state = contents(self.run), {"model": {"count": 0}}
        Checkpoints(self.run / "checkpoints", keep).restore(state, step and open_checkpoint(self.run, step))
        assert state["model"]["count"] == (step or max(self.whole)) and contents(self.run) == before

    @rule(out=st.sampled_from(["export", "run", "run/checkpoints", "run/media/new"]))
    def export(self, out):
        before = contents(self.run)
        try:
            write_export(self.root / out, {"model": open_checkpoint(self.run).read("model")}, step=0)
        except UserError:
            assert out != "export"
        assert contents(self.run) == before

    @precondition(lambda self: len(self.whole) > 1)
    @rule(data=st.data(), name=st.sampled_from(["model.json", "config.json", "manifest.json"]))
    def damage(self, data, name):
        step = data.draw(st.sampled_from(sorted(self.whole)))
        (self.path(step) / name).write_text("{")
        del self.whole[step]

    @rule(name=st.sampled_from([None, *FOREIGN]))
    def add_a_foreign_file(self, name):
        path = self.run / name if name else self.path(min(self.whole)) / "mine"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("foreign")
        self.foreign.add(path)

    @invariant()
    def nothing_is_lost(self):
        for step in self.whole:
            assert open_checkpoint(self.path(step)).read("model") == {"count": step}
        rows = {line for path in self.run.rglob("metrics.jsonl") for line in path.read_text().splitlines()}
        assert self.rows <= rows
        self.rows = rows
        for path in list(self.foreign):
            if path.name == "mine" and not path.exists():  # It has moved with its damaged checkpoint.
                self.foreign.remove(path)
                moved = set(self.run.glob(f"checkpoints/damaged*-{path.parent.name}/mine")) - self.foreign
                self.foreign.add(path := moved.pop())
            assert path.read_text() == "foreign"


def test_no_sequence_of_commands_loses_a_kept_checkpoint_a_row_or_a_foreign_file():
    options = settings(max_examples=30, stateful_step_count=15, database=None, deadline=None)
    # Drawing the report and waiting for the disk would take most of the time.
    with mock.patch("trainkeel.training.loop.write_report"), mock.patch("os.fsync"):
        explore(seed(0)(RunFolder), settings=settings(options, suppress_health_check=list(HealthCheck)))
