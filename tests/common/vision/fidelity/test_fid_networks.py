import json
import sys

import numpy as np
import pytest
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from torch import nn

from tests.common.vision.fidelity.scoring import fid
from trainkeel import UserError
from trainkeel.vision import open_images, to_pixels
from trainkeel.vision.fidelity.feature_networks import FeatureNetwork

TINY = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
VIT = TINY | {"image_size": 8, "patch_size": 4}


def load(features, weights=None):
    return FeatureNetwork(features, torch.device("cpu"), weights)


def save(model, folder):
    model.eval().save_pretrained(folder)
    settings = {"size": {"height": 8, "width": 8}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": "ViTImageProcessor", **settings})
    )
    return str(folder)


@pytest.fixture
def pixels(a):
    return torch.from_numpy(a[:2]).permute(0, 3, 1, 2)


def test_a_timm_model_with_a_weights_file(tmp_path):
    model = timm.create_model("test_resnet").eval()
    save_file(model.state_dict(), tmp_path / "weights.safetensors")
    settings, before = model.pretrained_cfg, torch.get_rng_state()
    network = load("timm/test_resnet", tmp_path / "weights.safetensors")
    assert torch.equal(torch.get_rng_state(), before)
    features, logits = network(torch.full((1, 1, 32, 32), 51, dtype=torch.uint8))
    colour = (0.2 - torch.tensor(settings["mean"])) / torch.tensor(settings["std"])
    torch.testing.assert_close(logits, model(colour.view(1, 3, 1, 1).expand(1, *settings["input_size"])))
    torch.testing.assert_close(logits, model.fc(features))


def test_a_transformers_classifier_gives_the_input_of_its_head_and_logits(pixels, tmp_path):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**VIT))
    features, logits = load(save(model, tmp_path))(pixels)
    torch.testing.assert_close(logits, model(pixels / 127.5 - 1).logits)
    torch.testing.assert_close(logits, model.classifier(features))


@pytest.mark.parametrize("pooler", [True, False])
def test_a_transformers_encoder_never_gets_a_random_pooler(pixels, pooler, tmp_path):
    model = transformers.ViTModel(transformers.ViTConfig(**VIT), add_pooling_layer=pooler)
    features, logits = load(save(model, tmp_path))(pixels)
    output = model(pixels / 127.5 - 1)
    torch.testing.assert_close(features, output.pooler_output if pooler else output.last_hidden_state[:, 0])
    assert logits is None


def test_clip_gives_its_image_embedding(pixels, tmp_path):
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=TINY, vision_config=VIT, projection_dim=6))
    features, _ = load(save(model, tmp_path))(pixels)
    torch.testing.assert_close(features, model.visual_projection(model.vision_model(pixels / 127.5 - 1).pooler_output))


def test_a_model_with_missing_weights_is_refused(tmp_path):
    save(transformers.ViTModel(transformers.ViTConfig(**VIT)), tmp_path)
    transformers.ViTConfig(**VIT | {"num_hidden_layers": 2}).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="its files lack"):
        load(str(tmp_path))


def test_a_models_own_code_never_runs(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match="custom code"):
        load(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_a_factory_in_the_current_folder(a, b, tmp_path, monkeypatch):
    (tmp_path / "own_features.py").write_text("import torch\ndef make(): return torch.nn.AdaptiveAvgPool2d(1)\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    scores = fid(a, b, features="own_features:make")
    assert scores == fid(a, b, features=nn.AdaptiveAvgPool2d(1)) | {"features": "own_features:make"}
    assert "inception_score" not in scores


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ("incepton", "expected inception, timm/NAME"),
        ("./nowhere", "expected inception, timm/NAME"),
        ("", "expected inception, timm/NAME"),
        ("timm/nothing", "Unknown model"),
        ("torch:get_rng_state", "must return a torch.nn.Module"),
        (nn.Flatten(0), r"must give features \[2, D\]"),
        (nn.Upsample(128), "the limit is 16,384"),
    ],
)
def test_bad_networks(pixels, features, message):
    with pytest.raises(UserError, match=message):
        load(features)(pixels)


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(UserError, match='extra fid, run: pip install "timm'):
        load("timm/resnet18")


@pytest.mark.hub
def test_a_pretrained_network_ranks_noisy_images_below_clean_ones():
    name = "timm/resnet18.a1_in1k"
    try:
        hf_hub_download(name, "model.safetensors")
    except Exception as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    real, clean = np.split(to_pixels(open_images("sample:test").load_batch(np.arange(16))["images"]), 2)
    noisy = (clean + np.random.default_rng(0).normal(0, 80, clean.shape)).clip(0, 255).astype(np.uint8)
    assert 0 < fid(clean, real, features=name)["fid"] < fid(noisy, real, features=name)["fid"]
