# JSNorm in PointNet++ on ModelNet40, scored on ModelNet-C's corruptions; import the data first
name: JSNorm on ModelNet40
dataset: modelnet40
model: pointnet2
norms: [batch, js_batch]
seeds: 5
train:
  epochs: 200
  optimizer: adamw
  batch_size: 32
  dropout: 0.5
  augment: [scale, shift]
evaluate:
  corruptions: benchmark
  severities: [1, 2, 3, 4, 5]
