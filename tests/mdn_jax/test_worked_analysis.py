import re

import pytest

from tests.processes import ROOT


@pytest.mark.slow
def test_the_influenza_page_runs_and_agrees_with_a_particle_filter(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    page, names = (ROOT / "docs" / "mdn-jax" / "influenza.md").read_text("utf-8"), {}
    for block in re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        exec(compile(block, "influenza.md", "exec"), names)
    assert 0.03 < names["draws"].probabilities["model"]["erlang"][0] < 0.25
    betas = [names["within"][label]["beta"].mean() for label in ("exponential", "erlang")]
    assert betas == pytest.approx([1.918, 1.204], abs=0.13)
    assert names["both"].misfit_p_value[1] < 0.01 and "like observation two waves" in caplog.text
    assert abs(names["prior_check"].shares_below() - 0.5).max() < 0.49
    assert {path.name for path in tmp_path.iterdir()} == {"runs", "prior.png", "predictions.png", "models.pdf"}
