# The default Mask R-CNN of the Model Garden's official.legacy.detection: a ResNet-50 at
# 1024 x 1024, in batches of 64 for COCO. The schema's defaults are that model's, so little is left
# to say. It starts from random weights unless train.checkpoint.path names some.
type: mask_rcnn

# Whatever its own settings say, the legacy code uses one RPN convolution and clips gradients at 1.
rpn_head:
  num_convs: 1
train:
  gradient_clip_norm: 1
