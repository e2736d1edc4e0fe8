about: The paper's CIFAR-10 model that balances FID and likelihood
extends: cifar10-fid
train:
  run: {steps: 117188}
  optimizer: {warmup: 0.008333}
  kl: {max_coeff: 1, ramp: 0.5}
train-prior:
  kl: {min_coeff: 1}
