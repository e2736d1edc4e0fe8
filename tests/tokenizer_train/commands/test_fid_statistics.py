import numpy as np
import pytest

from tokenizer_train import fid
from trainkeel import UserError


@pytest.fixture
def cache(network, a, b, tmp_path):
    fid(a, b, features=network, save_statistics=tmp_path / "b.npz")
    return tmp_path / "b.npz"


def rewrite(path, **changes):
    with np.load(path) as file:
        arrays = {**file, **changes}
    np.savez(path, **{key: value for key, value in arrays.items() if value is not None})


def test_a_cache_gives_the_scores_of_its_images_on_either_side(network, a, b, cache):
    for cached, direct in (((a, cache), (a, b)), ((cache, a), (b, a)), ((cache, cache), (b, b))):
        found, expected = fid(*cached, features=network), fid(*direct, features=network)
        for key in ("fid", "precision", "recall", "inception_score"):
            assert found[key] == expected[key]
    assert found["reference"] == expected["reference"] | {"name": str(cache), "statistics_of": "ndarray"}


def test_other_tools_find_mu_and_sigma(cache):
    with np.load(cache) as file:
        assert file["mu"].dtype == file["sigma"].dtype == np.float64
        np.testing.assert_allclose(file["mu"], file["features"].mean(0, dtype=np.float64))
        np.testing.assert_allclose(file["sigma"], np.cov(file["features"].T))
        assert (file["format_version"], file["network"], file["count"]) == (1, "Pooled", 50)


def test_statistics_alone_give_no_precision_and_say_why(network, a, cache):
    rewrite(cache, features=None)
    scores = fid(a, cache, features=network)
    assert scores["precision"] is scores["recall"] is None
    assert scores["precision_recall_skipped"] == f"{cache} holds statistics only"


def test_moments_win_over_images_which_serve_precision_and_recall(network, a, b, cache):
    rewrite(cache, features=None, arr_0=a[:30])
    scores = fid(a, cache, features=network)
    assert scores["fid"] == fid(a, b, features=network)["fid"]
    assert scores["precision"] == fid(a, a[:30], features=network)["precision"]
    assert (scores["reference"]["count"], scores["reference"]["precision_recall_count"]) == (50, 30)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"network": "timm/resnet18"}, "network timm/resnet18, not of Pooled"),
        ({"format_version": None}, "does not name its network"),
        ({"format_version": 2}, "format version 2"),
        ({"mu": np.zeros(3), "sigma": np.eye(3), "features": None}, "has 12 features, but"),
        ({"sigma": np.eye(3)}, "shapes do not fit"),
        ({"sigma": None}, "only mu"),
        ({"mu": np.full(12, np.nan)}, "mu holds NaN"),
        ({"mu": np.array([{}])}, "pickled Python objects"),
        ({"count": "many"}, "count cannot be"),
        ({"count": 1}, "at least 2 images"),
    ],
)
def test_statistics_that_do_not_fit_are_refused(network, a, cache, changes, message):
    rewrite(cache, **changes)
    with pytest.raises(UserError, match=message) as error:
        fid(a, cache, features=network)
    assert str(cache) in str(error.value)


def test_statistics_of_other_weights_or_another_image_size_are_refused(network, a, cache):
    with pytest.raises(UserError, match="8×8 images, which cannot be cropped to 4×4"):
        fid(a, cache, features=network, image_size=4)
    network.head += 1
    with pytest.raises(UserError, match="with other weights"):
        fid(a, cache, features=network)


def test_nameless_statistics_must_have_inceptions_size(a, tmp_path):
    np.savez(tmp_path / "small.npz", mu=np.zeros(64), sigma=np.eye(64))
    with pytest.raises(UserError, match="64 features, but inception has 2048"):
        fid(a, tmp_path / "small.npz")


def test_a_cache_of_few_images_warns_again(network, a, cache, caplog):
    rewrite(cache, count=5)
    fid(a, cache, features=network)
    assert "only 5 images is singular" in caplog.text


def test_saving_never_replaces_an_input(network, a, cache):
    with pytest.raises(UserError, match="is an input"):
        fid(a, cache, features=network, save_statistics=cache)
    with pytest.raises(UserError, match=r"must end in \.npz"):
        fid(a, cache, features=network, save_statistics=cache.with_suffix(".pt"))
