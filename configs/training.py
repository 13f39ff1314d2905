"""The `train` and `eval` settings: what the executor and its hooks follow."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from configs import section
from configs.section import (
    Auto,
    Count,
    Decay,
    Duration,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Regex,
    Section,
    resolved,
    retired,
    setting,
)

OPTIMIZER_OPTIONS = {
    "sgd": (),
    "momentum": ("momentum", "nesterov"),
    "adam": ("beta_1", "beta_2", "epsilon", "amsgrad"),
    "adamw": ("beta_1", "beta_2", "epsilon", "amsgrad", "weight_decay"),
    "adamax": ("beta_1", "beta_2", "epsilon"),
    "adadelta": ("rho", "epsilon"),
    "adagrad": ("initial_accumulator_value", "epsilon"),
    "rmsprop": ("rho", "momentum", "epsilon", "centered"),
}


class Optimizer(Section):
    type: Literal[
        "sgd", "momentum", "adam", "adamw", "adamax", "adadelta", "adagrad", "rmsprop"
    ] = setting("momentum", "The optimization algorithm.")
    momentum: Decay = setting(0.9, "The momentum of the momentum and rmsprop optimizers.")
    nesterov: bool = setting(True, "Use Nesterov momentum in the momentum optimizer.")
    beta_1: Decay = setting(0.9, "The first moment's decay in adam, adamw and adamax.")
    beta_2: Decay = setting(0.999, "The second moment's decay in adam, adamw and adamax.")
    amsgrad: bool = setting(False, "Use the AMSGrad variant of adam or adamw.")
    muon_variables: Regex | None = setting(
        None, "A regex for the kernels that adam and adamw leave to Muon, if the model has any."
    )
    weight_decay: NonNegative = setting(
        0.004, "The decoupled weight decay of adamw, on `train.regularization_variable_regex`."
    )
    rho: Decay | None = setting(None, "The decay in adadelta and rmsprop; null is 0.95 and 0.9.")
    centered: bool = setting(False, "Use the centred variant of rmsprop.")
    initial_accumulator_value: NonNegative = setting(0.1, "The initial adagrad accumulator value.")
    epsilon: Positive = setting(1e-7, "The epsilon in the adaptive optimizers' denominator.")


class LearningRateGroup(Section):
    variables: Regex = setting(..., "A regex for the names of the group's variables.")
    factor: Positive = setting(..., "The multiplier on the group's learning rate.")


class LearningRate(Section):
    type: Literal["step", "cosine", "exponential", "constant"] = setting(
        "step", "The learning rate's schedule after the warm-up."
    )
    init_learning_rate: NonNegative = setting(0.08, "The learning rate after the warm-up.")
    groups: tuple[LearningRateGroup, ...] = setting(
        (), "Groups of variables with their own learning rate; a variable joins the first match."
    )
    backbone_factor: Positive = setting(
        1.0, "The multiplier on the learning rate of backbone variables that are in no group."
    )
    layer_decay: Positive = setting(1.0, "The backbone's layer-wise learning rate decay; 1 is off.")
    warmup_learning_rate: NonNegative = setting(0.0067, "The learning rate at step 0.")
    warmup_steps: Duration = setting(500, "The length of the linear warm-up.")
    held_steps: Natural = retired(0)  # steps that `--minutes` once timed, before the warm-up
    learning_rate_levels: tuple[NonNegative, ...] = setting(
        (0.008, 0.0008), "The learning rate after each drop of the step schedule."
    )
    learning_rate_steps: tuple[Duration, ...] = setting(
        (15000, 20000), "The milestones at which the step schedule drops."
    )
    decay_rate: Fraction = setting(0.1, "The exponential schedule's factor per `decay_steps`.")
    decay_steps: Duration = setting(10000, "The exponential schedule's period, after the warm-up.")
    staircase: bool = setting(False, "Lower the exponential schedule only once per period.")
    min_learning_rate: NonNegative = setting(0.0, "The cosine or exponential schedule's floor.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.type == "step" and len(self.learning_rate_levels) != len(self.learning_rate_steps):
            raise ValueError("learning_rate_levels and learning_rate_steps need the same length")
        if self.decay_steps == 0:
            raise ValueError("decay_steps must be above 0")
        for length in (self.warmup_steps, self.decay_steps, *self.learning_rate_steps):
            if section.parse_duration(length).unit == "minute":
                raise ValueError(f"a schedule cannot be in minutes: give '{length}' in %")
        return self


class Checkpoint(Section):
    path: str = setting(
        "",
        "The weights to start from: a MODEL, a TensorFlow 1 or 2 checkpoint, a safetensors file, "
        "`hf://OWNER/NAME[@REVISION]`, or `imagenet` for the backbone's published weights.",
    )
    prefix: str = setting("", "A prefix to strip from our variable names before matching them.")
    skip_checkpoint_variables: Regex | None = setting("", "A regex for variables not to restore.")
    start_classes: dict[str, Annotated[tuple[str, ...], Field(min_length=1)]] | Auto = setting(
        {},
        "For each new class, the starting model's classes whose mean weights it starts from; "
        "`auto` finds those that fire on its objects.",
    )
    allow_partial_backbone: bool = setting(
        False, "Accept the weights of a deeper or shallower backbone, and restore what matches."
    )


class Unfreeze(Section):
    at: Duration = setting(..., "The point in the run at which this stage unfreezes its variables.")
    variables: Regex = setting(".*", "A regex for the frozen variables to unfreeze.")
    batch_norm: bool = setting(False, "Also unfreeze the matched batch norms and their statistics.")
    learning_rate: Positive | None = setting(
        None, "The learning rate when this stage starts; the later schedule is rescaled to match."
    )


class Train(Section):
    batch_size: Count | Auto = setting(
        64, "The global batch size; `auto` suits the devices, and scales the learning rate too."
    )
    accumulate_steps: Count = setting(1, "The number of batches accumulated into each update.")
    winograd: bool = setting(True, "Train with Winograd convolutions on a CPU in float32.")
    iterations_per_loop: Count | Auto = setting(
        "auto", "The most steps per call from Python; `auto` is 100 on accelerators, 1 on a CPU."
    )
    total_steps: Auto | Duration = setting(
        22500, "The length of training; `auto` is 12 to 100 epochs, with more for less data."
    )
    samples_per_epoch: Count | Auto = setting("auto", "The epoch size in images; `auto` is all.")
    optimizer: Optimizer = Optimizer()
    learning_rate: LearningRate = LearningRate()
    gradient_clip_norm: NonNegative = setting(0.0, "The maximum global gradient norm; 0 is off.")
    gradient_clip_value: NonNegative = setting(0.0, "Clip each gradient entry to this; 0 is off.")
    l2_weight_decay: NonNegative = setting(1e-4, "The weight of the L2 regularisation loss.")
    regularization_variable_regex: Regex | None = setting(
        r".*(kernel|weight):0$", "A regex for the variables with L2 and weight decay; null is all."
    )
    frozen_variable_prefix: Regex | None = setting("", "A regex for the names of frozen variables.")
    unfreeze: tuple[Unfreeze, ...] = setting((), "The stages in which variables are unfrozen.")
    checkpoint: Checkpoint = Checkpoint()
    ema_decay: Decay = setting(0.0, "The decay of the weights' moving average; 0 is off.")
    log_every: Duration = setting(10, "How often to log losses to metrics.jsonl and TensorBoard.")
    checkpoint_every: Duration = setting("5 minutes", "How often to save a checkpoint.")
    keep_checkpoints: Count = setting(2, "The number of recent checkpoints kept, besides the best.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        length = self.total_steps
        if length != "auto" and (length == 0 or section.parse_duration(length).unit == "%"):
            raise ValueError(f"total_steps cannot be {length}: give steps, epochs or minutes")
        if self.gradient_clip_norm and self.gradient_clip_value:
            raise ValueError("set one of gradient_clip_norm and gradient_clip_value to 0")
        return self

    @property
    def samples_per_step(self) -> int:
        return resolved(self.batch_size, "train.batch_size") * self.accumulate_steps

    @property
    def steps_per_epoch(self) -> float:
        return resolved(self.samples_per_epoch, "train.samples_per_epoch") / self.samples_per_step


class Best(Section):
    metric: str = setting("AP", "The validation metric to follow, or `SET/metric` for another set.")
    mode: Literal["max", "min"] = setting("max", "Whether to maximise or minimise the metric.")
    keep: Count = setting(1, "The number of best models kept under `best/`.")
    smoothing: Count = setting(1, "The number of recent evaluations to average the metric over.")


class EarlyStopping(Section):
    patience: Natural = setting(0, "Stop after this many evaluations with no new best; 0 is off.")
    min_delta: NonNegative = setting(0.0, "The smallest change that counts as an improvement.")
    target: float | None = setting(None, "Stop training once the metric reaches this value.")


class Eval(Section):
    batch_size: Count = setting(8, "The evaluation batch size, rounded up to suit the devices.")
    every: Duration = setting(1000, "How often to evaluate; 0 evaluates only at the end.")
    eval_samples: Count | None = setting(None, "The most images evaluated per set; null is all.")
    val_json_file: str = setting("", "A COCO file whose labels replace the validation data's own.")
    min_eval_interval: NonNegative = setting(180, "The period of `--mode eval`, in seconds.")
    eval_timeout: NonNegative | None = setting(
        None, "The seconds that `--mode eval` waits for a new checkpoint; null waits for ever."
    )
    at_start: bool = setting(False, "Also evaluate the initial model, which may stay the best.")
    train_samples: Natural = setting(0, "Evaluate this many training images, as `train_sample`.")
    loss: bool = setting(False, "Also compute the losses during evaluation.")
    keep_best: tuple[Best, ...] = setting(
        (Best(),), "The criteria for best models. The first picks `model/`; none keeps the last."
    )
    early_stopping: EarlyStopping = EarlyStopping()
    num_images_to_visualize: Natural = setting(
        0, "The number of images drawn with their predictions in TensorBoard at each evaluation."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.early_stopping != EarlyStopping() and not self.keep_best:
            raise ValueError("early_stopping follows the first metric of keep_best, which is empty")
        return self


class Summary(Section):
    histograms_every: Duration = setting(0, "How often to write histograms; 0 is off.")
    profile_steps: tuple[Count, Count] | None = setting(None, "The first and last step to profile.")
