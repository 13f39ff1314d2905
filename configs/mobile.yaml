# RetinaNet for a phone, a browser or an NPU: all of its network runs in int8.
extends: retinanet.yaml

input:
  output_size: [320, 320]
  # MediaPipe stretches each frame to the model's input, with neither antialiasing nor tiles.
  keep_aspect_ratio: false
  antialias: false
  aug_mosaic_antialias: false
  tile: 'off'
architecture:
  backbone: mobilenetv4
fpn:
  use_separable_conv: true
retinanet_head:
  use_separable_conv: true
train:
  frozen_variable_prefix: backbone/(stem/|stage0/|.*/norm/)
