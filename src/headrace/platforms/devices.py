"""Which of a machine's devices an engine uses."""

from dataclasses import replace

import torch

from headrace.config.engine import EngineConfig
from headrace.errors import StartupError
from headrace.platforms import device_name
from headrace.platforms.cpu.cores import allowed_cores

CPU_RANKS = 8  # may share however few cores, so that a split can be tried anywhere


def count_devices(config: EngineConfig) -> int:
    """The accelerators that this engine could run on. No device is opened."""
    return 0 if device_name(config) == "cpu" else torch.accelerator.device_count()


def choose_devices(config: EngineConfig) -> list[int | None]:
    """The index of each rank's device, or None for the CPU. No device is opened."""
    ranks, chosen = config.tensor_parallel_size * config.pipeline_parallel_size, config.device_ids
    if device_name(config) == "cpu":
        if chosen:
            raise StartupError("device_ids names GPUs, and the device is cpu. Leave it out.")
        refuse_too_few(config, max(CPU_RANKS, allowed_cores()), "this machine's CPU can take")
        return [None] * ranks
    found = count_devices(config)
    if not chosen:
        refuse_too_few(config, found, "this machine has")
        return list(range(ranks))
    if max(chosen) >= found:
        raise StartupError(
            f"device_ids names device {max(chosen)}, and this machine has {found}, counted from 0."
        )
    if len(chosen) != ranks:
        raise StartupError(
            f"device_ids names {len(chosen)} devices, and tensor_parallel_size times "
            f"pipeline_parallel_size is {ranks}. Name one for each rank."
        )
    return list(chosen)


def take_device(config: EngineConfig) -> None:
    """Make the one device in `device_ids`, if there is one, that on which a platform will run."""
    if config.device_ids:
        alone = replace(config, tensor_parallel_size=1, pipeline_parallel_size=1)
        torch.accelerator.set_device_index(choose_devices(alone)[0])


def refuse_too_few(config: EngineConfig, found: int, whose: str) -> None:
    width, stages = config.tensor_parallel_size, config.pipeline_parallel_size
    if width * stages > found:
        remedy = f"Their product may be at most {found}." if found else "Set device to cpu."
        raise StartupError(
            f"tensor_parallel_size={width} and pipeline_parallel_size={stages} need "
            f"{width * stages} devices, and {whose} {found}. {remedy}"
        )
