"""Writes the Model Garden's MobileNetV2 RetinaNet as an int8 LiteRT file, with random weights.

Its shape is that of MediaPipe Model Maker's MOBILENET_V2_I320. As in that trainer's files, the
graph ends before the boxes are decoded.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras
from official.vision import configs
from official.vision.modeling import factory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--classes", type=int, required=True)
    args, shape = parser.parse_args(), [1, 320, 320, 3]
    separable = {"num_filters": 128, "use_separable_conv": True}
    config = configs.retinanet.RetinaNet(input_size=shape[1:], num_classes=args.classes + 1)
    config.override({
        "max_level": 6,
        "backbone": {"type": "mobilenet", "mobilenet": {"model_id": "MobileNetV2"}},
        "decoder": {"type": "fpn", "fpn": separable},
        "head": separable,
        "norm_activation": {"activation": "relu6", "use_sync_bn": False},
    })  # fmt: skip
    model = factory.build_retinanet(tf_keras.layers.InputSpec(shape=shape), config)
    rng = np.random.default_rng(0)
    for variable in model.variables:  # the converter would drop the layers that start at zero
        if "gamma" in variable.name:
            variable.assign(tf.ones_like(variable))

    @tf.function(input_signature=[tf.TensorSpec(shape)])
    def network(images: tf.Tensor) -> object:
        return model.head(model.decoder(model.backbone(images)))[:2]

    converter = tf.lite.TFLiteConverter.from_concrete_functions([network.get_concrete_function()])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: [[rng.standard_normal(shape, np.float32)]]
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.inference_input_type = tf.uint8
    args.out.write_bytes(converter.convert())
    print(json.dumps({}))


if __name__ == "__main__":
    main()
