"""What the source does not say: the packages, their stages, and which names come from the original projects."""

from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]


class Package(NamedTuple):
    command: str
    modules: tuple[str, ...]  # Those whose exports are public; the first is the package.
    stages: dict[str, str]  # A verb, and the name of its config class.
    helpers: str = ""


ONE_STAGE = {"train": "TrainConfig"}
TWO_STAGES = ONE_STAGE | {"train-prior": "PriorTrainConfig"}

CORE = Package("trainkeel", ("trainkeel", "trainkeel.torch", "trainkeel.vision", "trainkeel.vision.fidelity"), {})
DOMAINS = [
    Package(
        "tokenizer-train",
        ("tokenizer_train",),
        TWO_STAGES,
        """InfiniteIterator Phase Target TrieNode _unwrap adm_fid_evaluator build_ar_logit_mask calc_grad_norm
        compute_aggregated_entropy_from_counts compute_posterior_entropy_from_logits draw_conditional_entropy
        draw_data_conditional_entropy ema_update entropy_from_counts generate_uniform_labels
        get_linear_schedule_with_warmup_peak get_phase img_denormalize img_norm_to_uint8 img_uint8_to_norm
        load_accelerate_weights_only load_config make_worker_init_fn parse_phases parse_training_config_from_phases
        patchify plot_ar_prefix_conditional_entropy plot_codebook_usage plot_data_conditional_entropy
        plot_posterior_entropy print0 remove_old_best_checkpoints safe_remove_file save_tensor_image_png_pdf
        save_training_state seed_everything sync_gradients toggle_require_grad toggle_train_eval
        trie_conditional_entropy_all_positions trie_insert unpatchify worker_init_fn zero_nan_gradients""",
    ),
    Package(
        "lsgm-utils",
        ("lsgm_utils",),
        TWO_STAGES,
        """AvgrageMeter DummyDDP ExpMovingAvgrageMeter Logger PositionalEmbedding RandomFourierEmbedding SoftClamp5
        Writer average_gradients average_gradients_naive average_params average_tensor broadcast_params
        change_bit_length common_init common_x_operations count_parameters_in_M create_exp_dir cross_entropy_normal
        different_p_q_objectives get_arch_cells get_attention_scales get_bpd_coeff get_channel_multiplier get_cout
        get_dae_model get_input_size get_mixed_prediction get_stride_for_cell_type groups_per_scale init_processes
        init_temb_fun kl_balancer kl_balancer_coeff kl_coeff kl_per_group kl_per_group_vada load log_iw
        mask_inactive_variables normalize_symmetric num_output override_architecture_fields reconstruction_loss
        reduce_tensor sample_gaussian_like sample_rademacher_like save save_checkpoint set_vesde_sigma_max soft_clamp
        soft_clamp5 sum_log_q symmetrize_image_data tile_image trace_df_dx_hutchinson unsymmetrize_image_data vae_terms
        view4D""",
    ),
    Package(
        "mdn-jax",
        ("mdn_jax", "mdn_jax.diagnostics"),
        ONE_STAGE,
        "load_MDN load_gen save_MDN save_gen save_multiMDN standardize standardize_cols str2bool",
    ),
    Package(
        "rl-tools",
        ("rl_tools",),
        ONE_STAGE,
        """CudaBenchmark Every Logger Once Tee build_module_tree compute_global_norm compute_rms convert
        enable_deterministic_run print_module_tree print_param_stats recursively_collect_optim_state_dict
        recursively_load_optim_state_dict rpad set_seed_everywhere setup_console_log tensorstats to_f32 to_i32 to_np
        weight_init_""",
    ),
    Package(
        "layered-flux",
        ("layered_flux",),
        ONE_STAGE,
        """build_layer_mask encode_target_latents get_input_box get_prism_layer_boxes_xyxy get_timesteps
        load_checkpoint load_config quantize_box_16 save_checkpoint scale_box_xyxy seed_everything
        set_lora_into_transformer xywh_to_xyxy xyxy_to_xywh""",
    ),
]
PACKAGES = [CORE, *DOMAINS]
# Members that a package shares between its own modules only. So are all methods of a config.
INTERNAL = {
    "Agent": "after_backward before_update check_batch compile_parts follow imagine_step is_recurrent latent_classes "
    "mask_in policy predicts_masks",
    "ImageSet": "__init__ change_of_size whole",
    "LayeredFlux": "__init__",
    "PosterSplitter": "__init__",
    "Posterior": "__init__",
    "SDE": "uniform_quantity var_to_go",
    "Simulations": "rough_fingerprint",
    "Task": "run run_alone",
    "VAE": "clamped coarsest has_plain_posterior",
}
