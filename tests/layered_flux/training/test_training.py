import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import layered_flux as lf
from layered_flux.commands.train import build_trainer
from layered_flux.config import PRESETS
from layered_flux.data.batches import batch_indices
from tests import processes
from tests.layered_flux.conftest import MODEL
from tools.bench.layered_quality import latent_error
from trainkeel import fit, read_metrics
from trainkeel.torch import fingerprint

QUICK = ["eval.designs=0", "run.log_every=1"]


def own_designs(count):
    return list(lf.DesignGenerator(lf.SynthConfig(count=count), 16))


@pytest.fixture
def trainer_of(tmp_path):
    """Build the trainer of a preset with overrides, without training it."""
    return lambda preset, *overrides: build_trainer(tmp_path / "run", preset=preset, overrides=overrides)


def weights(out):
    return load_file(max(out.glob("checkpoints/step_*")) / "network.safetensors")


def frozen(model):
    return fingerprint({name: p for name, p in model.named_parameters() if not p.requires_grad})


@pytest.mark.parametrize("preset", PRESETS.describe())
def test_a_preset_is_a_config(preset, command, tmp_path):
    (tmp_path / "c.yaml").write_text(command("train", "--preset", preset, "--print-config"))
    assert lf.train_config(config=tmp_path / "c.yaml") == lf.train_config(preset)


@pytest.mark.slow
def test_a_killed_run_ends_like_a_straight_one(run, tmp_path):
    words = processes.python("-m", "layered_flux", "train", "--preset=tiny", "--out", tmp_path, "run.save_every=7")
    processes.kill_during_saves(words, tmp_path, kills=1)
    assert processes.outcome(tmp_path) == processes.outcome(run)


def test_the_pixel_model_learns(run, tmp_path):
    lf.train(tmp_path, preset="tiny", overrides=[f"run.init_from={run}", "run.steps=120", "optimizer.cooldown=0.5"])
    scores = lf.evaluate_model(tmp_path)
    assert read_metrics(tmp_path)[-1]["loss"] < read_metrics(run)[0]["loss"] / 2
    assert all(scores[name] > scores["baselines"]["crop"][name] for name in ("Mask IoU", "Layer SSIM"))
    assert 'alt="layers"' in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_fine_tune_overfits_leaves_the_base_alone_and_reloads(trainer_of, tmp_path):
    trainer = trainer_of("tiny-lora", "run.steps=240", "batch_size=8", "optimizer.cooldown=0.5", "run.save_every=0")
    designs, model = [trainer.designs[index] for index in range(8)], trainer.model
    before, base = latent_error(model, designs), frozen(model)
    fit(trainer, trainer.config, tmp_path / "run")
    assert not model.prompts.loaded and frozen(model) == base
    assert latent_error(model, designs) < before / 5
    assert all("lora" in key or key == "layer_pe" for key in weights(tmp_path / "run"))

    loaded = lf.load_model(lf.export(tmp_path / "run", tmp_path / "export"))  # Its alpha is not its rank.
    boxes = [(0, 0, 32, 32)] * 2 + designs[0].boxes
    noisy = torch.randn(len(boxes), 16, 4, 4)
    got, want = (x.velocity(noisy, 0.6, x.condition(designs[0].image, boxes, "a")) for x in (loaded, model))
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    lf.synth(tmp_path / "designs", preset="tiny-lora", n=2)
    assert lf.decompose(tmp_path / "designs", tmp_path / "export", tmp_path / "out")["written"] == 2


def test_an_import_trains_on_with_prodigy_from_where_it_was(imported, original, tmp_path):
    config = json.loads((imported / "config.json").read_text())["config"]
    keys = {"run.init_from": str(imported), "data.source": str(MODEL / "sample_000000"), "model.text_length": 8}
    keys |= {"run.steps": 2, "batch_size": 1, "accumulation": 1, "lora.alpha": 12, "eval.designs": 0}
    results = lf.train(tmp_path, config=config, overrides=keys)
    assert {"prodigy_backbone/lr", "prodigy_adapter/lr"} < results["metrics"].keys()
    got, want = lf.load_model(tmp_path).network.state_dict(), original.network.state_dict()
    assert fingerprint(got) != fingerprint(want)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("preset", "more"), [("tiny", []), ("tiny-lora", ["optimizer.name=prodigy", "optimizer.lr=1", "lora.dropout=0.1"])]
)
def test_a_continued_run_equals_a_straight_one_also_with_a_damaged_cache(preset, more, tmp_path):
    for out, steps in (("straight", 5), ("halves", 3), ("halves", 5)):
        for shard in tmp_path.glob(f"{out}/cache/examples/*.safetensors"):
            shard.write_bytes(shard.read_bytes()[:-8] + b"\xff" * 8)
        lf.train(tmp_path / out, preset=preset, overrides=[f"run.steps={steps}", *QUICK, *more])
    assert processes.outcome(tmp_path / "halves") == processes.outcome(tmp_path / "straight")


@pytest.mark.parametrize("preset", ["tiny", "tiny-lora"])
def test_cache_accumulation_and_checkpointing_change_no_gradient(preset, trainer_of, tmp_path):
    found = []
    for keys in ([], ["data.cache=false", "accumulation=3", "gradient_checkpointing=true"]):
        trainer = trainer_of(preset, "data.sort_window=1", *keys)
        trainer.prepare(tmp_path)
        trainer.updater.update = lambda step: {}
        found.append((trainer.step(1), [p.grad for p in trainer.updater.parameters if p.grad is not None]))
    torch.testing.assert_close(*found, atol=1e-6, rtol=1e-4)


def test_bf16_keeps_what_learns_in_float32(trainer_of):
    trainers = [trainer_of("tiny-lora", f"run.precision={kind}", "batch_size=2") for kind in ("bf16", "fp32")]
    assert {(p.requires_grad, p.dtype) for p in trainers[0].model.parameters()} == {
        (True, torch.float32),
        (False, torch.bfloat16),
    }
    assert trainers[0].step(1)["loss"].item() == pytest.approx(trainers[1].step(1)["loss"].item(), rel=0.05)


@pytest.mark.slow
def test_two_ranks_do_what_one_does(tmp_path):
    keys = ["run.steps=1", "optimizer.name=adamw", "synth.count=24"]
    one = lf.train(tmp_path / "one", preset="tiny", overrides=keys)["metrics"]
    processes.run(
        processes.python("-m", "layered_flux", "train", "--preset=tiny", "--out", tmp_path / "two", *keys, ranks=2)
    )
    (two,) = read_metrics(tmp_path / "two")
    for name in ("loss", "gradient_norm", "eval/layer_psnr", "eval/mask_iou"):
        assert two[name] == pytest.approx(one[name], rel=1e-3)


def test_sorting_by_length_keeps_every_design_of_an_epoch():
    config = lf.train_config(overrides=["batch_size=5", "data.sort_window=4"])
    lengths = np.random.default_rng(0).permutation(40)
    batches = [batch_indices(step, config, 40, lengths)[0] for step in range(1, 9)]
    assert sorted(np.concatenate(batches)) == list(range(40))
    assert np.mean([np.ptp(lengths[batch]) for batch in batches]) < 12


def test_own_data_as_documents_objects_and_code(designs, tmp_path, command, refused):
    (folder := tmp_path / "documents").mkdir()
    for index in range(4):
        (lf.write_psd, lf.write_ora)[index % 2](designs[index], folder / f"{index}.{('psd', 'ora')[index % 2]}")
    words = "train", "--preset", "tiny", "run.steps=1", "batch_size=2", *QUICK
    command(*words, "--out", tmp_path / "a", f"data.source={folder}")
    assert command("eval", tmp_path / "a")["data"] == f"{folder}, held out"
    lf.write_ora(designs[5], folder / "1.ora")
    assert "not what this run was trained on" in refused(*words, "--out", tmp_path / "a", f"data.source={folder}")

    factory = f"data.source={__name__}:own_designs"
    command(*words, "--out", tmp_path / "b", factory, "data.source_kwargs.count=5")
    assert "--allow-code" in refused("eval", tmp_path / "b")
    assert command("eval", tmp_path / "b", factory)["designs"] == 1
    lf.train(tmp_path / "c", preset="tiny", overrides=words[3:], data=own_designs(5))
    assert fingerprint(weights(tmp_path / "c")) == fingerprint(weights(tmp_path / "b"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--preset cld", "base.flux is not set"),
        ("--preset tiny data.source=nowhere", "nowhere does not exist"),
        ("--preset tiny synth.art=nowhere", "synth.art=nowhere is not a folder"),
        ("--preset cld optimizer.name=adamw", "optimizer.lr: 1 is for prodigy"),
        ("--preset synlayers", "designs would be empty"),
        ("--preset tiny lora.rank=4", "is for model.codec=vae"),
        ("--preset tiny accumulation=5", "use 10 or 15"),
        ("--preset tiny synth.sides=[0.5,0.2]", "synth.sides: expected [least, most]"),
        ("--preset tiny model.slots=4", "model.slots=4 holds 2"),
        ("--preset tiny model.heads=2 run.init_from={run}", "has model.heads=1"),
        ("--preset tiny-lora run.init_from={run}", "has the pixel codec"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(words, message, run, tmp_path, refused):
    assert message in refused("train", "--out", tmp_path / "out", *words.format(run=run).split())
    assert not (tmp_path / "out").exists()
