# RetinaNet on DINOv2, for photographs. A step takes four times as long as retinanet.yaml's.
extends: retinanet.yaml

architecture:
  backbone: dinov2
dinov2:
  hidden_size: auto
  num_heads: auto
  # The last blocks hold what tells classes apart: with six of the twelve, AP falls by a third.
  num_blocks: auto
  # The weights expect global attention, and windows cost 0.05 AP. They begin above 768 pixels,
  # where the attention's weights would fill the memory.
  window_size: 48
train:
  checkpoint:
    path: hf://facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056
  # The decay would leave the first blocks almost unchanged. Frozen, they need no backward pass.
  # Training only the others' attention is as accurate as training their MLPs too, and faster.
  frozen_variable_prefix: backbone/(embedding|norm|block[0-5]|block\d+/fc\d)/
  learning_rate:
    backbone_factor: 0.15
    layer_decay: 0.8
