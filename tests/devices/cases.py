"""A trainer and its overrides for each way through a training step."""

PROLOGUE = {
    "phases": "60:DO_L1-DO_L2-DO_GAN_G-DO_PRIOR_ENC,DO_GAN_D-DO_PRIOR_AR:1,1",
    "model": {"variant": "prologue", "condition": "constant"},
    "optimizer.ema_half_life": 10,
    "loss": {"adaptive_gan": True, "prologue_diversity": 0.1},
    "discriminator.r1_every": 2,
    "restart.every": 1,
    "visual_dropout": 0.5,
}
LORA = {
    "model": {"codec": "vae", "size": 32, "slots": 8, "text_length": 8},
    "synth": {"count": 2, "elements": [1, 2]},
    "base.random": True,
    "data": {"shuffle_colours": False, "sort_window": 1},
    "optimizer.name": "adamw",
    "batch_size": 2,
    "eval.designs": 0,
}
NCSNPP = {"backbone": "ncsnpp", "num_channels": 8, "channel_mult": [1]}
PIXELS = {"env.id": "rl_tools.catch:Catch"}
DOORS = {"env.id": "tests.rl_tools.worlds:Doors", "env.kwargs.strict": False, "loss.exploration": 0.1}

CASES = {
    "tokenizer": ("tokenizer", PROLOGUE),
    "fsq tokenizer": ("tokenizer", {"model": {"quantizer": "fsq", "network": "convolution"}}),
    "bsq tokenizer": ("tokenizer", {"model.quantizer": "bsq"}),
    "residual tokenizer": ("tokenizer", {"model": {"quantizer": "residual", "codes_per_patch": 2}, "restart.every": 1}),
    "prior": ("prior", {"model": {"dropout": 0.1, "embedding_dropout": 0.1, "condition": "label"}}),
    "vae": ("vae", {}),
    "score prior": ("score prior", {"model": NCSNPP, "objective.drop_inactive_var": True}),
    "conditional score prior": ("score prior", {"model.conditioning": "class"}),
    "pixel flux": ("flux", {"synth.count": 12}),
    "lora flux": ("flux", LORA),
    "agent": ("agent", {"env.id": "Pendulum-v1"}),
    "pixel agent": ("agent", PIXELS | {"model.rep_loss": "dreamerpro"}),
    "masked agent": ("agent", DOORS),
    "control agent": ("agent", DOORS | {"model.kind": "control", "loss.imagined_share": 0.5}),
    "continuous control agent": ("agent", {"model.kind": "control", "env.id": "Pendulum-v1"}),
}
