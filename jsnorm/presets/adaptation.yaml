# Test-time adaptation and per-sample norms, against test batch size and stream order
#
# `batch_stats` leaves `group` and `r_layer` unchanged, so they appear unadapted and with Tent.
name: Adaptation against batch size and order
dataset: cifar10
model: resnet20
norms: [batch, js_batch, group, r_layer]
seeds: 5
train:
  epochs: 30
  optimizer: adamw # SGD at its usual rate would favor BatchNorm.
  batch_size: 128
  lr: 0.003
  augment: [crop, flip]
evaluate:
  corruptions: benchmark
  severities: [5]
  adapt: [none, batch_stats, {kind: batch_stats, prior: 16}, tent]
sweep:
  evaluate.adapt_batch_size: [1, 8, 64]
  evaluate.stream.order: [shuffled, dirichlet]
