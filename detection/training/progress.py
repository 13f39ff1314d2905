"""How far a run has come."""

from dataclasses import dataclass, field

from modeling.metrics.evaluator import Metrics


@dataclass
class Progress:
    """Every checkpoint holds it, and hooks find it as `executor.progress`."""

    step: int = 0  # updates made
    position: int = 0  # examples drawn, including those of skipped steps
    seconds: float = 0.0  # wall-clock time from the first step to the latest
    step_seconds: float = 0.0  # the part of it spent in steps
    values: dict[str, float] = field(default_factory=dict)  # the latest step's losses
    metrics: dict[str, Metrics] = field(default_factory=dict)  # by set, if evaluated at this step
    stop_reason: str | None = None
    waiting_hooks: list[str] = field(default_factory=list)  # yet to have their turn at this step
    interrupted: bool = False  # whether a signal cut short the `run` of the first waiting hook
