"""The poster style of the generator, and training the splitter."""

import hashlib

import numpy as np
import pytest
import torch

import layered_flux as lf
from layered_flux.posters.networks import PosterNetworks
from layered_flux.training.poster.examples import DesignExamples, matte_of
from layered_flux.training.poster.losses import finder_losses, matting_losses
from tests.layered_flux.posters.test_splitter import drawn, poster, with_shadow
from trainkeel import open_checkpoint
from trainkeel.errors import UserError

UNSCORED = {"eval.designs": 0}


def weights(run):
    return open_checkpoint(run, "last").read("network")


def test_posters_vary_and_are_the_stack_of_their_layers(tmp_path):
    config = lf.SynthConfig(style="poster", size=300, count=24)
    designs = list(lf.DesignGenerator(config))
    errors = [np.abs(design.merged[..., :3].astype(int) - design.image).mean() for design in designs]
    assert 0 < np.count_nonzero(errors) < 16 and max(errors) < 12  # Some have been through JPEG.
    assert {layer.kind for design in designs for layer in design.layers} == {"text", "shape", "art", "photo"}
    assert len({design.size for design in designs}) > 20 and max(max(design.size) for design in designs) <= 300
    lf.synth(tmp_path, n=1, start=5, overrides=["synth.style=poster", "synth.size=300"])
    stored = lf.read_design(tmp_path / "sample_000005")
    assert (stored.image == designs[5].image).all() and stored.boxes == designs[5].boxes


@pytest.mark.parametrize("size", [16, 40])
def test_tiny_posters_can_be_drawn_and_learnt_from(size):
    for design in lf.DesignGenerator(lf.SynthConfig(style="poster", size=size, count=40)):
        examples, rng = DesignExamples(design), np.random.default_rng(0)
        assert np.isfinite(examples.page(rng)["boxes"]).all()
        assert not design.layers or np.isfinite(examples.layer(rng)["cues"]).all()


def test_a_layer_is_taken_apart_into_body_shadow_and_opacity():
    disc = drawn("shape", (200, 30, 30), lambda draw: draw.ellipse((300, 300, 900, 900), 255))
    matte = matte_of(shaded := with_shadow(disc))
    assert matte.body == pytest.approx(disc.box, abs=1) and matte.shadow.max() > 80
    assert np.abs(matte.coverage.astype(int) - disc.within(shaded.box).pixels[..., 3]).mean() < 1.5
    glass = matte_of(drawn("shape", (0, 0, 0, 102), lambda draw: draw.rectangle((300, 300, 899, 899), 255)))
    assert glass.opacity == pytest.approx(0.4) and glass.coverage.min() == 255 and not glass.shadow.any()


def test_the_shipped_networks_have_far_lower_losses_than_new_ones():
    """This ties the weights to the examples, so a change to the cues or the targets is noticed."""
    examples, rng = DesignExamples(poster("gradient")), np.random.default_rng(0)
    page, *layers = (
        {name: torch.from_numpy(x.copy())[None] for name, x in example.items()}
        for example in [examples.page(rng), *(examples.layer(rng) for _ in range(4))]
    )

    def losses(networks):
        finder = sum(finder_losses(networks.finder, page).values())
        return torch.cat([finder, sum(sum(matting_losses(networks.matting, x).values()) for x in layers)])

    assert (losses(lf.load_splitter().networks) < 0.4 * losses(PosterNetworks())).all()


@pytest.mark.slow
def test_a_run_continues_exactly_and_splits_like_the_built_in_one(tmp_path):
    results = lf.train(tmp_path / "straight", preset="tiny-poster")
    assert results["metrics"]["eval/alpha_iou"] > 0.5 and "eval/found_f1" in results["metrics"]
    lf.train(run := tmp_path / "stopped", preset="tiny-poster", overrides=UNSCORED | {"run.steps": 3})
    lf.train(run, preset="tiny-poster", overrides=UNSCORED)
    straight, continued = weights(tmp_path / "straight"), weights(run)
    assert all(torch.equal(straight[name], continued[name]) for name in straight)
    model, truth = lf.load_model(lf.export(run, tmp_path / "export")), poster("flat")
    assert model.fingerprint != lf.load_splitter().fingerprint
    assert np.abs(model.decompose(truth.image, truth.boxes).merged.astype(int) - truth.merged).mean() < 0.5
    assert lf.evaluate_model(run, data=[truth])["good_layers"] == 1


def test_it_is_fine_tuned_on_psd_files(tmp_path, main):
    (documents := tmp_path / "documents").mkdir()
    for name in ("flat", "gradient", "checks"):
        lf.write_psd(poster(name), documents / f"{name}.psd")
    keys = f"data.source={documents}", "run.steps=2", "batch_size=2", "eval.designs=1", "synth.size=200"
    assert main(["train", "--preset", "poster-finetune", "--out", str(tmp_path / "run"), *keys]) == 0
    shipped = lf.load_splitter().networks.state_dict()
    moves = [float((tensor - shipped[name]).abs().max()) for name, tensor in weights(tmp_path / "run").items()]
    assert 0 < max(moves) < 0.01


@pytest.mark.parametrize(
    ("preset", "key", "message"),
    [
        ("tiny-poster", "model.size=64", "model.size has no effect"),
        ("tiny-poster", "synth.text=0.5", "has no effect with synth.style=poster"),
        ("tiny-poster", "poster.generated=0.5", "poster.generated has no effect"),
        ("tiny", "poster.reuse=2", "is for model.codec=poster"),
    ],
)
def test_keys_without_an_effect_are_refused(tmp_path, preset, key, message):
    with pytest.raises(UserError, match=message):
        lf.train(tmp_path / "run", preset=preset, overrides=[key])
    assert not (tmp_path / "run").exists()


def test_the_names_and_shapes_of_the_weights_stay():
    """Fine-tuned runs store them. Another architecture needs a new model version and a way to load this one."""
    shapes = sorted((name, tuple(tensor.shape)) for name, tensor in PosterNetworks().state_dict().items())
    assert hashlib.sha256(repr(shapes).encode()).hexdigest()[:16] == "0306df1abaa984c8"
