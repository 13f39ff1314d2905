"""Writes the Model Garden's MobileNetV2 RetinaNet as an int8 LiteRT file, with random weights.

As in MediaPipe Model Maker's files, the graph ends before the boxes are decoded.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import tensorflow as tf
from official.core import exp_factory, task_factory
from official.vision import registry_imports  # noqa: F401 - registers the experiments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--classes", type=int, required=True)
    args, shape = parser.parse_args(), [1, 320, 320, 3]
    config = exp_factory.get_exp_config("retinanet_mobile_coco").task
    config.model.override({"input_size": shape[1:], "num_classes": args.classes + 1})
    config.model.norm_activation.use_sync_bn = False
    model, rng = task_factory.get_task(config).build_model(), np.random.default_rng(0)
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
