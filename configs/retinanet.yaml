# RetinaNet for fine-tuning: a good detector soon, on a CPU too.
# The classes, image size, pyramid, object limit and length come from the data.
type: retinanet

input:
  output_size: auto
  max_num_instances: auto
  aug_scale_min: 0.8
  aug_scale_max: 1.25
  aug_mosaic: 0.5
  aug_plain_ending: 3 epochs

architecture:
  min_level: auto
  max_level: auto
resnet:
  resnet_depth: 18
norm_activation:
  batch_norm_momentum: 0.9
fpn:
  fpn_feat_dims: 96
  use_batch_norm: false
anchor:
  anchor_size: 5
  num_scales: 1
  aspect_ratios: [1]
retinanet_head:
  num_convs: 2
  num_filters: 96
  share_tower: true
  background_channel: false
  class_shortcut: true
  box_bins: 12
retinanet_loss:
  assignment: atss
  class_loss: quality_focal
  focal_loss_gamma: 2
  box_loss: giou
  box_loss_weight: 2
  balance_classes: true
  normalizer: image
postprocess:
  score_threshold: 0.03
  pre_nms_num_boxes: auto
  nms_iou_threshold: 0.6
  voting_iou: 0.6
  max_total_size: auto

train:
  batch_size: auto
  total_steps: auto
  checkpoint:
    path: imagenet
  frozen_variable_prefix: backbone/(stem/|stage1/|.*/norm/)
  l2_weight_decay: 0
  gradient_clip_norm: 10
  optimizer:
    type: adam
    beta_1: 0.8
    beta_2: 0.95
  learning_rate:
    type: cosine
    init_learning_rate: 1e-3
    backbone_factor: 0.3
    warmup_learning_rate: 0
    warmup_steps: 5%
eval:
  batch_size: 4
  every: 25%
  num_images_to_visualize: 4
