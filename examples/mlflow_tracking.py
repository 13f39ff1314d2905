"""Logs a run's settings, curves and model to MLflow. It needs `pip install mlflow`.

python examples/mlflow_tracking.py my_data
"""

import sys
from typing import Any

import detection
import mlflow


class LogToMlflow(detection.Hook):
    def begin(self, executor: detection.Executor) -> None:
        mlflow.log_params(executor.params.flattened())

    def run(self, executor: detection.Executor) -> None:
        progress = executor.progress
        values = progress.values | progress.metrics.get("val", {})
        numbers = {name: value for name, value in values.items() if isinstance(value, float)}
        mlflow.log_metrics(numbers, progress.step)


def train(data: str, recipe: Any = "retinanet.yaml") -> detection.Run:
    with mlflow.start_run():
        run = detection.train(recipe, data, hooks=[LogToMlflow(detection.Every("1%"))])
        mlflow.log_metric("best_AP", run.metrics["AP"])
        mlflow.log_artifacts(f"{run.model_dir}/model", "model")
    return run


if __name__ == "__main__":
    train(sys.argv[1])
