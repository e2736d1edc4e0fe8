"""The original's YAML and checkpoint folders, as its users have them."""

import shutil

import huggingface_hub
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tokenizer_train as tt
from tests.tokenizer_train.recordings import DATA, NAMES, Recording
from tokenizer_train.original.releases import RELEASED_PRESETS
from tokenizer_train.original.translation.arithmetic import calculate
from trainkeel import UserError

CONFIG, STAGE_2 = DATA / "prologue" / "config.yaml", DATA / "prologue" / "prior_stage.yaml"
SMALL = ["data_dir=sample", "eval_data_dir=sample:test", "batch_size=6", "num_workers=0", "torch_compile=False"]
SMALL += ["precision=fp32", "eval.images=8", "eval.shown=0"]


def test_load_config_layers_and_resolves_lazily(tmp_path, monkeypatch):
    (tmp_path / "b.yaml").write_text("patch_size: 8\nEncoder: {heads: 4}", encoding="utf-16")
    monkeypatch.setattr(
        "sys.argv", ["x", f"--configs={CONFIG},{tmp_path / 'b.yaml'}", "image_size=32", "Decoder.dim=1e2"]
    )
    config = tt.load_config()
    assert (config.x_len, config.ARModel.max_seq_len, config.Encoder.heads, config.Encoder.dim) == (16, 20, 4, 32)
    assert (config.Decoder.dim, config.Decoder.context_type, config.lr_enc_min) == (100.0, "none", 1e-5)
    with pytest.raises(ValueError, match="no config file"):
        tt.load_config(["a=1"])


def test_eval_runs_no_python(tmp_path):
    config = tt.load_config([f"--config={CONFIG}", f"""x=${{eval:'open("{tmp_path}/made", "w")'}}"""])
    with pytest.raises(Exception, match="only arithmetic"):
        _ = config.x
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("text", ["9**9**9", "round(1, -10**9)", "1/0", "().x", "'a'*9", "(-1)**0.5", "-" * 999 + "1x"])
def test_arithmetic_refuses(text):
    with pytest.raises(UserError, match="cannot calculate"):
        calculate(text)


@given(
    st.recursive(
        st.integers(1, 9).map(str),
        lambda x: (
            st.builds("({} {} {})".format, x, st.sampled_from("+-*"), x)
            | st.builds("{}({} / 7)".format, st.sampled_from(["int", "round"]), x)
            | st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), x, x)
        ),
        max_leaves=8,
    )
)
def test_arithmetic_agrees_with_python(text):
    assert calculate(text) == eval(text)


def test_the_translated_stages_train_as_the_published_preset_does():
    changes = ["ae_no_label=True", "label_drop_prob=1.0"]
    ours, theirs = tt.train_config("prologue-b-b"), tt.train_config(config=CONFIG, overrides=changes)
    same = "phases batch_size optimizer prior_optimizer discriminator_optimizer loss label_dropout visual_dropout"
    assert all(getattr(ours, key) == getattr(theirs, key) for key in same.split())
    assert (theirs.run.steps, theirs.model.variant, theirs.model.decoder.dim) == (2_000_000, "prologue", 48)
    ours, theirs = (
        tt.prior_config("prologue-b-b"),
        tt.prior_config(config=f"{CONFIG},{STAGE_2}", overrides=["ar_beta2=0.96"]),
    )
    assert (theirs.optimizer, theirs.tokens, theirs.batch_size) == (ours.optimizer, ours.tokens, 2048)
    assert (theirs.run.steps, theirs.model.dropout, theirs.visual_dropout) == (500_000, 0.1, 0)


def test_either_style_of_override_and_a_partial_file(tmp_path):
    changes = [
        "dim=64",
        "rope_axes_dim=[8,8,16]",
        "Decoder.heads=2",
        "Decoder.dim=64",
        "run.seed=3",
        "exp_total_phase_steps=9",
    ]
    config = tt.train_config(config=CONFIG, overrides=changes)
    assert (config.model.encoder.dim, config.run.seed, config.run.steps, config.planned_steps) == (64, 3, 9, 2_000_000)
    (tmp_path / "large.yaml").write_text("ARModel: {dim: 1024, layer_num: 24, heads: 16}")
    assert tt.prior_config("prologue-b-b", tmp_path / "large.yaml").model == tt.prior_config("prologue-b-l").model


@pytest.mark.parametrize(
    "override",
    [
        "Encoder.context_type=cross",
        "Encoder.causal=True",
        "Decoder.norm_layer=LayerNorm",
        "Encoder.abs_pos=True",
        "ARModel.ffn_type=mlp",
        "ARModel.rope_input_type=hybrid",
        "ARModel.bos_zero_rope=True",
        "Quantizer.codebook_proj=linear",
        "Quantizer.use_entropy_loss=True",
        "Quantizer.ste=LFQ",
        "GANLoss.disc_type=dino",
        "resume_train=True",
        "Encoder.layer_nmu=3",
        "lr_emc=3",
    ],
)
def test_what_is_not_built_is_refused_by_key(override):
    with pytest.raises(UserError, match=override.split("=")[0]):
        tt.train_config(config=CONFIG, overrides=[override])


@pytest.mark.parametrize("name", NAMES)
def test_an_import_gives_the_recorded_outputs(name, tmp_path, command):
    r = Recording(name)
    prior = ["--prior", r.folder / r.case["prior_folder"], "--prior-weights", "ema" if r.case["prior_ema"] else "raw"]
    command("import", r.folder / "tokenizer", *prior, "--config", r.folder / "config.yaml", "--out", tmp_path / "e")
    model = tt.load_model(tmp_path / "e")
    assert r.matches("reconstruction", model.tokenizer(r.images, r.labels).reconstruction)
    assert r.matches("logits", model.prior(r.tokens, r.labels))
    assert tt.sample(tmp_path / "e", 3, classes=4)["images"].shape == (3, 16, 16, r.images.shape[1])


def test_an_import_from_the_hub_takes_only_safetensors(tmp_path, monkeypatch):
    def download(repository, allow_patterns):
        assert (repository, allow_patterns) == ("Some/one", ["tokenizer/model*.safetensors"])
        return DATA / "prologue"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    r = Recording("prologue")
    out = tt.import_original("hf://Some/one/tokenizer", tmp_path / "e", config=CONFIG)
    assert torch.equal(tt.load_model(out).encode(r.images), r.tokens)
    assert tt.sample(out, 2)["images"].shape == (2, 16, 16, 3)  # From the companion prior.


def test_a_released_name_implies_its_preset(tmp_path):
    assert len(RELEASED_PRESETS) == 15 and all(tt.train_config(preset) for preset in RELEASED_PRESETS.values())
    shutil.copytree(DATA / "2d" / "tokenizer", tmp_path / "2d-tokenizer")
    with pytest.raises(UserError, match=r"dec\.cond_proj\.0\.bias is \[8\] there, \[32\] by the config"):
        tt.import_original(
            tmp_path / "2d-tokenizer", tmp_path / "e", overrides=["model.encoder.layers=1", "model.decoder.layers=1"]
        )
    with pytest.raises(UserError, match="pass --config or --preset"):
        tt.import_original(DATA / "2d" / "tokenizer", tmp_path / "e")
    with pytest.raises(UserError, match="holds no EMA"):
        tt.load_original_tokenizer(DATA / "grey" / "tokenizer", Recording("grey").config, ema=True)


def test_its_files_train_both_stages_unchanged(tmp_path, command):
    phases = "phases=4:DO_L1-DO_GAN_G-DO_PRIOR_ENC,DO_GAN_D-DO_PRIOR_AR:1,1"
    assert command("train", "--config", CONFIG, "--out", tmp_path / "a", *SMALL, phases)["step"] == 4
    files = ["--config", CONFIG, "--config", STAGE_2, "phases=3:DO_PRIOR_AR,1", "continuous_training=True"]
    results = command(
        "train-prior", "--from", tmp_path / "a", "--out", tmp_path / "b", *files, *SMALL, "crop_type=center"
    )
    assert (results["step"], results["initialised_anew"]) == (3, {"prior": []})


def test_post_trains_a_prologue_onto_its_2d_checkpoint_and_leaves_that_alone(tmp_path):
    changes = [
        *SMALL,
        "phases=4:DO_PRIOR_ENC,DO_PRIOR_AR:1,1",
        "lr_scheduler=none",
        f"resume_ckpt_path={DATA / '2d/tokenizer'}",
    ]
    tt.train(tmp_path, config=DATA / "post" / "config.yaml", overrides=changes)
    r, trained = Recording("2d"), tt.load_model(tmp_path, weights="raw")
    assert torch.equal(trained.encode(r.images)[:, 4:], r.tokenizer.encode(r.images))
    torch.testing.assert_close(trained(r.images).reconstruction, r.tokenizer(r.images).reconstruction)
    assert trained.semantic_quantizer.proj_in.bias.any()


def test_a_prior_trains_on_its_token_files(tmp_path, refused):
    tt.import_original(DATA / "prologue" / "tokenizer", tmp_path / "t", config=CONFIG)
    rows = np.load(DATA / "train_pretoken_tencrop.npz")["data"]
    rows[:, :-1] %= 12
    rows[:, -1] %= 5
    np.savez_compressed(tmp_path / "train_pretoken_tencrop.npz", data=rows)
    changes = [*SMALL, f"pretoken_dir={tmp_path}", "run.steps=2"]
    assert tt.train_prior(tmp_path / "t", tmp_path / "p", config=[CONFIG, STAGE_2], overrides=changes)["step"] == 2
    assert tt.evaluate(tmp_path / "p", overrides=["eval.samples=0"])["images"] == 1
    np.savez(tmp_path / "short.npz", data=rows[:, 3:])
    line = refused(
        "train-prior", "--from", tmp_path / "t", "--out", tmp_path / "q", f"tokens.source={tmp_path / 'short.npz'}"
    )
    assert "rows of 197 tokens" in line and "crops of 20" in line and not (tmp_path / "q").exists()


def test_overrides_win_over_later_files_and_variables_count_without_their_sections():
    mine = {"batch_size": 16, "optimizer.lr": 0.5, "run.seed": 1}
    config = tt.train_config(config=[CONFIG, mine], overrides=["batch_size=8", "lr_enc=1e-4", "codebook_size=99"])
    assert (config.batch_size, config.optimizer.lr, config.model.codebook_size, config.run.seed) == (8, 1e-4, 99, 1)
    model = tt.train_config("2d", {"z_dim": 8}, ["ae_no_label=False", "drop=0.2"]).model
    assert (model.code_dim, model.condition, model.decoder.dropout) == (8, "label", 0.2)


def test_its_raw_tokenizer_imports_and_its_prior_fine_tunes(tmp_path):
    r = Recording("prologue")
    tt.import_original(r.folder / "tokenizer", tmp_path / "t", config=CONFIG, overrides=["ema_reconstruction=False"])
    raw = tt.load_original_tokenizer(r.folder / "tokenizer", r.config, ema=False)
    torch.testing.assert_close(tt.load_model(tmp_path / "t", weights="raw").state_dict(), raw.state_dict())
    changes = [*SMALL, "crop_type=center", "run.steps=1", "lr_ar=0", f"resume_ckpt_path={r.folder / 'prior'}"]
    tt.train_prior(tmp_path / "t", tmp_path / "p", config=[CONFIG, STAGE_2], overrides=changes)
    loaded = tt.load_original_prior(r.folder / "prior", r.config, ema=True)
    torch.testing.assert_close(tt.load_model(tmp_path / "p").prior.semantic_emb.weight, loaded.semantic_emb.weight)
