# RetinaNet with rotated boxes. Polygons and masks give their smallest rectangle.
extends: retinanet.yaml

input:
  aug_rotate_degrees: 180
  aug_rotate_probability: 0.25
retinanet_head:
  branches: [corners]
postprocess:
  nms_iou_threshold: 0.5
  voting_iou: null
eval:
  keep_best:
    - metric: rotated_AP
