"""The report's means over seeds, on run folders whose numbers are known."""

import base64
import json

import numpy as np
import pytest
import yaml
from matplotlib.figure import Figure
from scipy.stats import sem

from tests.common.report.test_report import HOSTILE, Page
from tests.common.toys import Regression, train
from trainkeel import UserError, write_report
from trainkeel.report.curves import COLOURS, GREY, _plot
from trainkeel.report.runs import read_runs
from trainkeel.report.seeds import group_seeds


def write_run(folder, seed, rows=({"step": 1, "loss": 1},), status="finished", about=None, run=None, **config):
    folder.mkdir()
    (folder / "config.yaml").write_text(yaml.safe_dump({"run": {"seed": seed, **(run or {})}, "lr": 1} | config))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    metrics = {name: value for name, value in rows[-1].items() if name != "step"}
    (folder / "results.json").write_text(json.dumps({"status": status, "metrics": metrics}))
    if about:
        (checkpoint := folder / "checkpoints" / "step_00000001").mkdir(parents=True)
        (checkpoint / "config.json").write_text(json.dumps(about))


def groups(folder):
    return ["".join(run.name for run in setting.runs) for setting in group_seeds(read_runs([folder]))]


@pytest.fixture
def drawn(monkeypatch):
    """The axes of each plot that a report draws."""
    _plot.cache_clear()
    found, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (found.append(self.axes[0]), save(self, *a, **k)))
    return found


def test_only_the_seed_and_incidental_keys_may_differ(tmp_path):
    write_run(tmp_path / "a", 0)  # As from a release that had no run.patience.
    write_run(tmp_path / "b", 1, run={"device": "cuda:1", "keep": 5, "patience": 0, "eval_every": 7})
    write_run(tmp_path / "c", 2, lr=2)
    write_run(tmp_path / "d", 3, run={"precision": "bf16"})
    write_run(tmp_path / "e", 4, run={"patience": 2, "eval_every": 7})
    write_run(tmp_path / "f", 5, run={"patience": 2, "eval_every": 9})
    assert groups(tmp_path) == ["ab", "c", "d", "e", "f"]


def test_a_repeated_seed_is_no_further_sample(tmp_path):
    for name, seed, source in zip("abcd", [0, 1, 0, 1], "xxyy", strict=True):
        write_run(tmp_path / name, seed, about={"identity": {"--from": source}})
    write_run(tmp_path / "e", 0, lr=2)
    write_run(tmp_path / "f", 0, lr=2)
    assert groups(tmp_path) == ["ab", "cd", "e", "f"]


def test_the_table_has_the_standard_error_of_the_finished_seeds(tmp_path):
    values = [1.0, 2.0, 6.0]
    for seed, value in enumerate(values):
        write_run(tmp_path / f"a{seed}", seed, [{"step": 1, "loss": value}], lr=HOSTILE)
        write_run(tmp_path / f"b{seed}", seed, [{"step": 1, "loss": value}], "finished" if seed else "interrupted")
    page = Page(write_report(tmp_path))
    assert f"3 ± {sem(values):.2g}" in page.text and "4 ± 2 (2 of 3 seeds)" in page.text
    assert f"lr={HOSTILE}" in page.text and "script" not in page.tags


def test_the_mean_against_a_counter_covers_what_all_seeds_cover(tmp_path, drawn):
    slopes, counter = np.array([1.0, 2.0, 6.0]), r"$\frames$"
    for seed, slope in enumerate(slopes):
        frames = {step: step * (10 + seed) for step in range(1, 5)}
        write_run(tmp_path / str(seed), seed, [{"step": s, counter: n, "score": slope * n} for s, n in frames.items()])
    page = Page(write_report(tmp_path, against=counter))
    (axes,) = drawn
    x, mean = axes.lines[-1].get_data()
    assert (x[0], x[-1]) == (12, 40) and mean == pytest.approx(3 * x)
    x, edge = axes.collections[0].get_paths()[0].vertices.T
    assert np.abs(edge - 3 * x) == pytest.approx(sem(slopes) * x)
    assert max(line.get_xdata()[-1] for line in axes.lines) == 48  # The longest seed is still shown to its end.
    assert counter in base64.b64decode(page.images["score"].partition(",")[2]).decode()


@pytest.mark.parametrize(("mode", "best"), [("max", range(11, 1, -1)), ("min", range(10))])
def test_of_many_settings_only_the_best_have_colours(tmp_path, drawn, mode, best):
    for n in range(12):
        write_run(tmp_path / f"{n:02d}", 0, [{"step": 1, "loss": n}], about={"ranking": ["loss", mode]}, lr=n)
    page = write_report(tmp_path).read_text()
    lines = [(line.get_color(), line.get_ydata()[0]) for line in drawn[0].lines]
    assert [colour for colour, _ in lines[:2]] == [GREY] * 2 and lines[2:] == list(zip(COLOURS, best, strict=True))
    assert all(f'{colour}"></span>{n:02.0f}<' in page for colour, n in lines[2:]) and "The best 10 settings" in page


def test_time_adds_up_the_logged_speeds(tmp_path, drawn):
    speeds = {10: 5.0, 20: 2.0, 25: 1.0}
    write_run(tmp_path / "a", 0, [{"step": s, "loss": 1, "time/steps_per_second": v} for s, v in speeds.items()])
    write_run(tmp_path / "other kind", 0, width=3)
    write_report(tmp_path, against="time")
    assert list(drawn[0].lines[0].get_xdata()) == [2, 7, 12]
    assert [axes.get_xlabel() for axes in drawn] == ["seconds of training"] * 2 + ["step"]


def test_seeds_without_a_common_range_are_drawn_apart(tmp_path, drawn):
    for seed in (0, 1):
        write_run(tmp_path / str(seed), seed, [{"step": 1 + seed, "loss": 5}])
    write_report(tmp_path)
    assert [point for line in drawn[0].lines for point in line.get_xydata().tolist()] == [[1, 5], [2, 5]]


@pytest.mark.parametrize(
    ("against", "message"), [("frame", "did you mean frames"), ("loss", "falls in a"), ("time", "no run has logged")]
)
def test_a_bad_axis_is_refused_before_anything_is_written(tmp_path, against, message):
    write_run(tmp_path / "a", 0, [{"step": 1, "loss": 2, "frames": 1}, {"step": 2, "loss": 1, "frames": 2}])
    with pytest.raises(UserError, match=message):
        write_report(tmp_path, csv=tmp_path / "runs.csv", against=against)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_a_section_says_what_was_trained(tmp_path, monkeypatch):
    monkeypatch.setattr("trainkeel.training.loop.write_report", lambda folders: None)
    monkeypatch.setattr(Regression, "info", {"package": HOSTILE, "preset": "small"})
    monkeypatch.setattr(Regression, "identity", {"name": "a fingerprint"})
    best = [train(tmp_path / str(seed), f"run.seed={seed}", "run.steps=10")["best"]["value"] for seed in (0, 1)]
    page = Page(write_report(tmp_path))
    assert f"These 2 runs of {HOSTILE} trained a model from the preset small on name=toy for 10 steps" in page.text
    assert "eval/error, for which lower is better" in page.text and "script" not in page.tags
    assert f"{np.mean(best):.5g} ± {sem(best):.2g}" in page.text


def test_a_page_that_is_written_again_plots_only_what_has_changed(tmp_path, drawn):
    write_run(tmp_path / "a", 0, [{"step": 1, "loss": 1, "other": 2}])
    first = write_report(tmp_path / "a").read_text()
    assert write_report(tmp_path / "a").read_text() == first and len(drawn) == 2
    with (tmp_path / "a" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "loss": 0.5}\n')
    write_report(tmp_path / "a")
    assert len(drawn) == 3 and list(drawn[2].lines[0].get_ydata()) == [1, 0.5]
