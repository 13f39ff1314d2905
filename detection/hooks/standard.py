"""The hooks that `train` runs, in the order of their turns."""

from collections.abc import Sequence

from configs.schema import Params
from detection.hooks import average, best, evaluate, faults, journal, tensorboard, unfreeze
from detection.hooks.base import Hook
from detection.hooks.forecast import Forecast
from detection.hooks.pictures import Pictures
from detection.hooks.progress_bar import ProgressBar
from detection.hooks.timing import FitToTime
from detection.hooks.triggers import Every
from modeling.weights.model_folder import Manifest


def standard_hooks(
    params: Params, manifest: Manifest, own: Sequence[Hook], is_chief: bool
) -> list[Hook]:
    """Only the chief writes files. The user's `own` hooks follow evaluation and precede saving."""
    train, summary, criteria = params.train, params.summary, params.eval.keep_best
    hooks = [faults.SaveOnSignal(), faults.NonFiniteGuard(), ProgressBar()]
    hooks += [Forecast()] if isinstance(train.total_steps, int) else [FitToTime(params)]
    hooks += [journal.Journal()] if is_chief else []
    hooks += [average.MovingAverage()] if train.ema_decay else []
    hooks += [unfreeze.Unfreeze()] if train.unfreeze else []
    hooks += [journal.LogLosses(train.log_every), evaluate.Evaluate(params.eval)]
    if params.enable_summary and is_chief:
        writer = tensorboard.EventWriter()
        hooks += [tensorboard.TensorBoard(writer), *([Pictures(writer)] if manifest.task else [])]
        hooks += [tensorboard.Histograms(writer, Every(summary.histograms_every))]
    hooks += [tensorboard.Profile()] if summary.profile_steps and is_chief else []
    hooks += [best.EarlyStopping(params.eval)] if criteria else []
    saving = [best.KeepBest(criteria, manifest), faults.Save(Every(train.checkpoint_every))]
    return [*hooks, *own, *(saving if is_chief else [])]
