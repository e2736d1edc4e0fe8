import sys

import numpy as np
import PIL.Image
import pytest
import tifffile
import torch

import tokenizer_train as tt
from tokenizer_train.data.token_files import TokenSet, row_dtype
from trainkeel import open_checkpoint
from trainkeel.vision import DataConfig, open_images, psnr

SHORT = ["--preset", "tiny", "run.steps=3", "eval.shown=2"]


@pytest.fixture
def photos(tmp_path):
    folder, rng = tmp_path / "my photos", np.random.default_rng(0)
    kinds = [("a.JPG", "RGB"), ("b.png", "RGBA"), ("é.webp", "RGB"), ("d.gif", "P"), ("e.tif", "CMYK"), ("f.bmp", "L")]
    for label in ("cats", "dogs"):
        (folder / label).mkdir(parents=True)
        (folder / label / ".DS_Store").write_bytes(b"x")
        for name, mode in kinds:
            pixels = rng.integers(0, 256, (*rng.integers(20, 90, 2), 3), np.uint8)
            PIL.Image.fromarray(pixels).convert(mode).save(folder / label / name)
    return folder


def test_a_folder_of_photos_from_training_to_samples(photos, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command("train", *SHORT, "--out", "t", "data.source=my photos", "data.image_size=[16,24]")
    monkeypatch.chdir(photos)  # The run finds its data from anywhere.
    command("train-prior", *SHORT, "--from", tmp_path / "t", "--out", tmp_path / "p", "tokens.crops=ten")
    command("sample", tmp_path / "p", "--n", 3, "--class", "dogs", "--out", tmp_path / "s.npz")
    with np.load(tmp_path / "s.npz") as saved:
        assert (saved["arr_0"].shape, saved["arr_0"].dtype, list(saved["labels"])) == (
            (3, 16, 24, 3),
            np.uint8,
            [1] * 3,
        )
    assert "held-out" in command("eval", tmp_path / "p")["data"]
    assert command("reconstruct", tmp_path / "t", "--source", "cats/a.JPG", "--out", tmp_path / "r.png")["n"] == 1


def test_mistakes_are_one_line_before_anything_is_written(photos, tmp_path, refused):
    def train(*overrides):
        line = refused("train", *SHORT, "--out", tmp_path / "run", *overrides)
        assert not (tmp_path / "run").exists()
        return line

    (tmp_path / "empty").mkdir()
    assert "empty" in train(f"data.source={tmp_path / 'empty'}")
    assert "did you mean data.source" in train(f"data.sorce={photos}")
    assert "model.patch_size=4 does not divide data.image_size 30×30" in train("data.image_size=30")
    assert "data.image_size" in train("data.image_size=0")
    assert "model.encoder.dim" in train("model.encoder.heads=3")
    assert "discriminator.layers=4" in train("phases=2:DO_GAN_D:1", "discriminator.layers=4")
    assert "DO_PRIOR_ENC needs a prologue" in train("phases=2:DO_PRIOR_ENC:1")
    assert "use 10 or 15" in train("accumulation=5")
    assert "no prologue" in train("phases=2:DO_PRIOR_AR:1", "sampling.prologue_guidance=1")
    assert "nowhere does not exist" in train("run.init_from=nowhere")
    (photos / "dogs" / "broken.jpg").write_bytes((photos / "dogs" / "a.JPG").read_bytes()[:700])
    assert "broken.jpg" in train(f"data.source={photos}")


def test_scientific_images_keep_their_range_and_channels_without_labels(tmp_path, command):
    (tmp_path / "cells").mkdir()
    for number in range(6):
        image = np.random.default_rng(number).integers(1000, 1100, (5, 12, 12), np.uint16)
        tifffile.imwrite(
            tmp_path / "cells" / f"{number}.tif", image, photometric="minisblack", metadata={"axes": "CYX"}
        )
    command(
        "train",
        *SHORT,
        "--out",
        tmp_path / "t",
        f"data.source={tmp_path / 'cells'}",
        "data.image_size=auto",
        "data.crop=none",
    )
    command("train-prior", *SHORT, "--from", tmp_path / "t", "--out", tmp_path / "p")
    images = tt.sample(tt.export(tmp_path / "p", tmp_path / "e"), 2)["images"]
    assert (images.shape, images.dtype) == ((2, 12, 12, 5), np.float32) and 1000 <= images.min() < images.max() <= 1099


def test_samples_follow_seed_and_class_and_an_export_gives_the_same(runs, tmp_path, command, refused):
    def images(folder, *words):
        command("sample", folder, "--n", 12, "--out", tmp_path / "s.npz", *words)
        return np.load(tmp_path / "s.npz")["arr_0"]

    run = runs / "2d-prior"
    command("export", run, "--out", tmp_path / "e")
    assert {path.suffix for path in (tmp_path / "e").iterdir()} == {".json", ".safetensors"}
    assert open_checkpoint(tmp_path / "e").about["parts"] == ["tokenizer", "prior"]
    assert images(run).shape == (12, 28, 28, 1) and np.array_equal(images(run), images(tmp_path / "e"))
    assert not np.array_equal(images(run), images(run, "--seed", 1))
    assert np.array_equal(images(run, "--class", "bag"), images(run, "--class", 8))
    command("sample", run, "--n", 20, "--out", tmp_path / "s.png")
    assert PIL.Image.open(tmp_path / "s.png").size == (302, 62)
    assert "from 0 to 9" in refused("sample", run, "--class", 10, "--out", tmp_path / "x.png")
    assert "must end in" in refused("sample", run, "--out", tmp_path / "x.jpg")
    assert "train-prior" in refused("sample", runs / "2d", "--out", tmp_path / "x.png")
    assert "cannot change" in refused("sample", run, "--out", tmp_path / "x.png", "model.dim=32")


def test_variations_share_a_prologue(runs, monkeypatch):
    seen, decode = [], tt.Tokenizer.decode
    monkeypatch.setattr(
        tt.Tokenizer, "decode", lambda self, tokens, labels: seen.append(tokens) or decode(self, tokens)
    )
    labels = tt.sample(runs / "prologue-prior", 8, variations=4, setting="nt:5")["labels"]
    groups = seen[0].view(2, 4, -1)
    assert (groups[:, :, :4] == groups[:, :1, :4]).all() and len(seen[0].unique(dim=0)) == 8
    assert not torch.equal(groups[0, 0, :4], groups[1, 0, :4]) and list(labels) == [0] * 4 + [1] * 4


def test_a_token_file_is_in_dataset_order_and_trains_a_prior(runs, tmp_path, command, refused):
    command("tokenize", runs / "prologue", "--source", "sample:test", "--crops", "flip", "--out", tmp_path / "t.npz")
    tokens, labels = tt.read_tokens(tmp_path / "t.npz", 53)
    batch, model = open_images("sample:test").load_batch(np.arange(1000)), tt.load_model(runs / "prologue")
    images = torch.from_numpy(batch["images"])
    assert np.array_equal(labels, batch["labels"])
    assert (tokens == torch.stack([model.encode(images), model.encode(images.flip(-1))], 1).numpy()).mean() > 0.999
    words = ["train-prior", *SHORT, f"tokens.source={tmp_path / 't.npz'}", "--from"]
    assert command(*words, runs / "prologue", "--out", tmp_path / "p")["step"] == 3
    assert "crops of 53 tokens" in refused(*words, runs / "2d", "--out", tmp_path / "q")
    raw = tt.export(runs / "prologue", tmp_path / "raw", weights="raw")
    assert "other weights" in refused(*words, raw, "--out", tmp_path / "q")


def test_the_dtype_fits_ids_of_both_kinds_and_labels():
    dtypes = [row_dtype(tt.TokenLayout(4, 256, 2, ks), classes) for ks, classes in [(16, 255), (1024, 10), (16, 256)]]
    assert dtypes == [np.uint8, np.uint16, np.uint16]


def test_training_draws_one_crop_of_a_row():
    rows = TokenSet("rows", np.array([[1, 1, 2, 2, 3, 3, 7]]), length=2)
    batch = rows.load_batch(np.zeros(3, int), np.arange(3, dtype=np.uint64))
    assert batch["tokens"].tolist() == [[1, 1], [2, 2], [3, 3]] and batch["labels"].tolist() == [7] * 3


def test_eval_gives_per_image_means_and_true_counts_on_the_test_set(runs, command):
    scores, model = command("eval", runs / "2d"), tt.load_model(runs / "2d")
    images = torch.from_numpy(open_images("sample:test").load_batch(np.arange(1000))["images"])
    tokens = model.encode(images)
    p = tokens.flatten().bincount() / tokens.numel()
    assert (scores["data"], scores["images"], scores["codebook_usage"]) == (
        "sample:test",
        1000,
        len(tokens.unique()) / 32,
    )
    assert scores["psnr"] == pytest.approx(psnr(images, model.decode(tokens).clamp(-1, 1)).mean(), abs=1e-3)
    assert scores["codebook_perplexity"] == pytest.approx(torch.special.entr(p).sum().exp().item(), rel=1e-3)
    assert tt.reconstruct(runs / "2d")["psnr"] == pytest.approx(scores["psnr"])


def test_eval_of_a_prior(runs, command):
    scores, model = command("eval", runs / "prologue-prior"), tt.load_model(runs / "prologue-prior")
    batch = {key: torch.from_numpy(x) for key, x in open_images("sample:test").load_batch(np.arange(1000)).items()}
    loss = model.prior.loss(model.tokenizer.encode(batch["images"]), batch["labels"]).item()
    assert (
        scores["bits_per_image"]
        == pytest.approx(53 * scores["bits_per_token"])
        == pytest.approx(54 * loss / np.log(2), rel=1e-4)
    )
    assert scores["bigram_bits_per_token"] < scores["unigram_bits_per_token"] and scores["real_class_accuracy"] > 0.7
    assert {"frechet_distance", "class_accuracy", "class_spread", "visual_bits_with_another_prologue"} < scores.keys()


def test_the_report_shows_pictures_and_plots(runs):
    page = (runs / "prologue" / "report.html").read_text()
    for name in (
        "reconstructions",
        "samples",
        "codebook/usage",
        "entropy/prefix",
        "entropy/posterior",
        "entropy/prior",
    ):
        assert f'alt="{name}' in page


def test_code_in_a_stored_config_runs_only_when_named(tmp_path, monkeypatch, command, refused):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_pictures.py").write_text(
        "import numpy as np, torch\n"
        "def make(n): return np.random.default_rng(0).integers(0, 256, (n, 28, 28, 3), np.uint8)\n"
        "def network(): return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())\n"
    )
    command(
        "train",
        *SHORT,
        "--out",
        "t",
        "data.source=my_pictures:make",
        "data.source_kwargs.n=60",
        "data.eval_fraction=0.3",
        "eval.features=my_pictures:network",
        "eval.fid_in_training=true",
        "run.best_metric=fid",
    )
    named = ["data.source=my_pictures:make", "eval.features=my_pictures:network"]
    assert named[1] in refused("eval", "t", named[0]) and named[0] in refused("eval", "t", named[1])
    assert named[0] in refused("train-prior", "--from", "t", "--out", "p")
    command("tokenize", "t", "--out", "tokens.npz", "--allow-code")
    command("train-prior", "--from", "t", "--out", "allowed", "--allow-code", "run.steps=1", "eval.shown=0")
    found = command("eval", "t", *named)["reconstruction_fid"]
    assert found["fid"] == pytest.approx(open_checkpoint("t").about["metrics"]["eval/fid"]) and found["fid"] > 0
    command("train-prior", *SHORT, "--from", "t", "--out", "p", named[0])
    assert command("eval", "p", *named)["sample_fid"]["samples"]["count"] == 100


def test_printed_configs_are_taken_back(runs, tmp_path, command):
    assert "tiny-prologue" in command("presets")
    for verb, name, words in [
        ("train", "prologue", []),
        ("train-prior", "prologue-prior", ["--from", runs / "prologue"]),
    ]:
        saved = runs / name / "config.yaml"
        assert command(verb, *words, "--config", saved, "--print-config") == saved.read_text()
        assert "device: cpu" in saved.read_text() or torch.accelerator.is_available()


def test_a_run_inside_its_data_folder_does_not_train_on_its_own_pictures(photos, command):
    words = ["train", *SHORT, "--out", photos / "runs" / "t", f"data.source={photos}"]
    command(*words)
    assert command(*words, "run.steps=4")["step"] == 4


def test_other_images_are_scored_whole_and_unlabelled_ones_get_the_null_class(runs, photos, tmp_path, command):
    flat, model = photos / "cats", tt.load_model(runs / "2d-prior")
    images = torch.from_numpy(
        open_images(flat, DataConfig(image_size=28, channels=1)).load_batch(np.arange(6))["images"]
    )
    bits = model.prior.loss(model.tokenizer.encode(images), None).item() / np.log(2)
    for key in ("source", "eval_source"):
        scores = command("eval", runs / "2d-prior", f"data.{key}={flat}", "eval.samples=0")
        assert (scores["images"], scores["bits_per_token"]) == (6, pytest.approx(bits, rel=1e-4))


def test_another_source_does_not_inherit_the_held_out_set(photos, tmp_path, command):
    command("train", *SHORT, "--out", tmp_path / "t", "data.eval_source=sample:test")
    assert command("eval", tmp_path / "t", f"data.source={photos}")["images"] == 12
    assert "eval_source: null" in command(
        "train-prior", "--from", tmp_path / "t", f"data.source={photos}", "--print-config"
    )


def test_what_would_be_ignored_or_destroyed_is_refused(runs, tmp_path, refused):
    out, images, export = tmp_path / "x.npz", tmp_path / "images.npz", tt.export(runs / "prologue", tmp_path / "e")
    np.savez(images, np.zeros((2, 28, 28), np.uint8))
    for verb in ("tokenize", "reconstruct"):
        assert "is an input" in refused(verb, runs / "2d", "--source", images, "--out", images)
    assert "run.seed cannot change" in refused("sample", runs / "2d-prior", "--out", out, "run.seed=7")
    assert "one or the other" in refused("sample", export, "--out", out, "--setting", "nt:1", "sampling.temperature=2")
    assert "data.crop=random" in refused("tokenize", runs / "2d", "--crops", "random", "--out", out)
    assert "only ema weights" in refused("eval", export, "--weights", "raw")
    assert "only step 60" in refused("eval", export, "--checkpoint", 999)
    assert "without tokens.source" in refused("eval", runs / "2d-prior", f"tokens.eval_source={out}")
    tt.tokenize(runs / "prologue", out, source=images, weights="raw")
    assert "other weights" in refused("eval", runs / "prologue-prior", f"tokens.source={out}")


def test_eval_never_passes_training_images_off_as_unseen(tmp_path, command, refused, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    pixels = np.random.default_rng(0).integers(0, 256, (45, 8, 8), np.uint8)
    for name, part in {"seen": pixels[:40], "copy": pixels[:40], "held": pixels[40:]}.items():
        np.save(f"{name}.npy", part)
    tt.train("run", preset="tiny", overrides=["run.steps=1", "data.source=seen.npy", "data.eval_source=held.npy"])
    for key in ("data.source=copy.npy", "data.eval_source=null"):
        caplog.clear()
        assert tt.evaluate("run", overrides=[key])["data"] == "train" and "was trained on" in caplog.text
    assert command("eval", "run", "data.source=./seen.npy")["images"] == 5
    assert "all of" in refused("train-prior", "--from", "run", "--out", "prior", "data.eval_source=null")


def test_eval_scores_as_many_images_as_it_is_asked_to(runs, command):
    for name in ("2d", "prologue-prior"):
        assert command("eval", runs / name, "eval.test_images=7", *["eval.samples=0"] * (name != "2d"))["images"] == 7


@pytest.mark.parametrize(
    "key",
    ["eval.images=10", "eval.sample_reference=sample", "eval.feature_weights=x", "sampling.top_k=3", "--setting=nt:1"],
)
def test_eval_refuses_what_would_have_no_effect(runs, refused, key):
    assert f"{key.partition('=')[0]} has no effect" in refused("eval", runs / "2d", key)
