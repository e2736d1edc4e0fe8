import numpy as np
import PIL.Image
import pytest

import tokenizer_train as tt
from trainkeel.errors import UserError

SIZES = {"a.png": (41, 90), "a.jpg": (30, 30), "trip/b.png": (9, 200)}


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos/trip").mkdir(parents=True)
    for name, size in SIZES.items():
        PIL.Image.fromarray(np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)).save(
            tmp_path / "photos" / name
        )
    return tmp_path / "photos"


def pictures(folder):
    return {file.relative_to(folder).as_posix(): np.asarray(PIL.Image.open(file)) for file in folder.rglob("*.png")}


@pytest.mark.parametrize("variant", ["2d", "prologue"])
def test_each_picture_keeps_its_size_and_decodes_from_its_codes(runs, variant, photos, tmp_path, main):
    run = str(runs / variant)
    assert main(["reconstruct", run, "--full-size", "--source", str(photos), "--out", str(tmp_path / "whole")]) == 0
    assert main(["encode", run, "--source", str(photos), "--out", str(tmp_path / "codes")]) == 0
    assert main(["decode", run, "--source", str(tmp_path / "codes"), "--out", str(tmp_path / "decoded")]) == 0
    whole = pictures(tmp_path / "whole")
    assert sorted(x.shape for x in whole.values()) == sorted(SIZES.values()) and "trip/b.png" in whole
    np.testing.assert_equal(pictures(tmp_path / "decoded"), whole)


def test_a_picture_of_the_models_size_is_reconstructed_as_ever(runs, tmp_path):
    shape = tt.load_model(runs / "2d").shape
    images = np.random.default_rng(0).integers(256, size=(2, *shape[1:]), dtype=np.uint8)
    whole = tt.reconstruct(runs / "2d", tmp_path / "out", source=images, full_size=True)
    expected = tt.reconstruct(runs / "2d", source=images)
    np.testing.assert_allclose(pictures(tmp_path / "out")["000001.png"], expected["images"][1, ..., 0], atol=1)
    assert whole["psnr"] == pytest.approx(expected["psnr"], abs=1e-3)


def test_shrinking_is_reported(runs, photos, caplog, tmp_path, main, capsys):
    tt.reconstruct(runs / "2d", source=photos)
    assert "3 of 3 images are resized and cropped to" in caplog.text
    keys = ["data.image_size=16", "run.steps=1", "eval.shown=0"]
    assert main(["train", "--preset", "tiny", "--out", str(tmp_path / "run"), *keys]) == 0
    assert "4000 of 4000 images are resized and cropped to 16×16" in capsys.readouterr().err


def test_refusals(runs, photos, tmp_path):
    tt.encode(runs / "2d", tmp_path / "codes", source=photos)
    with pytest.raises(UserError, match="already holds"):
        tt.encode(runs / "2d", tmp_path / "codes", source=photos)
    with pytest.raises(UserError, match="encoded with other weights"):
        tt.decode(runs / "prologue", tmp_path / "out", source=tmp_path / "codes")
    file = dict(np.load(tmp_path / "codes/trip/b.npz"))
    np.savez(tmp_path / "codes/trip/b.npz", **file | {"codes": file["codes"].astype(int) + 10**6})
    with pytest.raises(UserError, match=r"b\.npz: id .* is outside the codebook"):
        tt.decode(runs / "2d", tmp_path / "out", source=tmp_path / "codes")
    tt.train(tmp_path / "1d", preset="tiny", overrides=["model.variant=1d", "run.steps=1", "eval.shown=0"])
    with pytest.raises(UserError, match=r"model\.variant=1d cannot take pictures at their own size"):
        tt.reconstruct(tmp_path / "1d", tmp_path / "out", source=photos, full_size=True)
    assert not (tmp_path / "out").exists()


def test_a_prior_on_native_crops_sees_new_ones_at_every_step(photos, tmp_path, monkeypatch):
    keys = {"run.steps": 3, "eval.shown": 0}
    data = {"source": str(photos), "crop": "native", "image_size": 8, "eval_fraction": 0}
    tt.train(tmp_path / "run", preset="tiny", overrides=keys | {"data": data})
    seen, encode = [], tt.Tokenizer.encode
    monkeypatch.setattr(tt.Tokenizer, "encode", lambda self, x, labels: seen.append(x) or encode(self, x, labels))
    tt.train_prior(tmp_path / "run", tmp_path / "prior", overrides=keys)
    assert len(np.unique(np.concatenate(seen), axis=0)) > 10 * len(SIZES)
