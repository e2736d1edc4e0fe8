about: Its second prior, for train-prior --from a finished celeba256-qualitative prior, whose VAE stays frozen
extends: celeba256-qualitative
train-prior:
  run: {steps: 421875}
  batch_size: 96
  optimizer: {lr: 6e-5, warmup: 0.01333}
  model: {num_channels: 320}
  sde: {sde_type: vpsde}
  objective: {vae: frozen, ema_prior: false, iw_sample_q: reweight_p_samples}
