# D-FINE nano from random weights, on the demo's 96 drawings. It reaches an AP of about 0.74.
extends: dfine.yaml

input:
  # The finest level has a stride of 16, so the drawings are enlarged.
  output_size: [192, 256]
  aug_rand_vflip: true
  aug_rand_quarter_turns: true
  aug_color_jitter: 0.5
  aug_scale_min: 0.8
  aug_scale_max: 1.25
  aug_plain_ending: 0

# A drawing has at most 7 shapes, and fewer queries make a quicker step.
dfine_decoder:
  num_queries: 30
  num_denoising: 16
# New features are slow to tell classes apart while the box losses outweigh this one.
dfine_loss:
  class_weight: 6

train:
  batch_size: 4
  total_steps: 3000
  checkpoint:
    path: ""
  frozen_variable_prefix: ""
  ema_decay: 0
  learning_rate:
    type: cosine
    init_learning_rate: 1e-3
    backbone_factor: 2
eval:
  every: 300
  at_start: false
