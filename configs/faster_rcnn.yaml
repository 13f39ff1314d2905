# Faster R-CNN for fine-tuning: Mask R-CNN without its mask head, for data with boxes alone.
extends: mask_rcnn.yaml

architecture:
  include_mask: false
