"""The real loading code, with random weights in the layout of the published file."""

import hashlib
import urllib.error
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch_fidelity import feature_extractor_inceptionv3 as library

from tests.common.vision.fidelity.scoring import fid
from trainkeel import UserError
from trainkeel.vision.fidelity.feature_networks import FeatureNetwork
from trainkeel.vision.fidelity.statistics import read_statistics


class Touch:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def inception(weights=None):
    return FeatureNetwork("inception", torch.device("cpu"), weights)


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise urllib.error.URLError("no route")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(torch.hub, "urlopen", refuse)
        yield patch


@pytest.fixture(scope="module")
def model():
    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng(devices=[]):
        patch.setattr(library, "load_state_dict_from_url", lambda *arguments, **options: {})
        patch.setattr(library.FeatureExtractorInceptionV3, "load_state_dict", lambda *arguments: None)
        torch.manual_seed(0)
        model = library.FeatureExtractorInceptionV3("random", ["2048"])
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d):  # With the default, no trace of the image reaches the last layer.
                nn.init.kaiming_normal_(layer.weight)
    return model


@pytest.fixture(scope="module")
def weights(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("inception") / "weights.pth"
    state = {key: value for key, value in model.state_dict().items() if "num_batches" not in key}
    torch.save(state, path, _use_new_zipfile_serialization=False)
    return path


def test_the_default_download_gives_pool_features_and_unbiased_logits(model, weights, a, offline, capsys):
    served = weights.with_name(f"weights-{hashlib.sha256(weights.read_bytes()).hexdigest()[:8]}.pth")
    served.hardlink_to(weights)
    offline.undo()
    offline.setattr(library, "URL_INCEPTION_V3", served.as_uri())
    pixels = torch.from_numpy(a[:1]).permute(0, 3, 1, 2)
    features, logits = inception()(pixels)
    assert (features.shape, logits.shape) == ((1, 2048), (1, 1008))
    torch.testing.assert_close(features, model(pixels)[0])
    torch.testing.assert_close(logits, features @ model.fc.weight.T)
    assert not capsys.readouterr().out  # Standard output is for the JSON.


def test_a_weights_file_and_nameless_statistics(model, weights, a, tmp_path):
    np.savez(tmp_path / "adm.npz", mu=np.ones(2048), sigma=np.zeros((2048, 2048)), mu_s=np.ones(7))
    scores = fid(a[:2], tmp_path / "adm.npz", feature_weights=weights)
    features = model(torch.from_numpy(a[:2]).permute(0, 3, 1, 2))[0].double().numpy()
    expected = np.square(features.mean(0) - 1).sum() + features.var(0, ddof=1).sum()
    assert scores["fid"] == pytest.approx(expected, rel=1e-3)
    assert (scores["features"], scores["reference"]["count"], scores["precision"]) == ("inception", None, None)
    assert scores["inception_score"] >= 1


def test_a_failed_download_says_how_to_pass_a_file(a, b):
    with pytest.raises(UserError, match=r"^.*no route.*6726825d\.pth and pass it as `fid --feature-weights FILE`.*$"):
        fid(a, b)


def test_a_download_with_another_checksum_is_refused(tmp_path, offline):
    torch.save({}, tmp_path / "weights-6726825d.pth")
    offline.undo()
    offline.setattr(library, "URL_INCEPTION_V3", (tmp_path / "weights-6726825d.pth").as_uri())
    with pytest.raises(UserError, match="invalid hash"):
        inception()


def test_neither_a_file_nor_a_cached_download_is_unpickled(tmp_path):
    cached = tmp_path / "hub" / "checkpoints" / library.URL_INCEPTION_V3.rpartition("/")[2]
    cached.parent.mkdir(parents=True)
    torch.save({"fc.weight": Touch(tmp_path / "ran")}, cached)
    for weights in (cached, None):
        with pytest.raises(UserError, match="never loaded"):
            inception(weights)
    assert not (tmp_path / "ran").exists()


def test_bad_weights_files(tmp_path):
    torch.save({"fc.weight": torch.zeros(1000, 2048)}, tmp_path / "other.pth")
    torch.save([1], tmp_path / "list.pth")
    (tmp_path / "empty.pth").touch()
    cases = {"other": "do not fit", "list": "not a state dict", "empty": "is damaged", "absent": "no such file"}
    for name, message in cases.items():
        with pytest.raises(UserError, match=rf"^weights=.*{name}\.pth.*{message}.*$"):
            inception(tmp_path / f"{name}.pth")


def test_pytorch_fid_s_resizing_is_a_network_of_its_own(model, weights, a, tmp_path, caplog):
    pixels = torch.from_numpy(a[:1]).permute(0, 3, 1, 2)
    # Pillow enlarges as torch does: bilinearly, between the pixels' centres.
    planes = [Image.fromarray(x.numpy() / np.float32(127.5) - 1).resize((299, 299), Image.BILINEAR) for x in pixels[0]]
    body = nn.Sequential(*(layer for layer in model.children() if layer is not model.fc), nn.Flatten())
    features, _ = FeatureNetwork("inception-pytorch-fid", torch.device("cpu"), weights)(pixels)
    torch.testing.assert_close(features, body(torch.from_numpy(np.stack(planes))[None]), rtol=1e-3, atol=0.01)
    assert not torch.allclose(features, model(pixels)[0], rtol=1e-3, atol=0.01)

    moments = {"mu": np.ones(2048, np.float16), "sigma": np.zeros((2048, 2048), np.float16)}
    np.savez(tmp_path / "lsgm.npz", **moments)
    np.savez(tmp_path / "adm.npz", **moments, mu_s=np.ones(7))
    assert read_statistics(tmp_path / "lsgm.npz", "inception-pytorch-fid") and read_statistics(
        tmp_path / "adm.npz", "inception"
    )
    assert not caplog.text
    assert read_statistics(tmp_path / "lsgm.npz", "inception") and "inception-pytorch-fid" in caplog.text
    with pytest.raises(UserError, match="statistics of the network inception, not of inception-pytorch-fid"):
        read_statistics(tmp_path / "adm.npz", "inception-pytorch-fid")


def test_a_mistyped_folder_of_a_network_is_not_asked_of_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="features=models/mine: expected"):
        FeatureNetwork("models/mine", torch.device("cpu"))
