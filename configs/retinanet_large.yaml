# RetinaNet for fine-tuning on a GPU: a ResNet-50 at 640 x 640, with a wider pyramid and head and
# more augmentation. On a CPU it is far slower than retinanet.yaml.
extends: retinanet.yaml

input:
  output_size: [640, 640]
  aug_scale_min: 0.7
  aug_scale_max: 1.4
resnet:
  resnet_depth: 50
fpn:
  fpn_feat_dims: 192
retinanet_head:
  num_convs: 3
  num_filters: 192
  share_tower: false
train:
  learning_rate:
    init_learning_rate: 5e-4
