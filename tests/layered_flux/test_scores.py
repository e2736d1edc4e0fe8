import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import layered_flux as lf
from layered_flux.evaluation.baselines import BASELINES
from layered_flux.evaluation.scores import NAMES, score_design
from layered_flux.pictures import opaque
from tests.layered_flux.conftest import RECORDED
from trainkeel import UserError

TRUTH = RECORDED / "scoring/truth"


def square(colour, x, y, side=10):
    return lf.Layer.at(np.full((side, side, 4), colour, np.uint8), x, y)


def test_perfect_empty_and_tiny_layers_have_finite_scores():
    design = lf.Design(np.full((20, 20, 4), 255, np.uint8), (square((9, 9, 9, 255), 0, 0, 2), square(0, 5, 5)))
    assert score_design(design, design, design.boxes).means() == {name: 100 if "PSNR" in name else 1 for name in NAMES}


def test_the_baselines_on_overlapping_squares():
    ramp = np.broadcast_to(np.arange(100, 220, 5, dtype=np.uint8)[:, None], (24, 24, 3))
    design = lf.Design(opaque(ramp), (square((255, 0, 0, 255), 2, 2), square((0, 0, 255, 255), 7, 7)))
    boxes = [(2, 2, 12, 12), (7, 7, 19, 17)]  # The second is 2 too wide.
    found = {
        name: score_design(design, method(design.image, boxes), boxes).values for name, method in BASELINES.items()
    }
    assert found["crop"]["Mask IoU"] == [1, 100 / 120]
    assert found["colour key"]["Mask IoU"] == [1, 1]
    assert found["commonest colour"]["Mask IoU"] == [0.75, 1]
    assert found["colour key"]["Layer PSNR"] == pytest.approx([-10 * np.log10(0.25 * 2 / 3), 100])


def test_results_of_another_size_and_missing_ones(tmp_path):
    results = shutil.copytree(RECORDED / "scoring/predicted", tmp_path / "results")
    for path in results.glob("*/*.json"):
        path.unlink()
    before = lf.evaluate(TRUTH, results)
    for path in results.glob("*/*"):
        with Image.open(path) as image:
            image.resize((2 * image.width, 2 * image.height), Image.Resampling.LANCZOS).save(path)
    assert lf.evaluate(TRUTH, results)["Mask IoU"] == pytest.approx(before["Mask IoU"], abs=0.03)
    (results / "sample_000001/layer_2_rgba.png").unlink()
    with pytest.raises(UserError, match=r"layer_2_rgba\.png"):
        lf.evaluate(TRUTH, results)
    shutil.rmtree(results / "sample_000002")
    with pytest.raises(UserError, match="sample_000002 is missing"):
        lf.evaluate(TRUTH, results)


def test_fid_on_request():
    class Brightness(torch.nn.Module):
        def forward(self, images):
            return images.mean((1, 2, 3))[:, None]

    def brightness(pattern):
        return np.array(
            [np.mean(Image.open(path).convert("RGB")) / 127.5 - 1 for path in sorted(RECORDED.glob(pattern))]
        )

    assert "Layer FID" not in lf.evaluate(TRUTH, RECORDED / "scoring/predicted")
    scores = lf.evaluate(TRUTH, RECORDED / "scoring/predicted", features=Brightness())
    a, b = brightness("scoring/truth/*/whole_image.png"), brightness("scoring/predicted/*/merged.png")
    want = (a.mean() - b.mean()) ** 2 + (a.std(ddof=1) - b.std(ddof=1)) ** 2
    assert scores["Composite FID"] == pytest.approx(want, rel=1e-2) and scores["Layer FID"] > 0


def test_eval_agrees_with_scoring_the_files_of_decompose(run, tmp_path, command):
    command("synth", "--preset", "tiny", "--n", 4, "--out", truth := tmp_path / "truth", "synth.seed=5")
    command("export", run, "--out", tmp_path / "export")
    command("decompose", truth, "--model", tmp_path / "export", "--out", tmp_path / "out")
    files, direct = command("score", truth, tmp_path / "out"), command("eval", run, f"data.source={truth}")
    assert files == {key: direct[key] for key in files}
    assert set(NAMES) < files.keys() and list(files["baselines"]) == list(BASELINES) and files["designs"] == 4
