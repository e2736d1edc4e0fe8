"""The checks that run a trainer or a verb as a user would."""

from trainkeel.checkpoints.opening import open_checkpoint
from trainkeel.doctor.checks import Failed, Skipped
from trainkeel.doctor.session import STEPS, Session
from trainkeel.logs.metrics import read_metrics


def check_train(session: Session, name: str) -> str:
    """Train briefly in the default precision. The loop itself refuses a loss that is not finite."""
    out = session.folder / name
    session.call(session.training(session.plan.trainers[name].command, out))
    checkpoint = open_checkpoint(out, "last")
    if checkpoint.step != STEPS or len(read_metrics(out)) < STEPS:
        raise Failed(f"the run has saved step {checkpoint.step} and logged {len(read_metrics(out))} of {STEPS} steps")
    precision = checkpoint.about["config"]["run"]["precision"]
    return f"{STEPS} steps" + ("" if precision == "auto" else f" in {precision}")


def check_verb(session: Session, name: str) -> str:
    """Run a verb, and see that it writes something if it was given a place to write."""
    verb, out = session.plan.verbs[name], session.folder / name
    if verb.skip:
        raise Skipped(verb.skip)
    out.mkdir()
    if verb.csv:
        (session.folder / "input.csv").write_text(verb.csv, "utf-8")  # That is the worker's current folder.
    session.call(session.arguments(verb.command, out))
    if "{out}" in verb.command and not any(path.is_file() for path in out.rglob("*")):
        raise Failed("the command has written no file")
    return ""
