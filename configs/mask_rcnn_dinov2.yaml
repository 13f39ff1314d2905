# Mask R-CNN on DINOv2. The backbone is fine-tuned as in retinanet_dinov2.yaml.
extends: mask_rcnn.yaml

architecture:
  backbone: dinov2
dinov2:
  hidden_size: auto
  num_heads: auto
  num_blocks: auto
  window_size: 48
train:
  checkpoint:
    path: hf://facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056
  frozen_variable_prefix: backbone/(embedding|norm|block[0-5]|block\d+/fc\d)/
  learning_rate:
    backbone_factor: 0.15
    layer_decay: 0.8
