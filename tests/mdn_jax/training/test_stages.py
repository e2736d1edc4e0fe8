import pytest

import mdn_jax
from mdn_jax.training.stages import Course, Timetable


def stages(loss, has_copula=False, **overrides):
    """The stage of each step, for a validation loss given as a function of the step."""
    config = mdn_jax.train_config(
        overrides={"run.steps": 40, "optimizer": {"patience": 4, "trial_steps": 2} | overrides}
    )
    timetable = Timetable(config, has_copula, 10)
    course, seen = Course(timetable.first_stage()), ""
    for step in range(1, 41):
        seen += course.stage[0]
        course.record(loss(step))
        if (stage := timetable.next_stage(course, step)) == "done":
            break
        if stage != course.stage:
            course.enter(stage, step)
    return seen


def test_trials_come_first_and_the_copula_gets_its_share():
    assert stages(lambda step: -step) == "pprr" + "m" * 36
    assert stages(lambda step: -step, has_copula=True) == "pprr" + "m" * 16 + "c" * 20


def test_a_mixture_that_overfits_early_is_followed_by_one_component():
    assert stages(lambda step: step) == "pprr" + "m" * 5 + "s" * 5
    assert stages(lambda step: abs(step - 25)) == "pprr" + "m" * 25
    assert len(stages(lambda step: step, patience=0)) == 40


def test_the_rate_warms_up_and_decays_within_a_stage():
    timetable = Timetable(mdn_jax.train_config(overrides=["run.steps=100", "optimizer.warmup=9"]), True, 10)
    for course in (Course("main"), Course("copula", began=50)):
        first, last = (timetable.rates(course, course.began + step)["lr"] for step in (1, 50))
        assert [first[0], first[-1], last[-1]] == pytest.approx([1e-3, 1e-2, 1e-4], rel=0.01)
