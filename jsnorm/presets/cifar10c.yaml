# Every norm in a ResNet-20, trained on clean CIFAR-10 and scored on all 75 cells of CIFAR-10-C
name: Every norm on CIFAR-10-C
dataset: cifar10
model: resnet20
norms: [batch, js_batch, js_layer, r_layer, instance, group, layer, dyt]
seeds: 5
train:
  epochs: 30
  optimizer: adamw # SGD at its usual rate would favor BatchNorm.
  batch_size: 128
  augment: [crop, flip]
evaluate:
  corruptions: benchmark
  severities: [1, 2, 3, 4, 5]
