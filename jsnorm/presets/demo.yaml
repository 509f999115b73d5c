# Three norms and five seeds on corrupted digits: a rate is tuned for each, and nothing is downloaded.
name: Three norms under noise, blur and low contrast
dataset: digits
model: simple_cnn
norms: [batch, js_batch, r_layer]
seeds: 5
tune_seeds: 1 # Keeps the demo short. Use the default for a study.
train:
  epochs: 3
  batch_size: 32
evaluate:
  # The R-LayerNorm paper's corruptions, except frost, which needs a download.
  corruptions: [gaussian_noise, shot_noise, impulse_noise, defocus_blur, contrast]
  severities: [1, 3, 5]
