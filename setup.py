import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
VERSION = re.findall(r'__version__ = "(.+)"', (HERE / "detection/__init__.py").read_text())[0]
PACKAGES = "configs", "dataloader", "detection", "detection_fields", "modeling"

setup(
    name="detection",
    version=VERSION,
    description="Object detection on TensorFlow: from a folder of labelled images to a detector",
    long_description=(HERE / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11,<3.14",
    packages=find_packages(include=[f"{name}*" for name in PACKAGES]),
    package_data={"configs": ["*.yaml"], "detection": ["py.typed", "*.pyi", "reporting/page/*"]},
    entry_points={"console_scripts": ["detection = detection.cli:main"]},
    install_requires=[
        # The Model Garden's release fixes those of TensorFlow and Keras 2.
        # It needs tensorflow-text, which has no wheel for Windows.
        "tf-models-official>=2.20,<2.21; sys_platform != 'win32'",
        "tensorflow>=2.20,<2.21",
        "tf_keras>=2.20,<2.21",
        "ai-edge-litert>=1.2",
        "av>=15",  # writes H.264
        "cloudpickle>=3",  # sends a notebook's classes to the processes that load examples
        "filelock>=3.13",
        "hotcoco>=1.3,<2",
        "huggingface_hub>=0.30",
        "imagecodecs>=2024.6",  # the compressions that tifffile leaves to it
        "jinja2>=3.1",
        "joblib>=1.3",  # counts the cores that a container allows
        "matplotlib>=3.8.4",  # for fonts
        "numpy>=2",
        "opencv-python-headless>=4.13",  # the first with `cv2.utils.logging`
        "pillow>=11.3",  # the first whose wheels read AVIF
        "pycocotools>=2.0.8",
        "pydantic>=2.12,<3",
        "pyyaml>=6",
        "rich>=13",
        "safetensors>=0.4",
        "setuptools<82",  # TensorBoard 2.20 starts with `pkg_resources`, which 82 dropped
        "tifffile>=2024.8",
        "typing_extensions>=4.8",
    ],
    extras_require={
        "gpu": ["tensorflow[and-cuda]>=2.20,<2.21; sys_platform == 'linux'"],
        "onnx": ["onnxruntime>=1.19", "tf2onnx>=1.17"],
        "label": ["scipy>=1.13", "torch>=2.7", "torchvision", "transformers>=5.2,<6"],
        "track": ["pydeprecate>=0.8", "scipy>=1.13", "supervision>=0.30"],
        "dev": [
            *("import-linter>=2.18", "mypy", "ruff", "types-PyYAML"),
            *("playwright", "psutil", "pytest", "pytest-xdist", "scipy", "shapely"),
            *("ethos-u-vela", "fastapi", "mlflow-skinny", "optuna", "uvicorn"),
        ],
    },
)
