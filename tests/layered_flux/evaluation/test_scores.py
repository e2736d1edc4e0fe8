import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import layered_flux as lf
from layered_flux.designs.pictures import opaque
from layered_flux.evaluation.baselines import BASELINES, all_baselines
from layered_flux.evaluation.layer_scores import compare, summarise
from layered_flux.evaluation.published_scores import NAMES, mean_scores, score_design
from layered_flux.formats.samples import write_sample
from tests.layered_flux import stand_in
from tests.layered_flux.conftest import RECORDED
from trainkeel import UserError

TRUTH = RECORDED / "scoring/truth"


def square(colour, x, y, side=10):
    return lf.Layer.at(np.full((side, side, 4), colour, np.uint8), x, y)


def test_perfect_empty_and_tiny_layers_have_finite_scores():
    design = lf.Design(np.full((20, 20, 4), 255, np.uint8), (square((9, 9, 9, 255), 0, 0, 2), square(0, 5, 5)))
    found = mean_scores(score_design(design, design, design.boxes))
    assert found == {name: 100 if "PSNR" in name else 1 for name in NAMES}


def test_the_baselines_on_overlapping_squares():
    ramp = np.broadcast_to(np.arange(100, 220, 5, dtype=np.uint8)[:, None], (24, 24, 3))
    design = lf.Design(opaque(ramp), (square((255, 0, 0, 255), 2, 2), square((0, 0, 255, 255), 7, 7)))
    boxes = [(2, 2, 12, 12), (7, 7, 19, 17)]  # The second is 2 too wide.
    results = all_baselines(design.image, boxes)
    found = {name: {key: [] for key in NAMES} for name in results}
    for name, result in results.items():
        for key, value in score_design(design, result, boxes):
            found[name][key].append(value)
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


def test_psnr_and_ssim_are_scikit_images():
    rng = np.random.default_rng(0)
    a = np.repeat(rng.integers(256, size=(15, 31, 3), dtype=np.uint8), 10, 0)
    b = a.copy()
    b[70:] = (a[70:] + rng.normal(0, 9, a[70:].shape)).clip(0, 255)
    found = mean_scores(score_design(lf.Design(opaque(a), ()), lf.Design(opaque(b), ()), []))
    assert found["Composite SSIM"] == pytest.approx(structural_similarity(a, b, channel_axis=2), abs=1e-6)
    assert found["Composite PSNR"] == pytest.approx(peak_signal_noise_ratio(a, b))


def two_squares():
    """Black under white, each 20 pixels wide, of which 10×10 overlap."""
    layers = square((0, 0, 0, 255), 0, 0, 20), square(255, 10, 10, 20)
    return lf.Design(np.full((40, 40, 4), (51, 51, 51, 255), np.uint8), layers)


def test_a_hole_where_a_layer_was_hidden_and_a_wrong_background_are_measured():
    truth = two_squares()
    holed = truth.layers[0].pixels.copy()
    holed[10:, 10:] = 0
    result = lf.Design(opaque(np.zeros((40, 40, 3), np.uint8)), (lf.Layer.at(holed, 0, 0), truth.layers[1]))
    assert summarise([compare(truth, result, True)]) == pytest.approx(
        {
            "alpha_iou": (0.75 + 1) / 2,
            "layer_psnr": (10 * np.log10(16) + 50) / 2,
            "hidden_psnr": 10 * np.log10(4),
            "background_psnr": 20 * np.log10(5),
            "restack_mae": 51 * 900 / 1600,
            "restack_psnr": -10 * np.log10(0.04 * 900 / 1600),
            **{"good_layers": 0.5, "good_designs": 0, "recall": 1, "precision": 1, "f1": 1, "order": 1},
        },
        rel=1e-5,
    )


def test_layers_are_paired_by_overlap_and_what_is_extra_or_spilt_counts():
    truth = two_squares()
    wider = lf.Layer.at(np.full((20, 25, 4), 255, np.uint8), 10, 10)
    score = compare(truth, replace(truth, layers=(wider, square(255, 35, 0, 5), truth.layers[0])), False)
    assert [(layer.partner, layer.alpha_iou) for layer in score.layers] == [(2, 1), (0, 0.8)]
    assert score.layers[1].layer_psnr == pytest.approx(10 * np.log10(4))
    assert [summarise([score])[name] for name in ("order", "precision", "f1")] == [0, 2 / 3, 0.8]


def test_score_takes_nothing_on_trust_and_needs_no_true_boxes(tmp_path, monkeypatch):
    (sample := tmp_path / "truth/poster").mkdir(parents=True)
    write_sample(truth := stand_in.install(monkeypatch).truth, sample)
    shutil.copy(sample / "whole_image.png", tmp_path / "poster.png")
    lf.decompose(tmp_path / "poster.png", out=tmp_path / "out", boxes=truth.boxes[:0:-1])
    honest = lf.evaluate(sample.parent, tmp_path / "out")
    assert (honest["paired"], honest["predicted_layers"], honest["precision"]) == ({"assignment": 1}, 2, 1)
    assert honest["alpha_iou"] == honest["Mask IoU"] == pytest.approx(2 / 3)
    assert {kind: found["alpha_iou"] for kind, found in honest["by_type"].items()} == {"shape": 0.5, "text": 1}
    shutil.copy(tmp_path / "poster.png", tmp_path / "out/poster/merged.png")
    (tmp_path / "out/poster/inference_meta.json").write_text(json.dumps({"boxes": [[0, 0, 1, 1]] * 5}))
    assert lf.evaluate(sample.parent, tmp_path / "out") == honest and honest["Composite PSNR"] < 10


def test_eval_of_a_poster_run_agrees_with_scoring_its_files(tmp_path, command):
    lf.train(model := tmp_path / "run", preset="tiny-poster", overrides={"run.steps": 1, "eval.shown": 0})
    (sample := tmp_path / "truth/poster").mkdir(parents=True)
    write_sample(stand_in.poster(), sample)
    command("decompose", sample.parent, "--model", model, "--out", tmp_path / "out")
    files = command("score", sample.parent, tmp_path / "out")
    direct = command("eval", model, f"data.source={sample.parent}")
    assert files == {key: direct[key] for key in files} and files["alpha_iou"] > 0.5
