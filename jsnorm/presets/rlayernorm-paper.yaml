# R-LayerNorm against BatchNorm, by its paper's protocol, with two controls that the paper lacks
#
# InstanceNorm is R-LayerNorm at lambda = 0, so it shows what the noise term adds.
# batch+batch_stats is the same BatchNorm model, normalizing by each test batch.
name: The R-LayerNorm paper's protocol
dataset: cifar10
model: simple_cnn
norms: [batch, r_layer, instance]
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
  adapt: [none, batch_stats]
  adapt_batch_size: 50
