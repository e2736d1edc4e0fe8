"""Tables of the original project's config keys.

A key is renamed to one of ours, must have the only value that is supported (`ONLY`), or has no effect here.
"""

from typing import Any

# The next tables map the original's keys to ours.
BOTH_STAGES = {
    "data_dir": "data.source",
    "eval_data_dir": "data.eval_source",
    "image_size": "data.image_size",
    "num_channels": "data.channels",
    "xflip": "data.flip",
    "num_workers": "data.workers",
    "seed": "run.seed",
    "torch_compile": "run.compile",
    "log_freq": "run.log_every",
    "eval_freq": "run.eval_every",
    "ckpt_freq": "run.save_every",
    "batch_size": "batch_size",
    "label_drop_prob": "label_dropout",
    "grad_norm_freq": "gradient_norms_every",
    "eval_batch_size": "eval.batch_size",
    "visualize_img_num": "eval.shown",
    "num_fid_samples": "eval.samples",
    "cfg": "sampling.guidance",
    "cfg_schedule": "sampling.schedule",
    "cfg_power": "sampling.power",
    "temperature": "sampling.temperature",
    "semantic_temperature": "sampling.prologue_temperature",
    "topK": "sampling.top_k",
    "topP": "sampling.top_p",
}
# Guidance with one span for the prologue and one for the visual tokens.
TWO_SPANS = {
    "semantic_cfg_scale": "sampling.prologue_guidance",
    "semantic_cfg_schedule": "sampling.prologue_schedule",
    "semantic_cfg_power": "sampling.prologue_power",
    "semantic_cfg_start": "sampling.prologue_start",
    "visual_cfg_scale": "sampling.guidance",
    "visual_cfg_schedule": "sampling.schedule",
    "visual_cfg_power": "sampling.power",
    "visual_cfg_start": "sampling.start",
}
TOKENIZER_STAGE = {
    "phases": "phases",
    "prior_visual_dropout": "visual_dropout",
    "lr_enc": "optimizer.lr",
    "lr_dec": "decoder_lr",
    "lr_enc_min": "optimizer.end_lr",
    "weight_decay_enc": "optimizer.weight_decay",
    "grad_clip_enc": "optimizer.clip",
    "ae_ema_halflife": "optimizer.ema_half_life",
    "lr_gan_loss": "discriminator_optimizer.lr",
    "lr_gan_loss_min": "discriminator_optimizer.end_lr",
    "weight_decay_gan": "discriminator_optimizer.weight_decay",
    "grad_clip_gan": "discriminator_optimizer.clip",
    "l1_weight": "loss.l1",
    "l2_weight": "loss.l2",
    "lpips_weight": "loss.perceptual",
    "perceptual_network": "loss.perceptual_network",
    "convnext_weight": "loss.second_network",
    "commitment_loss_weight": "loss.quantizer",
    "gan_G_weight": "loss.gan",
    "gan_start": "loss.gan_start",
    "disc_adaptive_weight": "loss.adaptive_gan",
    "prior_enc_semantic_weight": "loss.prior_prologue",
    "prior_enc_visual_weight": "loss.prior_visual",
    "gan_D_weight": "discriminator.weight",
    "GANLoss.disc_dim": "discriminator.dim",
    "GANLoss.disc_num_layers": "discriminator.layers",
    "GANLoss.disc_loss": "discriminator.loss",
    "GANLoss.gen_adv_loss": "discriminator.generator_loss",
    "GANLoss.lecam_loss_weight": "discriminator.lecam",
    "GANLoss.r1_weight": "discriminator.r1",
}
PRIOR_OPTIMIZER = {
    "lr_ar": "lr",
    "lr_ar_min": "end_lr",
    "weight_decay_ar": "weight_decay",
    "ar_ema_halflife": "ema_half_life",
}
SCHEDULE = {"lr_scheduler": "schedule", "warmup_steps": "warmup", "peak_steps": "peak", "grad_clip": "clip"}
TOKENIZER = {
    "patch_size": "patch_size",
    "z_len": "latent_tokens",
    "Quantizer.codebook_size": "codebook_size",
    "Quantizer.z_dim": "code_dim",
    "Quantizer.vq_beta": "commitment",
    "Encoder.cond_dim": "condition_dim",
    "SemanticQuantizer.codebook_size": "prologue_codebook_size",
    "SemanticQuantizer.z_dim": "prologue_code_dim",
    "SemanticQuantizer.temperature": "prologue_temperature",
}
TRANSFORMER = {
    "layer_num": "layers",
    "dim": "dim",
    "heads": "heads",
    "mlp_ratio": "mlp_ratio",
    "rope_axes_dim": "rope_axes",
    "drop": "dropout",
    "emb_dropout": "embedding_dropout",
    "attn_drop": "attention_dropout",
}
PRIOR = {"use_eos": "separator", "ARModel.tied_embedding": "tied_embedding", "ARModel.cond_dim": "condition_dim"}
# The original's sections refer to top-level variables. Where a file lacks a section's key, the variable is used.
_SHARED_VARIABLES = {key: key for key in ("norm_layer", "ffn_type", "abs_pos", "rope", "use_label")}
_AUTOENCODER = {
    "dim": "dim",
    "rope_axes_dim": "rope_axes_dim",
    "drop": "drop",
    "emb_dropout": "emb_drop",
    "attn_drop": "attn_drop",
}
_SECTION_VARIABLES = {
    "Encoder": {**_SHARED_VARIABLES, **_AUTOENCODER, "cond_dim": "cond_emb_dim"},
    "Decoder": {**_SHARED_VARIABLES, **_AUTOENCODER},
    "SemanticEncoder": {**_AUTOENCODER, "dim": "semantic_dim"},
    "Quantizer": {"codebook_size": "codebook_size", "z_dim": "z_dim"},
    "ARModel": {
        **_SHARED_VARIABLES,
        "cond_dim": "cond_emb_dim",
        "drop": "ar_drop",
        "emb_dropout": "ar_emb_drop",
        "attn_drop": "ar_attn_drop",
    },
}
VARIABLES = {f"{section}.{key}": name for section, names in _SECTION_VARIABLES.items() for key, name in names.items()}
# Values that we spell differently, by our key.
SPELLINGS = {
    "loss.perceptual_network": {"both": "vgg+convnext"},
    "discriminator.loss": {"non-saturating": "vanilla"},
    "discriminator.generator_loss": {"non-saturating": "vanilla"},
    "schedule": {"none": "constant"},
}

_ANY_TRANSFORMER = {"attn_norm": True, "abs_pos": False, "rope": True, "norm_layer": "RMSNorm", "ffn_type": "geglu"}
_ANY_TRANSFORMER |= {"out_act": False, "bos_zero_rope": False}
_BIASES = ("ffn_bias", "out_bias", "attn_out_bias")
_OF_TOKENIZER = {
    **_ANY_TRANSFORMER,
    "causal": False,
    "input_layer": True,
    "input_bias": True,
    **dict.fromkeys(_BIASES, True),
}
_QUANTIZER = {"use_entropy_loss": False, "z_norm_type": "l2", "codebook_proj": "l2", "frozen_codebook": False}
# For each section, the keys of which only one value is supported.
ONLY: dict[str, dict[str, Any]] = {
    "Encoder": {**_OF_TOKENIZER, "out_norm": False, "out_layer": False},
    "SemanticEncoder": {**_OF_TOKENIZER, "out_norm": False, "out_layer": False},
    "Decoder": {**_OF_TOKENIZER, "out_norm": True, "out_layer": True},
    "ARModel": {**_ANY_TRANSFORMER, "causal": True, "input_layer": False, "out_norm": True, "temperature": 1.0}
    | dict.fromkeys(_BIASES, False),
    "Quantizer": {**_QUANTIZER, "ste": "VQ", "use_quant_loss": True, "pos_select_mask": False},
    "SemanticQuantizer": {**_QUANTIZER, "ste": "ProbQ", "use_quant_loss": False, "pos_select_mask": False},
    "GANLoss": {"disc_type": "patchgan", "disc_weight": 1.0},
}
# Other keys of a section: sizes that follow from the data or from other keys, and switches that change no result.
DERIVED = """
input_dim output_dim cond_dim cond_input_dim max_seq_len ctx_max_seq_len length dim use_label context_type
rope_input_type rope_ctx_type rope_theta rope_ctx_theta rope_hybrid_l_len conditional_injection ste_ar_embedding
input_bias out_layer zero_out codebook_init monitor_metrics temperature vq_beta image_size disc_in_channels aug_prob
norm_type"""
# Top-level keys that the translator reads by name, or that sections refer to.
READ = """
Prologue share_semantic_codebook share_semantic_encoder semantic_input_type semantic_drop ae_no_label precision
beta1 beta2 ar_beta1 ar_beta2 embedding_nowd lr_dec_min weight_decay_dec grad_clip_dec grad_clip_ar crop_type
eval_crop_type eval_fid_ref_path exp_total_phase_steps resume_train resume_enc resume_dec resume_gan resume_ar
resume_ckpt_path continuous_training pretoken_dir save_best num_classes patch_dim x_len dim z_dim cond_emb_dim
codebook_size semantic_dim norm_layer ffn_type abs_pos rope rope_axes_dim use_label drop emb_drop attn_drop ar_drop
ar_emb_drop ar_attn_drop"""
# Top-level keys about the original's folders, logging and machine, which our command line replaces.
IGNORED = """
wandb_dir wandb_name wandb_project save_dir tmp_dir save_ckpt visualize_freq tokenizer_ckpt_path ar_ckpt_path
use_tf32 cache_kv find_unused_parameters ema_sampling ema_reconstruction entropy_loss_weight sanity_check
sanity_check_max_size do_ar_eval_loader nocfg_sample eval_only compute_is keep_sample_npz deterministic_crop
prefix_entropy_log_base"""

_RENAMED = [*BOTH_STAGES, *TWO_SPANS, *TOKENIZER_STAGE, *PRIOR_OPTIMIZER, *SCHEDULE, *TOKENIZER, *PRIOR]
TOP_LEVEL = {key.partition(".")[0] for key in [*_RENAMED, *ONLY, *READ.split(), *IGNORED.split()]}


def is_known(key: str) -> bool:
    """Say whether a dotted key is one of the original's."""
    section, _, name = key.partition(".")
    if section not in ONLY:
        return section in TOP_LEVEL
    return key in _RENAMED or name in ONLY[section] or name in TRANSFORMER or name in DERIVED.split()
