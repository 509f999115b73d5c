# BatchNorm and JSNorm under RandAugment, dropout and stochastic depth, from none to full
#
# The JSNorm paper's regularization study, moved from ImageNet to CIFAR-10.
name: Regularization
dataset: cifar10
model: resnet20
norms: [batch, js_batch]
seeds: 5
train:
  epochs: 30
  optimizer: sgd
  lr: 0.1
  batch_size: 128
  # The full strengths, which train.regularization scales together.
  randaugment_magnitude: 15
  dropout: 0.2
  stochastic_depth: 0.2
  augment: [crop, flip, randaugment]
evaluate:
  corruptions: benchmark
  severities: [1, 2, 3, 4, 5]
sweep:
  train.regularization: [0, 0.25, 0.5, 0.75, 1]
