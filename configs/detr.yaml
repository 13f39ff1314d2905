# DETR for fine-tuning on photographs, from weights trained on COCO.
# A class with a COCO name keeps its trained weights; any other starts from the nearest ones.
type: detr
enable_summary: true

input:
  output_size: [640, 640]
  tile: auto
  antialias: auto
  max_num_instances: auto

architecture:
  min_level: 5
  max_level: 5
resnet:
  resnet_depth: 50
  flavor: timm
postprocess:
  score_threshold: 0

train:
  batch_size: auto
  total_steps: 6 epochs
  checkpoint:
    path: hf://facebook/detr-resnet-50@1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b
    start_classes: auto
  # On a GPU, backbone/(stem/|stage1/|.*/norm/) trains the backbone too, at a tenth of the rate.
  frozen_variable_prefix: backbone/
  l2_weight_decay: 0
  gradient_clip_norm: 0.1
  optimizer:
    type: adamw
    weight_decay: 1e-4
  learning_rate:
    type: cosine
    init_learning_rate: 2e-5
    backbone_factor: 0.1
    warmup_learning_rate: 0
    warmup_steps: 10%
eval:
  # Padding shifts DETR's outputs a little, and a batch of one needs none unless XLA is on.
  batch_size: 1
  every: 25%
  # Fine-tuning on a few images of COCO's classes may not beat the starting weights.
  at_start: true
  num_images_to_visualize: 4
