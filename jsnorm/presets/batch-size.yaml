# BatchNorm and JSNorm at batch sizes from 32 to 1024, under the linear learning-rate rule
#
# The JSNorm paper's batch-size study, moved from ImageNet to CIFAR-10.
name: Batch size
dataset: cifar10
model: resnet20
norms: [batch, js_batch]
seeds: 5
train:
  epochs: 30
  optimizer: sgd
  lr: 0.1
  lr_batch_size: 128 # The rate is lr * batch_size / 128.
  augment: [crop, flip]
evaluate:
  corruptions: benchmark
  severities: [1, 2, 3, 4, 5]
sweep:
  train.batch_size: [32, 64, 128, 256, 512, 1024]
