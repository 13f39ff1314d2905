"""What the machine decides: the distribution strategy, the precision and XLA."""

import os
from pathlib import Path

import tensorflow as tf

from configs.errors import InputError
from configs.schema import Params


def resolve(params: Params) -> Params:
    gpus = len(tf.config.list_physical_devices("GPU"))
    precision, strategy = params.architecture.asked_precision, params.strategy_type
    if precision == "auto":
        precision = "bfloat16" if is_fast("bfloat16") else "float32"
    if strategy == "auto":
        strategy = "mirrored" if gpus > 1 else "one_device"
    xla = params.enable_xla
    if xla == "auto":  # it slows a CPU's convolutions, and cannot exchange statistics among GPUs
        xla = gpus > 0 and not (strategy == "mirrored" and params.norm_activation.use_sync_bn)
    return params.replace(
        {"architecture.precision": precision, "strategy_type": strategy, "enable_xla": xla}
    )


def is_fast(precision: str) -> bool:
    """Whether the hardware has instructions for it. Emulated, it is ten times slower."""
    if gpus := tf.config.list_physical_devices("GPU"):
        details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
        needed = (8, 0) if precision == "bfloat16" else (0, 0)
        return all(each.get("compute_capability", (0, 0)) >= needed for each in details)
    if precision != "bfloat16":
        return precision == "float32"
    with_onednn = os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0"
    held_back = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper().startswith(("SSE", "AVX2"))
    return with_onednn and not held_back and bool({"avx512_bf16", "amx_bf16"} & cpu_flags())


def cpu_flags() -> set[str]:
    cpuinfo = Path("/proc/cpuinfo")
    return set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()


def build_strategy(params: Params) -> tf.distribute.Strategy:
    """For resolved settings."""
    gpus = tf.config.list_logical_devices("GPU")
    devices = [device.name for device in gpus or tf.config.list_logical_devices("CPU")]
    if params.strategy_type == "off":
        return tf.distribute.get_strategy()
    if params.strategy_type == "one_device":
        return tf.distribute.OneDeviceStrategy(devices[0])
    for section in ("train", "eval"):
        if (size := getattr(params, section).batch_size) % len(devices):
            raise InputError(
                f"{section}.batch_size is {size}, which {len(devices)} devices cannot share "
                f"evenly. Set it to {size + -size % len(devices)}."
            )
    # On CPUs, the default reduction works for only the first such strategy of a process.
    reduction = None if gpus else tf.distribute.ReductionToOneDevice()
    return tf.distribute.MirroredStrategy(devices, reduction)


def describe(params: Params, strategy: tf.distribute.Strategy) -> str:
    kind = "GPU" if tf.config.list_logical_devices("GPU") else "CPU"
    return (
        f"{strategy.num_replicas_in_sync} {kind} ({params.strategy_type}), "
        f"{params.architecture.precision}{', XLA' if params.enable_xla else ''}"
    )
