about: Small tasks from pixels, such as Catch, on a CPU
extends: cpu
train:
  env: {id: "rl_tools.catch:Catch", image_size: [32, 32], steps: 16000}
  eval: {episodes: 50}
  model:
    encoder: {kernel: 3}
    decoder: {kernel: 3, bspace: 4}
  loss: {imag_horizon: 8, horizon: 20, entropy: 1e-2, scales: {recon: 1, rew: 10, barlow: 0.5}}
