"""The ways in which work ends early. Bad input is `configs.errors.InputError`."""

import signal


class TrainingError(RuntimeError):
    """Training failed. The message says why and what to try."""


class ExportError(RuntimeError):
    """A model could not be converted, or the converted model gives different detections."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, which was saved first."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(signal_number).name}.")
        self.signal_number = signal_number
