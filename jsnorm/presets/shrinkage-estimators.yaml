# BatchNorm against James-Stein, Ridge and LASSO shrinkage of its statistics
#
# The JSNorm paper's comparison, moved from ImageNet to CIFAR-10. It states no penalty strength.
name: Shrinkage estimators
dataset: cifar10
model: resnet20
norms:
  - batch
  - js_batch
  - {kind: batch, penalty: ridge, strength: 0.01}
  - {kind: batch, penalty: lasso, strength: 0.01}
seeds: 5
train:
  epochs: 30
  optimizer: sgd
  lr: 0.1
  batch_size: 128
  augment: [crop, flip]
evaluate:
  corruptions: benchmark
  severities: [1, 2, 3, 4, 5]
