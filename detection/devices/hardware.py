"""What the machine decides: the distribution strategy, the precision, XLA and the loop's length."""

import contextlib
import functools
import math
import os
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from configs import limits
from configs.errors import InputError
from configs.schema import Params, StrategyConfig

_QUERY = "--query-gpu=name,compute_cap,memory.total,driver_version", "--format=csv,noheader"
_PROBE = "import tensorflow as tf; tf.config.list_physical_devices('GPU')"
_GPU_FAILURES = re.compile(
    r"Could not load dynamic library '[^']*'|failed call to cuInit.*|Ignoring visible gpu.*"
)
_DatasetFn = Callable[[tf.distribute.InputContext], tf.data.Dataset]
_CPU_BATCH, _MIN_STEPS_PER_EPOCH = 2, 50
# The learning rate grows with the batch's root. On held-out cards, that is within 0.02 AP of the
# best factor tried, at batches of 16 and 64.
_LARGEST_MEASURED_BATCH = 64
_MAX_WORKERS = 32
# Relative to two cores with AVX2, in float32 and in 16 bits. Those of accelerators are estimates.
_CPU_SPEEDS, _ACCELERATOR_SPEEDS = (1.0, 2.0), (30.0, 120.0)
_USUAL_GIGABYTES = 16  # of an accelerator that does not state its memory
_FULL_FLOAT32 = threading.RLock()


class Card(NamedTuple):
    name: str
    capability: str  # as in 8.6
    memory: str
    driver: str


class DriverError(RuntimeError):
    """The driver is installed, but does not answer."""


def nvidia_cards() -> list[Card]:
    if not (program := shutil.which("nvidia-smi")):
        return []
    try:
        result = subprocess.run([program, *_QUERY], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DriverError(str(error)) from error
    if result.returncode:
        raise DriverError(" ".join((result.stdout + result.stderr).split()))
    return [
        Card(*line.rsplit(", ", 3)) for line in result.stdout.splitlines() if line.count(", ") > 2
    ]


@functools.cache
def why_gpus_are_unused() -> str | None:
    """For a TensorFlow that sees no GPU: the cause and the remedy. None if the machine has none."""
    try:
        if not (found := nvidia_cards()):
            return None
    except DriverError as error:
        return f"NVIDIA's driver does not answer: {error} Restart the machine, or install it again."
    unused = f"TensorFlow cannot use the {found[0].name}"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"{unused}, because CUDA_VISIBLE_DEVICES is '{visible}'. Unset it."
    if not tf.test.is_built_with_cuda():
        remedy = "Use WSL 2." if sys.platform == "win32" else "Run `make install-gpu`."
        return f"{unused}, because this build of it has no CUDA. {remedy}"
    # We silence TensorFlow's log, and it gives these reasons only once and only when asked to.
    verbose = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "dso_loader=1"}
    result = subprocess.run(
        [sys.executable, "-c", _PROBE], capture_output=True, text=True, env=verbose
    )
    reasons = "; ".join(dict.fromkeys(_GPU_FAILURES.findall(result.stderr))) or "it gives no reason"
    remedy = f"Run `make install-gpu`, and see that the driver ({found[0].driver}) is 525 or later."
    return f"{unused}: {reasons}. {remedy}"


def lacking_kernels(name: str, capability: tuple[int, int], built_for: list[str]) -> str | None:
    """What to expect of a GPU that TensorFlow has no code for. `built_for` is as in `sm_80`."""
    numbers = [divmod(int(re.sub(r"\D", "", target)), 10) for target in built_for]
    major, minor = capability
    if not numbers or any((major, 0) <= built <= capability for built in numbers):
        return None
    fault = f"TensorFlow has no kernels for the {name} (compute capability {major}.{minor})"
    if capability < min(numbers):
        return f"{fault}, which is too old for it."
    return f"{fault}. The driver will compile them from PTX, which may take half an hour, or fail."


def resolve(params: Params, machines: int = 1) -> Params:
    """Fills in the strategy, the precision, XLA, the input workers and the loop's length."""
    config, strategy = params.strategy_config, params.strategy_type
    gpus = _gpus(config)
    if strategy == "auto":
        several = len(gpus) > 1 or (config.cpu_replicas or 1) > 1
        strategy = "mirrored" if several else "one_device"
        strategy = "multi_worker_mirrored" if machines > 1 else strategy
        strategy = "tpu" if params.use_tpu or config.tpu else strategy
    asked_devices = max(config.cpu_replicas or 1, config.num_gpus or 1)
    if strategy in ("off", "one_device") and asked_devices > 1:
        raise InputError(f"Several devices need --strategy_type mirrored, not {strategy}.")
    on_tpu = strategy == "tpu"
    precision, xla = params.architecture.asked_precision, params.enable_xla
    if precision == "auto":
        precision = "bfloat16" if on_tpu or is_fast("bfloat16", gpus) else "float32"
    synchronised = params.norm_activation.use_sync_bn and strategy.endswith("mirrored")
    if xla == "auto":  # it slows a CPU's convolutions, and a TPU's strategy compiles by itself
        xla = bool(gpus) and not on_tpu and not synchronised
    elif xla and synchronised:
        raise InputError("XLA cannot compile norm_activation.use_sync_bn. Turn one of the two off.")
    loop, workers = params.train.iterations_per_loop, params.input.workers
    if workers == "auto":  # a CPU's own step is slow enough for threads to feed
        workers = min(limits.available_cores() - 1, _MAX_WORKERS) if gpus or on_tpu else 0
    return params.replace({
        "strategy_type": strategy,
        "architecture.precision": precision,
        "enable_xla": xla,
        "input.workers": workers,
        "train.iterations_per_loop": (100 if gpus or on_tpu else 1) if loop == "auto" else loop,
    })  # fmt: skip


def is_fast(precision: str, gpus: list[tf.config.PhysicalDevice] | None = None) -> bool:
    """Whether the hardware has instructions for it. Emulated, it is ten times slower."""
    if gpus := tf.config.get_visible_devices("GPU") if gpus is None else gpus:
        details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
        needed = (8, 0) if precision == "bfloat16" else (0, 0)
        return all(gpu.get("compute_capability", (0, 0)) >= needed for gpu in details)
    if precision != "bfloat16":
        return precision == "float32"
    cpuinfo = Path("/proc/cpuinfo")
    flags = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
    with_onednn = os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0"
    isa_limited = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper().startswith(("SSE", "AVX2"))
    return with_onednn and not isa_limited and bool({"avx512_bf16", "amx_bf16"} & flags)


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """A recent GPU rounds float32 factors to TF32 by default, which suits training alone.

    The switch is the whole process's, so threads take turns. That also makes a model safe to share.
    """
    with _FULL_FLOAT32:
        was_rounding = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(was_rounding)


class Power(NamedTuple):
    """What the devices can do."""

    speed: float  # of training, relative to two cores with AVX2
    gigabytes: float = math.inf  # of one accelerator, halved if it trains in float32
    is_accelerator: bool = False


def power(params: Params, workers: int = 1) -> Power:
    """It is a rule and no measurement, so that one command on one machine always means the same."""
    params = resolve(params, workers)
    precision, kind = str(params.architecture.precision), _device_type(params)
    is_16_bit = precision != "float32" and (kind == "TPU" or is_fast(precision))
    if kind == "CPU":
        pairs = limits.available_cores() / 2
        # A batch of two images keeps only a few cores busy.
        return Power(min(pairs, math.sqrt(pairs)) * _CPU_SPEEDS[is_16_bit])
    stated = []
    with contextlib.suppress(DriverError):
        stated = [card.memory.removesuffix(" MiB") for card in nvidia_cards()]
    gigabytes = min(
        (int(size) / 1024 for size in stated if size.isdigit()), default=_USUAL_GIGABYTES
    )
    devices = workers * max(len(_gpus(params.strategy_config)), 1)
    return Power(devices * _ACCELERATOR_SPEEDS[is_16_bit], gigabytes / (2 - is_16_bit), True)


def gpu_problems(params: Params) -> list[str]:
    """Why the machine's GPUs will not train, or will do so badly. Asking for none is no problem."""
    config = params.strategy_config
    if config.cpu_replicas or config.num_gpus == 0 or config.tpu or params.strategy_type == "tpu":
        return []
    if not (gpus := tf.config.list_physical_devices("GPU")):
        return [*filter(None, [why_gpus_are_unused()])]
    built_for = tf.sysconfig.get_build_info().get("cuda_compute_capabilities", [])
    cards = {
        (details["device_name"], details["compute_capability"])
        for details in map(tf.config.experimental.get_device_details, gpus)
        if "compute_capability" in details
    }
    found = (lacking_kernels(name, capability, built_for) for name, capability in sorted(cards))
    return [problem for problem in found if problem]


def claim_devices(params: Params) -> list[tf.config.PhysicalDevice]:
    """Tells TensorFlow which devices to use, before it first computes. Returns the GPUs."""
    gpus = _gpus(config := params.strategy_config)
    # Once TensorFlow has started, its devices are fixed; `build_strategy` says if they suffice.
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices(gpus, "GPU")
        if config.cpu_replicas:
            parts = [tf.config.LogicalDeviceConfiguration()] * config.cpu_replicas
            cpu = tf.config.list_physical_devices("CPU")[0]
            tf.config.set_logical_device_configuration(cpu, parts)
    return gpus


def build_strategy(params: Params) -> tf.distribute.Strategy:
    """Builds the distribution strategy that resolved settings name."""
    kind, config = params.strategy_type, params.strategy_config
    if kind == "tpu":
        return _tpu_strategy(config.tpu or "local")
    gpus = claim_devices(params)
    if kind == "off":
        return tf.distribute.get_strategy()
    if kind == "multi_worker_mirrored":
        algorithm = _choice(config, kind, {None: "AUTO", "ring": "RING", "nccl": "NCCL"})
        implementation = tf.distribute.experimental.CommunicationImplementation[algorithm]
        options = tf.distribute.experimental.CommunicationOptions(implementation=implementation)
        return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)

    devices = [device.name for device in tf.config.list_logical_devices("GPU" if gpus else "CPU")]
    wanted = len(gpus) or config.cpu_replicas or len(devices)
    if len(devices) < wanted:
        raise InputError(
            f"TensorFlow has started with fewer than {wanted} devices. Use a new process."
        )
    if kind == "one_device":
        return tf.distribute.OneDeviceStrategy(devices[0])
    nccl, hierarchical = "NcclAllReduce", "HierarchicalCopyAllReduce"
    algorithm = _choice(config, kind, {None: nccl, "nccl": nccl, "hierarchical_copy": hierarchical})
    if gpus:
        reduction = getattr(tf.distribute, algorithm)(config.num_packs)
    elif config.all_reduce_alg:
        raise InputError(f"--all_reduce_alg {config.all_reduce_alg} needs GPUs. Leave it out.")
    else:  # on CPUs, the default works for only the first such strategy of a process
        reduction = tf.distribute.ReductionToOneDevice()
    return tf.distribute.MirroredStrategy(devices[:wanted], reduction)


def with_batches(params: Params, replicas: int, earlier: int | None = None) -> Params:
    """Batches that the devices can share. `earlier` is that of the run which is being resumed.

    An `auto` batch is 2 on a CPU, which is what the rates are given for. An accelerator gets up to
    8 images a device, as long as an epoch still has many steps.
    """
    size, changes = params.train.batch_size, dict[str, object]()
    if size == "auto":
        on_cpu = _device_type(params) == "CPU"
        most = min(8 * replicas, int(params.train.samples_per_epoch) // _MIN_STEPS_PER_EPOCH)
        size = _CPU_BATCH if on_cpu else max(_CPU_BATCH, most - most % replicas)
        size = earlier or size + -size % replicas
        factor = math.sqrt(min(size, _LARGEST_MEASURED_BATCH) / _CPU_BATCH)
        rate = params.train.learning_rate
        for name in ("init_learning_rate", "warmup_learning_rate", "min_learning_rate"):
            changes[f"train.learning_rate.{name}"] = factor * getattr(rate, name)
        levels = [factor * level for level in rate.learning_rate_levels]
        changes["train.learning_rate.learning_rate_levels"] = levels
    if size % replicas:
        fault = f"train.batch_size is {size}, which {replicas} devices cannot share evenly."
        raise InputError(f"{fault} Set it to {size + -size % replicas}.")
    evaluated = params.eval.batch_size + -params.eval.batch_size % replicas
    return params.replace(changes | {"train.batch_size": size, "eval.batch_size": evaluated})


def distributed(dataset: _DatasetFn, strategy: tf.distribute.Strategy) -> Iterable[Any]:
    """Batches for the strategy's devices. A single CPU takes them as they are.

    tf.distribute's iterators start an autotuner whatever the data set's options say. Closing one
    sometimes waits for the autotuner's sleep, of up to a minute.
    """
    is_alone = isinstance(strategy, tf.distribute.OneDeviceStrategy)
    if is_alone and "CPU" in strategy.extended.worker_devices[0]:
        return dataset(tf.distribute.InputContext())
    return strategy.distribute_datasets_from_function(dataset)


def describe(params: Params, strategy: tf.distribute.Strategy) -> str:
    xla = ", XLA" if params.enable_xla else ""
    devices = f"{strategy.num_replicas_in_sync} {_device_type(params)}"
    return f"{devices} ({params.strategy_type}), {params.architecture.precision}{xla}"


def _device_type(params: Params) -> str:
    if params.strategy_type == "tpu":
        return "TPU"
    return "GPU" if _gpus(params.strategy_config) else "CPU"


def _gpus(config: StrategyConfig) -> list[tf.config.PhysicalDevice]:
    gpus = [] if config.cpu_replicas else tf.config.get_visible_devices("GPU")
    if (wanted := config.num_gpus or 0) > len(gpus):
        advice = (not gpus and why_gpus_are_unused()) or "See `detection doctor`, or leave it out."
        raise InputError(f"--num_gpus is {wanted}, but TensorFlow sees {len(gpus)}. {advice}")
    return list(gpus[: config.num_gpus])


def _choice(config: StrategyConfig, kind: str, choices: dict[str | None, str]) -> str:
    if config.all_reduce_alg not in choices:
        names = " or ".join(name for name in choices if name)
        raise InputError(f"With {kind}, --all_reduce_alg is {names}, not {config.all_reduce_alg}.")
    return choices[config.all_reduce_alg]


def _tpu_strategy(name: str) -> tf.distribute.Strategy:
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=name)
        if name != "local":
            tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return tf.distribute.TPUStrategy(resolver)
    except Exception as error:  # the resolver lets its HTTP client's errors through
        fault = f"'{name}' cannot be reached ({type(error).__name__})"
        advice = "Check --tpu, or choose another --strategy_type, such as one_device."
        raise InputError(f"The settings ask for a TPU, but {fault}. {advice}") from error
