# RetinaNet with keypoints. The points, their skeleton and their mirror images come from the labels.
extends: retinanet.yaml

retinanet_head:
  branches: [keypoints]
eval:
  keep_best:
    - metric: keypoint_AP
