# RetinaNet with keypoints. The points, their skeleton and their mirror images come from the labels.
extends: retinanet.yaml

input:
  # DINOv2's fine levels start from random weights. Without jitter they learn the data's lighting,
  # and keypoint AP on dimmed images is 0.73 in place of 0.85. With a ResNet it changes nothing.
  aug_color_jitter: 0.5
retinanet_head:
  branches: [keypoints]
eval:
  keep_best:
    - metric: keypoint_AP
