"""Searches the learning rate and the mosaics with Optuna. It needs `pip install optuna`.

python examples/optuna_search.py my_data

The search picks by the validation images, so score its winner on a test split.
"""

import sys
from typing import Any

import detection
import optuna


def search(data: str, recipe: Any = "retinanet.yaml", trials: int = 20) -> optuna.Study:
    def objective(trial: optuna.Trial) -> float:
        rate = trial.suggest_float("rate", 2e-4, 5e-3, log=True)
        overrides = {
            "train.learning_rate.init_learning_rate": rate,
            "input.aug_mosaic": trial.suggest_float("mosaic", 0, 1),
        }
        run = detection.train(recipe, data, epochs=5, overrides=overrides)
        trial.set_user_attr("run", str(run.model_dir))
        return float(run.metrics["AP"])

    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, trials, catch=[detection.TrainingError])
    return study


if __name__ == "__main__":
    best = search(sys.argv[1]).best_trial
    print(f"AP {best.value:.3f} with {best.params}, in {best.user_attrs['run']}")
