type: counter:Counter
seed: 0
model_dir: ''
strategy_type: one_device
use_tpu: false
strategy_config:
  num_gpus: null
  cpu_replicas: null
  all_reduce_alg: null
  num_packs: 1
  worker_hosts: null
  task_index: -1
  tpu: null
enable_xla: false
enable_summary: false
data:
  path: data
  val_path: null
  images: null
  format: null
  more_val: {}
input:
  classes:
  - disc
  - square
  - triangle
  - star
  output_size:
  - 32
  - 40
  shorter_side: null
  max_num_instances: 6
  aug_rand_hflip: true
  aug_rand_vflip: false
  aug_rand_quarter_turns: false
  aug_rotate_degrees: 0.0
  aug_shear_degrees: 0.0
  aug_color_jitter: 0.0
  aug_mosaic: 0.0
  aug_scale_min: 1.0
  aug_scale_max: 1.0
  aug_plain_ending: 0
  repeat_factor_threshold: 0.0
  skip_crowd_during_training: true
  match_threshold: 0.5
  unmatched_threshold: 0.5
  strict: false
  cache_megabytes: 1024
architecture:
  backbone: resnet
  backbone_options: {}
  multilevel_features: fpn
  min_level: 3
  max_level: 7
  num_classes: 5
  precision: float32
  use_bfloat16: null
  pixel_mean:
  - 0.485
  - 0.456
  - 0.406
  pixel_std:
  - 0.229
  - 0.224
  - 0.225
anchor:
  anchor_size: 4.0
  num_scales: 3
  aspect_ratios:
  - 1.0
  - 2.0
  - 0.5
norm_activation:
  activation: relu
  batch_norm_momentum: 0.997
  batch_norm_epsilon: 0.0001
  batch_norm_trainable: true
  use_sync_bn: false
resnet:
  resnet_depth: 50
  flavor: legacy
spinenet:
  model_id: '49'
fpn:
  fpn_feat_dims: 256
  use_batch_norm: true
  use_separable_conv: false
postprocess:
  score_threshold: 0.05
  pre_nms_num_boxes: 5000
  nms_iou_threshold: 0.5
  voting_iou: null
  max_total_size: 100
train:
  batch_size: 2
  accumulate_steps: 1
  winograd: true
  iterations_per_loop: 1
  total_steps: 40
  samples_per_epoch: 2
  optimizer:
    type: adamw
    momentum: 0.9
    nesterov: true
    beta_1: 0.9
    beta_2: 0.999
    amsgrad: false
    weight_decay: 0.5
    rho: null
    centered: false
    initial_accumulator_value: 0.1
    epsilon: 1.0e-07
  learning_rate:
    type: cosine
    init_learning_rate: 0.03
    backbone_factor: 1.0
    warmup_learning_rate: 0.0067
    warmup_steps: 5
    learning_rate_levels:
    - 0.008
    - 0.0008
    learning_rate_steps:
    - 15000
    - 20000
    decay_rate: 0.1
    decay_steps: 10000
    staircase: false
    min_learning_rate: 0.0
  gradient_clip_norm: 0.0
  gradient_clip_value: 0.0
  l2_weight_decay: 0.0001
  regularization_variable_regex: conv2d_1/kernel
  frozen_variable_prefix: conv2d/
  unfreeze: []
  checkpoint:
    path: ''
    prefix: ''
    skip_checkpoint_variables: ''
  ema_decay: 0.9
  log_every: 10
  checkpoint_every: 25
  keep_checkpoints: 1
eval:
  batch_size: 2
  every: 10
  eval_samples: null
  val_json_file: ''
  min_eval_interval: 180.0
  eval_timeout: null
  at_start: false
  train_samples: 0
  loss: true
  keep_best:
  - metric: total_loss
    mode: min
    keep: 2
    smoothing: 1
  early_stopping:
    patience: 0
    min_delta: 0.0
    target: null
  num_images_to_visualize: 0
summary:
  histograms_every: 0
  profile_steps: null
