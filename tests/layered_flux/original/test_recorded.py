"""Against values recorded from the original project, with tiny random weights."""

import json
import shutil
from argparse import Namespace
from types import SimpleNamespace

import pytest
import torch
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler
from PIL import Image
from safetensors.torch import load_file, save_file

import layered_flux as lf
from tests.layered_flux.conftest import MODEL, RECORDED, infer_yaml
from tests.recorded_cases import load_cases
from trainkeel import UserError

INFO = json.loads((MODEL / "inputs.json").read_text())
BOXES = INFO["boxes"]
GIVEN, WANT = (load_file(MODEL / f"{name}.safetensors") for name in ("inputs", "expected"))
TRAINED = ("lora_ckpt", "adapter_lora_dir")


def close(got, want, tolerance=1e-4):
    torch.testing.assert_close(torch.as_tensor(got).float(), torch.as_tensor(want), atol=tolerance, rtol=tolerance)


def condition(model):
    options = {key: INFO[key] for key in ("max_sequence_length", "guidance", "adapter_scale")}
    return model.condition(Image.open(MODEL / "sample_000000/whole_image.png"), BOXES, INFO["prompt"], **options)


def velocity(model):
    return model.velocity(GIVEN["noisy_latents"][0], INFO["sigma"], condition(model))


@pytest.mark.parametrize("case", load_cases("layered_flux"), ids=str)
def test_helper(case):
    case.check()


@pytest.mark.parametrize(
    ("key", "without"),
    [
        ("velocity", ()),
        ("velocity_fused_only", TRAINED),
        ("velocity_no_lora", (*TRAINED, "pretrained_lora_dir", "artplus_lora_dir")),
    ],
)
def test_velocity(key, without):
    close(velocity(lf.load_original(infer_yaml(*without))), WANT[key][0])


def test_encoding_loss_sampling_and_decoding(original):
    noise = GIVEN["noise"][0]
    close(original.encode(GIVEN["layer_pixels"][0]), WANT["target_latents"][0])
    close(original.loss(WANT["target_latents"][0], noise, INFO["sigma"], condition(original)), WANT["loss"][0])
    final = original.sample(noise, condition(original), steps=INFO["steps"], true_cfg=INFO["true_cfg"])
    close(final, WANT["final_latents"][0], 5e-4)
    rgba, inside = original.decode(WANT["final_latents"][0], BOXES), torch.kron(WANT["mask"][0], torch.ones(8, 8))
    close(rgba, (WANT["rgba"] + 1) / 2 * inside)


def test_a_sample_folder_encodes_as_recorded(original):
    """The recording has an absent slot between the layers, which holds no tokens."""
    model = lf.load_original(infer_yaml() | {"target_size": 96})
    example = model.example(lf.read_design(MODEL / "sample_000000"))
    close(example["ids"][:, 1:], WANT["img_ids"][:, 1:])
    close(example["tokens"], condition(original).layout.pack(WANT["target_latents"][0]), 0.02)


def test_scores():
    scores = lf.evaluate(RECORDED / "scoring/truth", RECORDED / "scoring/predicted")
    for name, value in json.loads((RECORDED / "scoring/scores.json").read_text()).items():
        assert scores[name] == pytest.approx(value, rel=1e-4), name


def test_helpers_on_stock_diffusers_objects():
    scheduler = FlowMatchEulerDiscreteScheduler.from_pretrained(MODEL / "base/scheduler")
    pipeline = SimpleNamespace(scheduler=scheduler, vae=AutoencoderKL.from_pretrained(MODEL / "base/vae"))
    for key, values in INFO["timesteps_by_tokens_and_steps"].items():
        close(lf.get_timesteps(pipeline, *map(int, key.split(",")), "cpu"), values)
    assert len(scheduler.timesteps) == 1000
    latents, ids = lf.encode_target_latents(pipeline, GIVEN["layer_pixels"], len(BOXES), BOXES)
    close(latents, WANT["target_latents"])
    close(ids, WANT["img_ids"])
    with pytest.raises(ValueError, match="at least 1"):
        lf.get_timesteps(pipeline, 256, 0, "cpu")
    with pytest.raises(ValueError, match="expected pixels"):
        lf.encode_target_latents(pipeline, GIVEN["layer_pixels"], 5, BOXES[:5])


def test_an_import_gives_the_recorded_velocity_and_holds_no_base_weights(imported, tmp_path):
    close(velocity(lf.load_model(imported)), WANT["velocity"][0])
    assert all("lora" in key or key == "layer_pe" for key in load_file(imported / "network.safetensors"))
    moved = shutil.copytree(MODEL / "controlnet", tmp_path / "moved")
    close(velocity(lf.load_model(imported, overrides=[f"base.adapter={moved}"])), WANT["velocity"][0])


@pytest.mark.parametrize("kind", ["folder", "file", "run"])
def test_an_import_replaces_nothing_but_an_export(kind, run, tmp_path, refused):
    if kind == "run":
        shutil.copytree(run, tmp_path / "run")
    else:
        (tmp_path / "folder").mkdir()
        (tmp_path / "folder/config.json").write_text("mine")
        (tmp_path / "file").write_text("mine")

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = contents()
    assert str(tmp_path / kind) in refused("import", MODEL / "infer.yaml", "--out", tmp_path / kind)
    assert contents() == before


def test_an_import_replaces_an_earlier_one(imported, tmp_path):
    out = shutil.copytree(imported, tmp_path / "export")
    (out / "network.safetensors").write_bytes(b"")
    lf.import_original(MODEL / "infer.yaml", out)
    assert (out / "network.safetensors").read_bytes() == (imported / "network.safetensors").read_bytes()


def test_a_bad_output_is_refused_before_any_weights_are_read(tmp_path, refused):
    (tmp_path / "infer.yaml").write_text("cfg: 4")
    assert "expected a folder" in refused("import", tmp_path / "infer.yaml", "--out", tmp_path / "infer.yaml")


def test_weights_load_once_in_the_asked_dtype_and_can_be_offloaded():
    model = lf.load_original(infer_yaml(), dtype=torch.bfloat16)
    assert {p.dtype for name, p in model.named_parameters() if "layer_pe" not in name} == {torch.bfloat16}
    assert not model.prompts.loaded and model.codec.vae.decoder is None
    assert (velocity(model) - WANT["velocity"][0]).norm() < 0.05 * WANT["velocity"].norm()
    offloaded = lf.load_original(infer_yaml(), offload=True)
    assert all(p.is_meta for block in offloaded.network.backbone.blocks for p in block.parameters())
    close(velocity(offloaded), WANT["velocity"][0])


def test_a_sharded_backbone_loads_and_a_missing_weight_is_named(tmp_path):
    folder = shutil.copytree(MODEL / "base/transformer", tmp_path / "variant")
    weights = load_file(folder / "diffusion_pytorch_model.safetensors")
    places = {key: f"part-{index % 2}.safetensors" for index, key in enumerate(weights)}
    (folder / "diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))

    def load():
        for name in set(places.values()):
            save_file({key: x for key, x in weights.items() if places[key] == name}, folder / name)
        return lf.load_original(infer_yaml() | {"transformer_varient": str(folder)})

    close(velocity(load()), WANT["velocity"][0])
    del weights["proj_out.bias"]
    with pytest.raises(UserError, match=r"lacks the weight proj_out\.bias"):
        load()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer_ckpt": None}, "does not set layer_ckpt"),
        ({"layer_ckpt": str(MODEL / "base")}, "layer_pe.pth"),
        ({"max_layer_num": 52}, "has 8 slots"),
        ({"pretrained_adapter_path": "someone/adapter"}, "someone/adapter does not exist"),
        ({"adapter_lora_dir": str(MODEL / "step_3/transformer")}, "no linear layer"),
    ],
)
def test_what_is_wrong_with_an_infer_yaml_is_named(change, message):
    with pytest.raises(UserError, match=message):
        lf.load_original(infer_yaml() | change)


def test_the_released_settings_and_a_decoder_that_keeps_its_arguments_load(tmp_path, caplog):
    stored = torch.load(infer_yaml()["transp_vae_path"])
    torch.save(stored | {"args": Namespace(lr=1e-4)}, tmp_path / "0008000.pt")
    model = lf.load_original(infer_yaml() | {"max_sequence_length": 1024, "transp_vae_path": tmp_path / "0008000.pt"})
    assert model.config.text_length == 512 and not caplog.text
    close(velocity(model), WANT["velocity"][0])
