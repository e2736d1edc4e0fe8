"""The conditional priors that earlier releases of lsgm-utils stored still open."""

import json
import shutil
from pathlib import Path

import pytest

import lsgm_utils as lsgm
from tests.formats.conditional_samples import CONDITIONS, LATENTS, outputs
from trainkeel import open_checkpoint


@pytest.fixture(scope="module", params=["lsgm-utils-v1"])
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    shutil.unpack_archive(Path(__file__).parents[1] / "data" / "formats" / f"{request.param}.zip", folder)
    return folder


@pytest.mark.parametrize("suffix", ["", "-export"])
@pytest.mark.parametrize("kind", CONDITIONS)
def test_a_prior_computes_what_it_did(stored, kind, suffix):
    expected = json.loads((stored / "outputs.json").read_text())[kind]
    assert len({round(x, 3) for x in expected[::2]}) == 4  # Each condition must matter, or a mix-up would pass.
    assert outputs(kind, stored / f"{kind}{suffix}") == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("kind", CONDITIONS)
def test_a_run_continues_on_its_conditions(stored, kind, tmp_path, caplog):
    out = shutil.copytree(stored / kind, tmp_path / kind)
    options = {"config": open_checkpoint(out).about["config"], "overrides": ["run.steps=5"]}
    assert lsgm.train_prior(LATENTS, out, conditions=CONDITIONS[kind], **options)["step"] == 5
    assert "is at step 4" in caplog.text
    with pytest.raises(ValueError, match=r"conditions\.source is not what this run was trained on"):
        lsgm.train_prior(LATENTS, out, conditions=CONDITIONS[kind][::-1], **options)
