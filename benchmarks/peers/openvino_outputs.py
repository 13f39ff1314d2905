"""Prints the outputs of an ONNX file in OpenVINO. Arguments: the file, raw pixels, their shape."""

import json
import sys

import numpy as np
import openvino


def main() -> None:
    path, pixels, shape = sys.argv[1:]
    # On a CPU that has bfloat16, OpenVINO would compute in it by default, boxes included.
    model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    results = model(np.fromfile(pixels, np.uint8).reshape(json.loads(shape))).to_dict()
    outputs = {
        name: {"shape": values.shape, "values": values.ravel().tolist()}
        for port, values in results.items()
        for name in port.get_names()
    }
    print(json.dumps({"outputs": outputs}))


if __name__ == "__main__":
    main()
