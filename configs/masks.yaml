# RetinaNet with masks. It predicts sooner than mask_rcnn.yaml, and its masks are twice as fine.
extends: retinanet.yaml

fpn:
  fpn_feat_dims: 64
retinanet_head:
  branches: [masks]
  num_filters: 64
  box_bins: 8
# A mask ends at its box, so the boxes count for more than in retinanet.yaml.
retinanet_loss:
  box_loss_weight: 2
  bin_loss_weight: 0.5
eval:
  keep_best:
    - metric: mask_AP
