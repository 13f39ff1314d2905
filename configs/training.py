"""The `train` and `eval` settings: all that the executor and its hooks go by."""

from typing import Literal, Self

from pydantic import model_validator

from configs import durations
from configs.durations import Duration
from configs.section import (
    Auto,
    Count,
    Decay,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Regex,
    Section,
    resolved,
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
    ] = setting("momentum", "The update rule.")
    momentum: Decay = setting(0.9, "For momentum and rmsprop.")
    nesterov: bool = setting(True, "For momentum.")
    beta_1: Decay = setting(0.9, "For adam, adamw and adamax.")
    beta_2: Decay = setting(0.999, "For adam, adamw and adamax.")
    amsgrad: bool = setting(False, "For adam and adamw.")
    weight_decay: NonNegative = setting(
        0.004, "For adamw: decoupled decay of what `regularization_variable_regex` matches."
    )
    rho: Decay | None = setting(None, "For adadelta (null is 0.95) and rmsprop (null is 0.9).")
    centered: bool = setting(False, "For rmsprop.")
    initial_accumulator_value: NonNegative = setting(0.1, "For adagrad.")
    epsilon: Positive = setting(1e-7, "For all but sgd and momentum.")


class LearningRateGroup(Section):
    variables: Regex = setting(..., "A pattern for the names of the group's variables.")
    factor: Positive = setting(..., "The factor on the learning rate of these variables.")


class LearningRate(Section):
    type: Literal["step", "cosine", "exponential", "constant"] = setting(
        "step", "The schedule after the warm-up."
    )
    init_learning_rate: NonNegative = setting(0.08, "The rate at the end of the warm-up.")
    groups: tuple[LearningRateGroup, ...] = setting(
        (), "Variables with a learning rate of their own; each is in the first group it matches."
    )
    backbone_factor: Positive = setting(1.0, "The factor of a last group, `backbone/`.")
    layer_decay: Positive = setting(1.0, "The factor on the rate for each backbone layer down.")
    warmup_learning_rate: NonNegative = setting(0.0067, "The rate at step 0.")
    warmup_steps: Duration = setting(500, "Length of the linear warm-up.")
    learning_rate_levels: tuple[NonNegative, ...] = setting(
        (0.008, 0.0008), "For step: the rates after each drop."
    )
    learning_rate_steps: tuple[Duration, ...] = setting(
        (15000, 20000), "For step: when each drop comes."
    )
    decay_rate: Fraction = setting(0.1, "For exponential: the factor per `decay_steps`.")
    decay_steps: Duration = setting(10000, "For exponential: counted from the end of the warm-up.")
    staircase: bool = setting(False, "For exponential: drop in whole factors.")
    min_learning_rate: NonNegative = setting(0.0, "For exponential and cosine: the floor.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.type == "step" and len(self.learning_rate_levels) != len(self.learning_rate_steps):
            raise ValueError("learning_rate_levels and learning_rate_steps need the same length")
        if self.decay_steps == 0:
            raise ValueError("decay_steps must be above 0")
        for length in (self.warmup_steps, self.decay_steps, *self.learning_rate_steps):
            if durations.parse(length).unit == "minute":
                raise ValueError(f"a schedule cannot follow the clock: give '{length}' in %")
        return self

    @property
    def all_groups(self) -> list[LearningRateGroup]:
        return [*self.groups, LearningRateGroup(variables="backbone/", factor=self.backbone_factor)]


class Checkpoint(Section):
    path: str = setting(
        "",
        "Weights to start from: a MODEL, a TensorFlow 1 or 2 checkpoint, a safetensors file, "
        "`hf://OWNER/NAME`, or `imagenet` for timm's weights of the chosen ResNet.",
    )
    prefix: str = setting("", "Taken off the front of our names before they are matched.")
    skip_checkpoint_variables: Regex | None = setting("", "Variables to leave as initialised.")


class Unfreeze(Section):
    at: Duration = setting(..., "When.")
    variables: Regex = setting(".*", "Which of the frozen variables.")
    batch_norm: bool = setting(False, "Also their batch norm, with its statistics.")
    learning_rate: Positive | None = setting(
        None, "The rate at that step; the rest of the schedule is scaled to it."
    )


class Train(Section):
    batch_size: Count | Auto = setting(
        64, "Images per batch, over all devices; `auto` suits them, and scales the rates to match."
    )
    accumulate_steps: Count = setting(1, "Batches per update.")
    winograd: bool = setting(
        True, "On a CPU in float32, train 3 x 3 convolutions by Winograd's quicker algorithm."
    )
    iterations_per_loop: Count | Auto = setting(
        "auto", "Most steps per call from Python; `auto` is 100 on accelerators and 1 on a CPU."
    )
    total_steps: Auto | Duration = setting(
        22500, "Length of the run; `auto` is 12 to 100 epochs, the more the smaller the data."
    )
    samples_per_epoch: Count | Auto = setting("auto", "What `1 epoch` means; `auto` is all.")
    optimizer: Optimizer = Optimizer()
    learning_rate: LearningRate = LearningRate()
    gradient_clip_norm: NonNegative = setting(0.0, "Limit on the gradients' global norm; 0 is off.")
    gradient_clip_value: NonNegative = setting(0.0, "Limit on each gradient entry; 0 is off.")
    l2_weight_decay: NonNegative = setting(1e-4, "Weight of the L2 loss.")
    regularization_variable_regex: Regex | None = setting(
        r".*(kernel|weight):0$", "Variables under L2 and weight decay; null is all."
    )
    frozen_variable_prefix: Regex | None = setting("", "Variables not to train.")
    unfreeze: tuple[Unfreeze, ...] = setting((), "When frozen variables start to train.")
    checkpoint: Checkpoint = Checkpoint()
    ema_decay: Decay = setting(0.0, "Moving average of the weights; 0 is off.")
    log_every: Duration = setting(10, "How often losses go to metrics.jsonl and TensorBoard.")
    checkpoint_every: Duration = setting("5 minutes", "How often the whole state is saved.")
    keep_checkpoints: Count = setting(2, "How many of the newest are kept, besides the best.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        length = self.total_steps
        if length != "auto" and (length == 0 or durations.parse(length).unit == "%"):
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
    metric: str = setting("AP", "A metric of the validation data, or `SET/metric` of another set.")
    mode: Literal["max", "min"] = setting("max", "Whether higher or lower is better.")
    keep: Count = setting(1, "How many of the best models stay under `best/`.")
    smoothing: Count = setting(1, "Judge the mean of this many latest evaluations.")


class EarlyStopping(Section):
    patience: Natural = setting(0, "Stop after this many evaluations with no gain; 0 is off.")
    min_delta: NonNegative = setting(0.0, "The least change that counts as a gain.")
    target: float | None = setting(None, "Stop once the metric reaches this.")


class Eval(Section):
    batch_size: Count = setting(8, "Images per batch; rounded up so that the devices can share it.")
    every: Duration = setting(1000, "How often; 0 is only at the end.")
    eval_samples: Count | None = setting(None, "At most this many images of each set; null is all.")
    val_json_file: str = setting("", "A COCO file whose labels replace the validation data's own.")
    min_eval_interval: NonNegative = setting(180, "For `--mode eval`: seconds between evaluations.")
    eval_timeout: NonNegative | None = setting(
        None, "For `--mode eval`: seconds to wait for a checkpoint; null is for ever."
    )
    at_start: bool = setting(
        False, "Also evaluate before the first step, and keep that model if no later one is better."
    )
    train_samples: Natural = setting(0, "Also score this many training images, as `train_sample`.")
    loss: bool = setting(False, "Also compute the losses.")
    keep_best: tuple[Best, ...] = setting(
        (Best(),), "What makes a model best. `model/` follows the first; with none it is the last."
    )
    early_stopping: EarlyStopping = EarlyStopping()
    num_images_to_visualize: Natural = setting(
        0, "Inputs and predictions drawn in TensorBoard at each evaluation."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.early_stopping != EarlyStopping() and not self.keep_best:
            raise ValueError("early_stopping follows the first metric of keep_best, which is empty")
        return self


class Summary(Section):
    histograms_every: Duration = setting(0, "Histograms of weights and gradients; 0 is off.")
    profile_steps: tuple[Count, Count] | None = setting(None, "First and last step to profile.")
