# R-LayerNorm from five initial lambdas, by its paper's protocol
#
# Lambda is learnt from there, so the run from 0 starts as InstanceNorm but does not stay so.
name: R-LayerNorm's initial lambda
dataset: cifar10
model: simple_cnn
norms:
  - batch
  - {kind: r_layer, lambda_init: 0}
  - {kind: r_layer, lambda_init: 0.005}
  - {kind: r_layer, lambda_init: 0.01}
  - {kind: r_layer, lambda_init: 0.02}
  - {kind: r_layer, lambda_init: 0.03}
seeds: [42, 123, 456, 789, 999]
train:
  # The paper trains on corrupted test images, apart from those that it evaluates on.
  split: test
  images: [0, 1000]
  corruptions: &six [gaussian_noise, shot_noise, impulse_noise, defocus_blur, frost, contrast]
  severities: [3]
  batches_per_corruption: 3
  epochs: 10
  batch_size: 32
  optimizer: adam
  lr: 0.001
  schedule: constant
  warmup: 0
evaluate:
  images: [1000, 1500]
  corruptions: *six
  severities: [3]
