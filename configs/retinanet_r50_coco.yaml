# The default RetinaNet of the Model Garden's official.legacy.detection: the paper's form, with a
# ResNet-50 at 640 x 640, in batches of 64 for COCO. The schema's defaults are that model's, so
# little is left to say. It starts from random weights unless train.checkpoint.path names some.
type: retinanet

train:
  # The legacy executor clips gradients at 1, whatever its own setting says.
  gradient_clip_norm: 1
