"""No output replaces an input, a run keeps its data, and no score is fitted on what it scores."""

import os
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from scipy.stats import entropy

import tokenizer_train as tt
from tokenizer_train.data.loader import Loader
from tokenizer_train.evaluation.tokens import encode_and_score
from trainkeel import RunConfig, UserError, open_checkpoint
from trainkeel.torch import Runtime
from trainkeel.vision import open_images
from trainkeel.vision.data.subsets import Subset

SHORT = ["run.steps=1", "eval.shown=0", "eval.images=2"]


@pytest.fixture(autouse=True)
def _in_a_folder_of_photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for level in range(8):
        folder = Path("photos", ("cats", "dogs")[level % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 30 * level).save(folder / f"{level}.bmp")


def train(out, source, *overrides):
    return tt.train(out, preset="tiny", overrides=[*SHORT, f"data.source={source}", "data.image_size=8", *overrides])


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_no_output_replaces_what_the_model_reads(refused):
    np.savez("held.npz", np.zeros((2, 8, 8), np.uint8))
    train("t", "photos", "data.eval_source=held.npz")
    tt.tokenize("t", "tokens.npz")
    tt.train_prior("t", "p", overrides=[*SHORT, "tokens.source=tokens.npz"])
    before = files()
    for verb in ("sample", "reconstruct", "tokenize"):
        for out in ("held.npz", "tokens.npz"):
            assert "is an input" in refused(verb, "p", "--out", out)
    for verb in ("sample", "reconstruct"):
        assert "would change the data" in refused(verb, "p", "--out", "photos/cats/new.png")
    assert "is an input" in refused(
        "reconstruct", "t", "data.source=photos", "data.eval_source=null", "--out", "held.npz"
    )
    assert "is an input" in refused(
        "fid", "photos", "photos", "--feature-weights=held.npz", "--save-statistics=held.npz"
    )
    assert "is an input" in refused("import", "photos", "--preset", "2d", "--out", "photos")
    assert "is an input" in refused("train-prior", "--from", "t", "--out", "photos")
    for out, message in (("photos", "is an input"), ("photos/cats", "holds images of")):
        assert message in refused("train", "--preset", "tiny", "data.source=photos", "--out", out)
    assert files() == before


def test_a_folder_that_is_named_like_the_built_in_data_takes_outputs(runs, command):
    for verb in ("sample", "reconstruct"):
        assert command(verb, runs / "2d-prior", "--n", 1, "--out", "sample/x.png")["n"] == 1


def test_a_run_that_lies_in_its_data_folder_continues_without_its_own_pictures():
    train("t", "photos", "eval.shown=2")
    for path in Path("t").iterdir():
        path.rename("photos" / path.relative_to("t"))
    assert list(Path("photos/media").rglob("*.png")) and len(open_images("photos")) == 8
    assert train("photos", "photos", "run.steps=2")["step"] == 2


def test_a_run_notices_other_pixels_in_files_of_the_same_size():
    train("t", "photos", "data.eval_fraction=0")
    Image.new("L", (8, 8), 255).save("photos/cats/0.bmp")
    with pytest.raises(UserError, match=r"the content of data\.source is not what this run was trained on"):
        train("t", "photos", "data.eval_fraction=0", "run.steps=2")


def test_a_run_that_began_without_a_table_s_labels_continues_without_them(caplog):
    train("t", "photos")
    tt.train_prior("t", "p", overrides=SHORT)
    rows = (f"{path.relative_to('photos')},{'ab'[int(path.stem) > 3]}" for path in Path("photos").rglob("*.bmp"))
    Path("photos/metadata.csv").write_text("\n".join(["file_name,label", *rows]))
    assert open_images("photos").classes == ("a", "b")
    assert train("t", "photos", "run.steps=2")["step"] == 2 and "is read as when this run began" in caplog.text
    assert tt.train_prior(None, "p", overrides=[*SHORT, "run.steps=2"])["step"] == 2
    assert open_checkpoint("p", "last").about["info"]["prior"]["classes"] == ["cats", "dogs"]
    Path("photos/metadata.csv").write_text("file_name,label\ncats/0.bmp,a")  # A new run would refuse it.
    assert "held-out" in tt.evaluate("p", overrides=["eval.samples=0"])["data"]


def test_a_run_that_began_on_a_tiff_s_first_series_continues_on_it(caplog):
    frames = np.random.default_rng(0).integers(0, 256, (2, 6, 8, 8), np.uint8)
    for steps, series in enumerate(frames, 1):
        tifffile.imwrite("a.tif", series, append=True)
        assert train("t", "a.tif", f"run.steps={steps}")["step"] == steps
    assert "is read as when this run began" in caplog.text and len(open_images("a.tif")) == 12


def test_names_that_are_not_utf_8(command):
    folder, run = os.fsdecode(b"pri\xe9r"), "t"
    Path("photos/cats").rename(Path("photos", folder))
    Path("photos").rename(folder)
    for steps in (1, 2):
        train(run, folder, f"run.steps={steps}")
    assert command("reconstruct", run, "--split", "all", "--out", "r.npz")["n"] == 8
    assert np.load("r.npz")["names"][-1] == f"{folder}/6.bmp"
    assert open_checkpoint(run).about["info"]["tokenizer"]["classes"] == ["dogs", folder]


def test_baselines_for_other_images_are_fitted_on_the_training_images(runs):
    test = open_images("sample:test")
    batch = test.load_batch(np.arange(60) * 1000 // 60)
    pixels = np.round(127.5 * batch["images"][:, 0] + 127.5).astype(np.uint8)
    np.savez("x.npz", x=pixels, y=batch["labels"], classes=test.classes)
    few = ["eval.fit_images=60", "eval.samples=4"]
    usual = tt.evaluate(runs / "2d-prior", overrides=[*few, "eval.test_images=60"])
    other = tt.evaluate(runs / "2d-prior", overrides=[*few, "data.source=x.npz"])
    for key in ("unigram_bits_per_token", "bigram_bits_per_token", "real_class_accuracy", "frechet_distance"):
        assert other[key] == pytest.approx(usual[key], rel=1e-3)
    assert other["baselines_fitted_on"] == "sample:train" and other["real_class_accuracy"] < 0.9


def test_baselines_are_left_out_where_only_the_scored_images_are_at_hand(caplog):
    train("t", "photos")
    tt.train_prior("t", "p", overrides=SHORT)
    tt.tokenize("t", "tokens.npz")
    Path("photos").rename("moved")
    Path("moved/cats/0.bmp").unlink()
    for keys in ([], ["data.eval_source=moved"]):
        scores = tt.evaluate("p", overrides=["data.source=moved", "eval.samples=4", *keys])
        assert [scores[key] for key in ("bigram_bits_per_token", "real_class_accuracy")] == [None, None]
        assert "scored images" in scores["frechet_features"] and 0 <= scores["class_accuracy"] <= 1
    scores = tt.evaluate("p", overrides=["tokens.source=tokens.npz", "data.eval_fraction=0", "eval.samples=0"])
    assert scores["unigram_bits_per_token"] is None and "baselines and real_class_accuracy are left out" in caplog.text


def test_the_entropies_of_the_code_are_of_one_distribution(runs):
    tokenizer, images = tt.load_model(runs / "prologue"), Subset(open_images("sample:test"), 40)
    found = encode_and_score(tokenizer, images, Loader(Runtime(RunConfig(device="cpu")), 16)).entropies()
    with torch.no_grad():
        encoding = tokenizer.quantize(torch.from_numpy(images.load_batch(np.arange(40))["images"]))
        p = tokenizer.semantic_quantizer.logits(encoding.prologue.latents).softmax(-1).numpy()
    visual = [entropy(np.bincount(ids), base=2) for ids in encoding.visual.ids.T]
    np.testing.assert_allclose(found["over all images"], [*entropy(p.mean(0), base=2, axis=1), *visual], atol=1e-4)
    np.testing.assert_allclose(found["given one image"], [*entropy(p, base=2, axis=2).mean(0), *[0] * 49], atol=1e-4)
