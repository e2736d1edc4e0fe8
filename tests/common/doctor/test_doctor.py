import json
import math
import os
import re
import signal
import subprocess
import time

import pytest

from tests.orphans import hung_processes, wait_until_gone
from tests.processes import ENV, ROOT, python, run
from trainkeel import run_doctor
from trainkeel.doctor import examination, system
from trainkeel.doctor.checks import KINDS, Failed, list_checks
from trainkeel.doctor.comparisons import compare
from trainkeel.doctor.findings import format_findings
from trainkeel.doctor.frameworks.base import Framework
from trainkeel.doctor.plan import PLAN, find_plans, read_plan
from trainkeel.doctor.resume import check_resume
from trainkeel.doctor.session import Session

HEALTHY = """
trainers:
  descent: {command: train}
verbs:
  write: {command: "act write {out}"}
  import: {skip: it needs a download}
"""


def by_name(findings):
    return {f"{row['check']} {row['subject']}".strip(): row for row in findings["rows"]}


def statuses(findings):
    return {name: row["status"] for name, row in by_name(findings).items()}


def test_a_package_on_pythonpath_passes_without_torch_or_jax(install):
    root = install("toy_package", HEALTHY)
    for name in ("torch", "jax"):
        (root / f"{name}.py").write_text("raise SystemExit('imported')")
    env = ENV | {"PYTHONPATH": root.name}  # It is relative, and the workers change their folder.
    table = run(python("-m", "trainkeel", "doctor", "toy-package"), env=env, cwd=root.parent).stdout
    rows = [[cell.strip() for cell in line.split("|")[2:-1]] for line in table.splitlines() if "| toy-package" in line]
    assert [row[:3] for row in rows] == [
        ["start", "", "passed"],
        ["train", "descent", "passed"],
        ["verbs", "write", "passed"],
        ["verbs", "import", "skipped"],
        ["agreement", "descent", "passed"],
        ["bf16", "descent", "skipped"],
        ["resume", "descent", "passed"],
        ["compile", "descent", "skipped"],
    ]
    assert all(row[-1] for row in rows if row[2] == "skipped")
    assert "5 passed, 0 failed, 3 skipped" in table and "- driver: " in table and "NumPy on cpu" in table
    assert os.listdir(root.parent) == [root.name]


def test_each_kind_of_fault_fails_its_own_row_and_shows_no_private_path(install, main, capsys):
    plan = """
    trainers:
      fast: {command: train fault=fast, checks: [agreement]}
      forgetful: {command: train fault=forgetful, checks: [agreement, resume]}
    verbs:
      raise: {command: "act raise {out}"}
      reader: {command: "act write {raise}"}
      crash: {command: "act crash {out}"}
      idle: {command: "act idle {out}"}
      write: {command: "act write {out}"}
    """
    root = install("toy", plan)
    assert main(["doctor", "toy", "--json"]) == 1
    text = capsys.readouterr().out
    found = {name: (row["status"], row["detail"]) for name, row in by_name(json.loads(text)).items()}
    for name, status, detail in [
        ("verbs raise", "failed", r"RuntimeError in __main__.py:\d+: .*…/toy/__main__.py or …/weights.bin"),
        ("verbs reader", "skipped", "needs the row verbs raise"),
        ("verbs crash", "failed", "signal 9"),
        ("verbs idle", "failed", "no file"),
        ("verbs write", "passed", ""),
        ("agreement fast", "failed", "loss is .* at step 1"),
        ("agreement forgetful", "passed", "equal"),
        ("resume forgetful", "failed", "in a run that was not killed"),
    ]:
        assert found[name][0] == status and re.search(detail, found[name][1]), (name, found[name])
    assert "Traceback" in by_name(json.loads(text))["verbs raise"]["log"]
    assert not any(private in text for private in (root.name, str(root.parent), str(ROOT), "secret/"))


def test_a_hang_is_killed_and_later_rows_run(install, tmp_path, monkeypatch):
    install("toy", f"trainers: {{descent: {{command: train}}}}\nverbs: {{hang: {{command: act hang {tmp_path}}}}}")
    monkeypatch.setitem(examination.LIMITS, "verbs", 3)
    findings = run_doctor(["toy"], checks=["verbs", "agreement"])
    assert statuses(findings) == {"start": "passed", "verbs hang": "failed", "agreement descent": "passed"}
    assert by_name(findings)["verbs hang"]["detail"] == "no answer within 3 s"
    wait_until_gone(hung_processes(tmp_path))


def test_on_an_accelerator_what_is_left_at_the_deadline_is_no_success(install, monkeypatch):
    install("toy", HEALTHY)
    run_round = examination.Examination.run

    def late(self, kinds, deadline):
        run_round(self, kinds, deadline if "start" in kinds else deadline - examination.TOTAL_SECONDS)

    monkeypatch.setattr(examination.Examination, "run", late)
    monkeypatch.setattr(examination.Examination, "device", property(lambda _: "cuda", lambda *_: None), raising=False)
    findings = run_doctor(["toy"])
    assert [name for name, status in statuses(findings).items() if status == "passed"] == ["start"]
    assert statuses(findings)["train descent"] == "unfinished" and not findings["ok"]
    table = format_findings(findings)
    assert "| UNFINISHED |" in table and re.match("INCOMPLETE.* add --check train --check", table.splitlines()[-1])


def test_a_package_that_leaves_the_gpu_idle_is_named_below_the_table(install, monkeypatch):
    install("toy", HEALTHY)
    monkeypatch.setattr(system, "_nvidia_driver", lambda: "NVIDIA 580, H100 (1 of them)")
    assert format_findings(run_doctor(["toy"], checks=["bf16"])).endswith("these ran on the CPU: toy.")


def test_ctrl_c_leaves_nothing_behind_and_blames_no_check(install, tmp_path):
    root = install("toy", f"trainers: {{a: {{command: train}}}}\nverbs: {{hang: {{command: act hang {tmp_path}}}}}")
    (scratch := tmp_path / "scratch").mkdir()
    env = ENV | {"PYTHONPATH": str(root), "TMPDIR": str(scratch)}
    command = python("-m", "trainkeel", "doctor", "toy", "--check", "verbs")
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as doctor:
        while doctor.poll() is None and not any(tmp_path.glob("hung_*")):
            time.sleep(0.05)
        doctor.send_signal(signal.SIGINT)
        assert "failed" not in doctor.communicate(timeout=60)[1]
    assert doctor.returncode == 130 and not os.listdir(scratch)
    wait_until_gone(hung_processes(tmp_path))


def test_on_an_accelerator_both_runs_of_the_resume_check_are_deterministic(install, tmp_path, monkeypatch):
    root = install("toy", HEALTHY)
    monkeypatch.setenv("PYTHONPATH", str(root))
    monkeypatch.setattr(Framework, "is_accelerator", True)
    (folder := tmp_path / "runs").mkdir()
    assert "bit for bit" in check_resume(Session(read_plan(root / "toy" / PLAN), Framework("cpu"), folder), "descent")
    assert ["deterministic: true" in path.read_text() for path in folder.glob("*/config.yaml")] == [True, True]


@pytest.mark.parametrize(
    ("plan", "status", "detail"),
    [
        (f"requires: [no_such_library]{HEALTHY}", "skipped", "not installed: no_such_library"),
        (f"framework: theano{HEALTHY}", "failed", "framework"),
        ("trainers: {a: {command: train, cheks: []}}", "failed", "trainers.a: .*cheks"),
        ("trainers: {a: {command: 'train --from {b}'}}", "failed", "a uses {b}"),
        ("trainers: {a: train}", "failed", "trainers.a has no command"),
    ],
)
def test_a_package_that_cannot_start_has_one_row(install, plan, status, detail):
    install("toy", plan)
    findings = run_doctor(["toy"])
    (row,) = findings["rows"]
    assert row["status"] == status and re.search(detail, row["detail"]) and not findings["ok"]


def test_bad_arguments(refused):
    assert "did you mean rl-tools?" in refused("doctor", "rl-tool")
    assert "did you mean resume?" in refused("doctor", "--check", "resum")
    assert "not a device" in refused("doctor", "--device", "cuda:x")


def test_a_comparison_refuses_what_is_not_finite_and_forgives_noise_near_zero():
    expected = [{"loss/a": 10.0, "loss/b": 1e-6, "gradient_norm": 0.01}]
    assert compare([expected[0] | {"loss/b": -1e-3}], expected, 0.01, "them") == "within 1.0e-03 of them"
    for wrong in ({"loss/a": math.nan}, {"loss/b": 0.1}, {"gradient_norm": 0.02}):
        with pytest.raises(Failed, match=next(iter(wrong))):
            compare([expected[0] | wrong], expected, 0.01, "them")


@pytest.mark.parametrize("main_file", sorted(ROOT.glob("packages/*/src/*/__main__.py")), ids=lambda p: p.parent.name)
def test_every_verb_of_every_package_is_in_its_plan(main_file, capsys):
    if (module := main_file.parent.name) == "trainkeel":
        return
    plan = read_plan(find_plans()[module.replace("_", "-")])
    assert {check.kind for check in list_checks(plan, KINDS)} >= set(KINDS) - {"graphs"}
    with pytest.raises(SystemExit):
        __import__(f"{module}.__main__", fromlist=["main"]).main(["--help"])
    verbs = set(re.findall(r"^    ([a-z-]+)", capsys.readouterr().out, re.MULTILINE)) - {"presets"}
    entries = plan.trainers | plan.verbs
    assert verbs == {(entry.command or name).split()[0] for name, entry in entries.items()}
