# D-FINE for fine-tuning, from weights trained on COCO. The starting weights set its size.
# The optimizer follows the authors' dfine_hgnetv2_s_custom.yml. It has not been tuned here.
type: dfine
enable_summary: true

input:
  output_size: [640, 640]
  tile: auto
  antialias: auto
  keep_aspect_ratio: false
  max_num_instances: auto
  # These stand for the authors' photometric distortions, zoom-outs and crops.
  aug_color_jitter: 0.25
  aug_scale_min: 0.5
  aug_scale_max: 1.5
  aug_plain_ending: 10%

architecture:
  backbone: hgnetv2
  min_level: 3
  max_level: 5
norm_activation:
  batch_norm_momentum: 0.9
postprocess:
  score_threshold: 0
  max_total_size: auto

train:
  batch_size: auto
  total_steps: auto
  checkpoint:
    path: hf://ustc-community/dfine-nano-coco
    start_classes: auto
  # The statistics of a few images are too noisy to replace those of the backbone's batch norms.
  frozen_variable_prefix: backbone/.*/norm/
  l2_weight_decay: 0
  gradient_clip_norm: 0.1
  ema_decay: 0.9999
  optimizer:
    type: adamw
    weight_decay: 1.25e-4
  learning_rate:
    type: constant
    # The authors' 2.5e-4 is for 32 images. Adam's rate scales with the square root of the batch.
    init_learning_rate: 6.25e-5
    backbone_factor: 0.5
    warmup_learning_rate: 0
    warmup_steps: 5%
eval:
  batch_size: 4
  every: 25%
  at_start: true
  num_images_to_visualize: 4
