# The JSNorm paper's segmentation task: HRNetV2 on Cityscapes, which you import first
name: HRNetV2 on Cityscapes
dataset: cityscapes # jsnorm data import PATH --name cityscapes
model: timm/hrnetv2_w18
norms: [batch, js_batch]
seeds: 5
device: gpu
train: # Not the paper's recipe: it starts from random weights.
  epochs: 100
  batch_size: 12
  crop_size: [512, 1024]
  augment: [flip, scale]
evaluate:
  corruptions: benchmark
  severities: [1, 2, 3, 4, 5]
  adapt_batch_size: 4
