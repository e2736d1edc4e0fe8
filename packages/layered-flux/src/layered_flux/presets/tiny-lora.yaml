about: A fine-tune of a tiny FLUX with random weights on eight designs, for tests
train:
  run: {steps: 20, log_every: 10, eval_every: 0, save_every: 20}
  synth: {count: 8, elements: [1, 2]}
  model: {codec: vae, size: 32, slots: 8, text_length: 8}
  base: {random: true}
  lora: {rank: 64, alpha: 96}
  batch_size: 12
  optimizer: {name: adamw, lr: 2e-3, warmup: 5, cooldown: 0}
  noise: {levels: 4, pure: 0}
  sampling: {steps: 4, true_cfg: 1}
  eval: {test_designs: 4, designs: 2, shown: 2}
