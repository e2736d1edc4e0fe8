import numpy as np
import PIL.Image
import pytest
import torch

import lsgm_utils as lsgm
from tests.lsgm_utils.own import SMALL, SMALL_PRIOR, Pooling, pictures
from trainkeel.errors import UserError

pytestmark = pytest.mark.usefixtures("no_report")
PHOTO = np.random.default_rng(0).integers(256, size=(1, 44, 72, 3), dtype=np.uint8)
CONVOLUTIONAL = {"model.light": {"channels": [4], "hidden": [], "latents": 2, "convolutional": True}}
TWO_SCALES = {"model.nvae": {"num_latent_scales": 2, "num_preprocess_blocks": 1}, "data.image_size": 8}


def written(folder):
    return np.asarray(PIL.Image.open(folder / "000000.png"))


def test_a_convolutional_vae_gives_in_tiles_what_it_gives_in_one_piece(tmp_path):
    lsgm.train(tmp_path / "vae", data=pictures(side=32), overrides=SMALL | CONVOLUTIONAL)
    lsgm.reconstruct(tmp_path / "vae", tmp_path / "out", source=PHOTO, full_size=True)
    vae = lsgm.load_model(tmp_path / "vae").vae
    mu, _ = vae.moments(torch.tensor(PHOTO).permute(0, 3, 1, 2) / 127.5 - 1)
    expected = vae.decoder[:-1](mu)
    expected = torch.pixel_shuffle(vae.decoder[-1].conv(torch.nn.functional.silu(expected)), 2)[0, :3].clamp(-1, 1)
    np.testing.assert_allclose(written(tmp_path / "out"), 127.5 * (expected.detach().permute(1, 2, 0) + 1), atol=1)


def test_latents_of_two_scales_decode_to_the_reconstruction(tmp_path, main):
    run, source = str(tmp_path / "vae"), str(tmp_path / "photo.npy")
    np.save(source, PHOTO)
    lsgm.train(run, preset="tiny", data=pictures(), overrides=SMALL | TWO_SCALES)
    assert main(["reconstruct", run, "--full-size", "--source", source, "--out", str(tmp_path / "whole")]) == 0
    assert main(["encode", run, "--source", source, "--out", str(tmp_path / "codes")]) == 0
    assert main(["decode", run, "--source", str(tmp_path / "codes"), "--out", str(tmp_path / "decoded")]) == 0
    np.testing.assert_array_equal(written(tmp_path / "decoded"), written(tmp_path / "whole"))
    file = dict(np.load(tmp_path / "codes/000000.npz"))
    assert file["codes"].shape == (11, 18, 2 + 2 * 4)

    lsgm.reconstruct(run, tmp_path / "one", source=pictures(1), full_size=True)
    np.testing.assert_allclose(
        written(tmp_path / "one"), lsgm.reconstruct(run, source=pictures(1))["images"][0], atol=1
    )
    for codes, message in [(file["codes"] * np.nan, "hold NaN"), (file["codes"][..., :3], "expected floats")]:
        np.savez(tmp_path / "bad.npz", **file | {"codes": codes})
        with pytest.raises(UserError, match=message):
            lsgm.decode(run, tmp_path / "bad", source=tmp_path / "bad.npz")


def test_an_external_autoencoder_takes_whole_pictures_and_is_scored(tmp_path):
    run, networks = tmp_path / "prior", {"vae": Pooling()}
    lsgm.train_prior(networks["vae"], run, data=pictures(), overrides=SMALL_PRIOR)
    lsgm.reconstruct(run, tmp_path / "out", source=PHOTO, full_size=True, networks=networks)
    pooled = PHOTO.reshape(22, 2, 36, 2, 3).mean((1, 3)).repeat(2, 0).repeat(2, 1)
    np.testing.assert_allclose(written(tmp_path / "out"), pooled, atol=0.51)
    scores = lsgm.score(run, source=pictures(2), reference=pictures(), networks=networks)["scores"]
    assert list(scores) == ["name", "variance", "mse", "latent_nll", "anomaly", "p_value"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model.light.hidden": [8]}, "latents of 32 cannot take pictures"),
        (CONVOLUTIONAL | {"model.light.channels": [4, 4], "data.image_size": 6}, "no grid over its 6×6 pixels"),
        (CONVOLUTIONAL | {"model.padding": 2}, "model.padding=2"),
    ],
)
def test_latents_that_are_no_grid_over_the_picture_are_refused(keys, message, tmp_path):
    lsgm.train(tmp_path / "vae", data=pictures(), overrides=SMALL | keys)
    with pytest.raises(UserError, match=message):
        lsgm.encode(tmp_path / "vae", tmp_path / "out", source=PHOTO)
    assert not (tmp_path / "out").exists()
