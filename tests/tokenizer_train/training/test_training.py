import shutil

import numpy as np
import pytest
import torch

import tokenizer_train as tt
from tests.processes import kill_during_saves, outcome, python, run
from tokenizer_train.commands.train import build_trainer
from trainkeel import RunError, UserError, open_checkpoint, read_metrics

QUICK = ["eval.images=12", "eval.shown=0"]


def stage(*overrides):
    """Build a trainer without training it. Nothing is written to its run folder."""
    return build_trainer("unused-run", preset="tiny-prologue", overrides=["loss.gan_start=0", *overrides])


def snapshot(trainer):
    models = {
        "enc": trainer.tokenizer.enc,
        "dec": trainer.tokenizer.dec,
        **{k: u.model for k, u in trainer.updaters.items()},
    }
    del models["tokenizer"]
    return {name: torch.cat([p.detach().flatten() for p in model.parameters()]) for name, model in models.items()}


def test_both_stages_learn(runs):
    losses = [row["loss/l2"] for row in read_metrics(runs / "2d")]
    assert losses[-1] < losses[0] / 2
    assert read_metrics(runs / "2d-prior")[-1]["eval/bits_per_token"] < 3.5  # 32 codes at random cost 5.


@pytest.mark.parametrize("verb", ["train", "train-prior"])
@pytest.mark.slow
def test_kill_9_changes_nothing(runs, tmp_path, verb, command):
    words = [
        verb,
        "--preset",
        "tiny-prologue",
        "run.steps=45",
        "run.save_every=3",
        "run.eval_every=20",
        "run.log_every=4",
    ]
    words += [
        *QUICK,
        *(["--from", runs / "prologue"] if verb == "train-prior" else ["data.crop=random", "data.flip=true"]),
    ]
    run(python("-m", "tokenizer_train", *words, "--out", tmp_path / "straight"))
    kill_during_saves(
        python("-m", "tokenizer_train", *words, "--out", tmp_path / "killed"), tmp_path / "killed", kills=3
    )
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "straight")


@pytest.mark.slow
def test_three_ranks_train_tokenize_and_score_as_one(tmp_path):
    def go(ranks, *words):
        return run(python("-m", "tokenizer_train", *words, ranks=ranks)).stdout

    settings = ["run.steps=2", "restart.every=0", "eval.images=50", "eval.batch_size=7", "optimizer.name=adamw"]
    go(3, "train", "--preset", "tiny", "--out", tmp_path / "three", *settings)
    tt.train(tmp_path / "one", preset="tiny", overrides=settings)
    assert outcome(tmp_path / "three")[0] == [pytest.approx(row, rel=1e-3) for row in outcome(tmp_path / "one")[0]]
    go(3, "train-prior", "--from", tmp_path / "one", "--out", tmp_path / "prior", "run.steps=2", "eval.batch_size=300")
    tt.tokenize(tmp_path / "one", tmp_path / "one.npz")
    cached = np.load(tmp_path / "prior" / "cache" / "train" / "rows.npy")
    assert (cached == np.load(tmp_path / "one.npz")["data"]).mean() > 0.999


@pytest.mark.parametrize(
    ("flags", "moved"),
    [
        ("DO_L1", {"enc", "dec"}),
        ("DO_GAN_G", {"enc", "dec"}),
        ("DO_GAN_D", {"discriminator"}),
        ("DO_PRIOR_ENC", {"enc"}),
        ("DO_PRIOR_AR", {"prior"}),
        ("DO_L2-DO_GAN_G-DO_GAN_D-DO_PRIOR_AR", {"enc", "dec", "discriminator", "prior"}),
    ],
)
def test_a_flag_moves_its_networks_and_no_others(flags, moved):
    trainer = stage(f"phases=1:{flags}:1 1:DO_GAN_D-DO_PRIOR_AR:1", "loss.adaptive_gan=true")
    before = snapshot(trainer)
    trainer.step(1)
    assert {name for name, weights in snapshot(trainer).items() if not torch.equal(weights, before[name])} == moved
    assert all(p.grad is None for updater in trainer.updaters.values() for p in updater.parameters)


def test_a_cycle_reuses_its_batch_and_the_outputs_from_before_the_update():
    trainer = stage("phases=8:DO_L2,DO_GAN_D:1,1", "optimizer.warmup=0", "optimizer.lr=0.1")
    images = trainer.batches.at(1)["images"]
    fake = trainer.tokenizer(images).reconstruction
    expected = trainer.adversary.discriminator_loss(images, fake).adversarial
    trainer.step(1)
    torch.testing.assert_close(trainer.step(2)["loss/discriminator"], expected)
    trainer.step(3)
    assert trainer._batch[0] == 2


def test_each_schedule_counts_its_own_updates_and_early_gan_steps_are_skipped():
    rates = [
        f"{name}.{key}"
        for name in ("optimizer", "discriminator_optimizer")
        for key in ("schedule=linear", "warmup=0", "peak=0", "lr=0.004")
    ]
    trainer = stage("phases=8:DO_L2-DO_GAN_G,DO_GAN_D:1,1", "loss.gan_start=4", *rates)
    rows = [trainer.step(step) for step in range(1, 9)]
    assert [row["tokenizer/lr"] for row in rows[::2]] == pytest.approx([0.004, 0.003, 0.002, 0.001])
    assert rows[1] == rows[3] == {} and "loss/gan" not in rows[2] and "loss/gan" in rows[4]
    assert [row["discriminator/lr"] for row in rows[5::2]] == pytest.approx([0.004, 0.002])


def test_accumulation_equals_one_large_batch():
    same = "phases=2:DO_L2-DO_PRIOR_ENC,DO_PRIOR_AR:1,1", "visual_dropout=0", "label_dropout=0"
    found = [[trainer.step(step) for step in (1, 2)] for trainer in (stage(*same), stage(*same, "accumulation=3"))]
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-6)


def test_the_prior_term_weighs_prologue_and_visual_sums_over_all_steps():
    trainer = stage("phases=1:DO_PRIOR_ENC:1", "visual_dropout=0", "label_dropout=0")
    batch = trainer.batches.at(1)
    nats = trainer.prior.nats(trainer.tokenizer.encode(batch["images"]), batch["labels"])
    values = trainer.step(1)
    torch.testing.assert_close(values["loss/prior_prologue"], nats[:, :5].sum() / (12 * 54))
    torch.testing.assert_close(values["loss/prior_prologue"] + values["loss/prior_visual"], nats.mean())


def test_weight_decay_spares_vectors_norms_and_affines():
    updater = stage("prior_optimizer.weight_decay=0.03").updaters["prior"]
    groups = [group for optimizer in updater.optimizers.values() for group in optimizer.param_groups]
    decayed = {id(p) for group in groups if group["weight_decay"] for p in group["params"]}
    spared = {name for name, p in updater.model.named_parameters() if id(p) not in decayed}
    assert {"ar_model.layers.0.adaln_1.affine.weight", "ar_model.layers.0.attn1.q_norm.weight"} < spared
    assert all("affine" in name or "norm" in name or "cond_proj" in name for name in spared)


def test_restarts_revive_a_collapsed_codebook_which_is_otherwise_warned_of(caplog):
    def used(every):
        trainer = stage(
            "phases=12:DO_L2:1", f"restart.every={every}", "optimizer.ema_half_life=0", "optimizer.lr=0", *QUICK
        )
        trainer.tokenizer.quantizer.embedding.weight.data[:] = 1
        for step in range(1, 13):
            trainer.step(step)
        return trainer.evaluate(12)["eval/codebook_usage"]

    assert used(every=2) > 0.6 and "the codebook has collapsed" not in caplog.text
    assert used(every=0) == 1 / 32 and "the codebook has collapsed: 1 of 32" in caplog.text


def test_bf16_trains_and_samples(tmp_path):
    settings = ["run.steps=6", "run.precision=bf16", "eval.images=12", "eval.shown=1"]
    assert np.isfinite(tt.train(tmp_path, preset="tiny-prologue", overrides=settings)["metrics"]["eval/bits_per_token"])


def test_a_longer_run_continues_as_if_it_had_been_long(runs, tmp_path):
    tt.train(tmp_path, preset="tiny", overrides={"run.steps": 20})
    tt.train(tmp_path, preset="tiny")
    assert outcome(tmp_path)[1] == outcome(runs / "2d")[1]


@pytest.mark.parametrize(
    "override",
    ["run.seed=1", "data.source=sample:test", "data.eval_fraction=0.2", "data.image_size=32", "model.codebook_size=8"],
)
def test_other_data_seeds_and_sizes_are_refused_by_key(runs, refused, override):
    assert override.split("=")[0] in refused("train", "--preset", "tiny", "--out", runs / "2d", override)


def test_a_prior_keeps_its_tokenizer(runs, tmp_path, refused):
    assert "another kind of run" in refused("train-prior", "--from", runs / "2d", "--out", runs / "2d")
    tt.train(tmp_path / "t", preset="tiny", overrides=["run.steps=2", *QUICK])
    tt.train_prior(tmp_path / "t", tmp_path / "p", overrides=["run.steps=2", *QUICK])
    assert "use the run's own copy) is not what" in refused(
        "train-prior", "--from", runs / "2d", "--out", tmp_path / "p"
    )
    shutil.rmtree(tmp_path / "t")
    (tmp_path / "p" / "cache" / "train" / "rows.npy").write_bytes(b"damaged")
    assert tt.train_prior(None, tmp_path / "p", overrides=["run.steps=4", *QUICK])["step"] == 4


def test_fine_tuning_on_other_classes_keeps_what_it_can_and_lists_the_rest(runs, tmp_path, caplog):
    data = np.random.default_rng(0).integers(0, 256, (30, 28, 28), np.uint8), np.array(["Bag", "Hat", "Cap"] * 10)
    source = tt.export(runs / "prologue-prior", tmp_path / "export")
    frozen = {"run.init_from": source, "run.steps": 1, "optimizer.lr": 0, "eval.shown": 0}
    first = tt.train(tmp_path / "t", preset="tiny-prologue", overrides=frozen | {"phases": "1:DO_L2:1"}, data=data)
    assert first["initialised_anew"]["tokenizer"] == [
        f"{part}.cond_proj.0.weight (2 of 3 classes)" for part in ("dec", "enc")
    ]
    second = tt.train_prior(tmp_path / "t", tmp_path / "p", overrides=frozen, data=data)
    assert second["initialised_anew"] == {"prior": ["bos_emb.weight (2 of 3 classes)"]}
    assert "initialised anew: bos_emb.weight" in caplog.text
    old, new = tt.load_model(source), tt.load_model(tmp_path / "p")
    images = torch.rand(2, 1, 28, 28)
    torch.testing.assert_close(new.tokenizer(images).reconstruction, old.tokenizer(images).reconstruction)
    rows = [model.prior.bos_emb.weight[[model.classes.index("Bag"), -1]] for model in (old, new)]
    torch.testing.assert_close(*rows)


def test_fine_tuning_another_architecture_is_refused(runs, tmp_path):
    with pytest.raises(UserError, match="has other sizes"):
        tt.train(tmp_path / "t", preset="demo", overrides={"run.init_from": runs / "2d"})
    assert not (tmp_path / "t").exists()


def test_ema_and_raw_weights_can_be_chosen(runs):
    saved = open_checkpoint(runs / "prologue")
    for weights, part in {"auto": "tokenizer_ema", "raw": "tokenizer"}.items():
        torch.testing.assert_close(tt.load_model(runs / "prologue", weights=weights).state_dict(), saved.read(part))
    assert not torch.equal(*(saved.read(part)["dec.out.weight"] for part in ("tokenizer", "tokenizer_ema")))


def test_a_frozen_encoder_stays_without_dropout_after_an_evaluation():
    trainer = stage("model.variant=post", "phases=2:DO_PRIOR_ENC,DO_PRIOR_AR:1,1", "optimizer.ema_half_life=0", *QUICK)
    trainer.evaluate(1)
    assert trainer.tokenizer.semantic_enc.training and not trainer.tokenizer.enc.training


def test_an_extended_run_returns_to_no_earlier_phase(tmp_path):
    settings = ["phases=2:DO_L2:1 4:DO_L1:1", "run.log_every=1", *QUICK]
    for steps in (6, 18, 20):
        tt.train(tmp_path, preset="tiny", overrides=[*settings, f"run.steps={steps}"])
    assert [row["step"] for row in read_metrics(tmp_path) if "loss/l2" in row] == [1, 2]


def test_a_change_that_needs_state_is_refused_and_an_idle_one_is_not_recorded(runs, refused, command):
    words, before = ["train", "--preset", "tiny", "--out", runs / "2d"], (runs / "2d" / "config.yaml").read_text()
    assert "optimizer.ema_half_life needs tokenizer_ema" in refused(*words, "optimizer.ema_half_life=5")
    assert "data.eval_source" in refused(*words, "data.eval_source=sample:test")
    assert command(*words, "optimizer.lr=0.5")["step"] == 40 and (runs / "2d" / "config.yaml").read_text() == before


def test_a_last_update_that_ruins_the_weights_is_not_saved(tmp_path):
    with pytest.raises(RunError, match="eval/psnr is nan"):
        tt.train(tmp_path, config=tt.train_config("tiny"), overrides=["optimizer.lr=1e38", "run.steps=1", *QUICK])
    assert not list((tmp_path / "checkpoints").iterdir())


def test_phases_that_leave_a_network_random_are_warned_of(caplog):
    stage("phases=2:DO_GAN_G:1")
    assert "the prologue stays random" in caplog.text and "the discriminator stays random" in caplog.text
