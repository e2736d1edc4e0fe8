"""The sweeps that earlier releases stored continue in this one."""

import json
import shutil

import pytest

import trainkeel.report
from tests.common.sweeps.toy import NAME
from tests.formats.sweep_samples import SWEEPS
from tests.processes import ROOT
from trainkeel import sweep


@pytest.mark.parametrize("sample", ["sweep-v1"])
@pytest.mark.parametrize(("name", "more"), [("grid", {}), ("search", {"search": 6})])
def test_a_sweep_keeps_its_trials_and_goes_on(sample, name, more, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(trainkeel.report, "write_report", lambda runs, out, **options: out)
    shutil.unpack_archive(ROOT / "tests" / "data" / "formats" / f"{sample}.zip", tmp_path)
    then = json.loads((tmp_path / "results.json").read_text())[name]
    now = sweep(NAME, tmp_path / name, **SWEEPS[name] | more)
    kept = len(then["trials"])
    assert now["trials"][:kept] == then["trials"] and now["best"]["value"] >= then["best"]["value"]
    assert [trial["error"] for trial in now["trials"][kept:]] == [None] * len(more) and now["status"] == "finished"
