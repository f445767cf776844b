"""A replica's own devices and port. It runs in the engine's process, where torch can count them."""

from collections import Counter
from dataclasses import replace

from headrace.config.engine import EngineConfig
from headrace.config.transfer import read_transfer
from headrace.errors import StartupError
from headrace.platforms.devices import count_devices


def settings_of(replica: int, config: EngineConfig) -> EngineConfig:
    if (transfer := read_transfer(config)) and transfer.produces and transfer.kv_port:
        own_port = config.kv_transfer_config | {"kv_port": transfer.kv_port + replica}
        config = replace(config, kv_transfer_config=own_port)
    return _with_devices(replica, config)


def _with_devices(replica: int, config: EngineConfig) -> EngineConfig:
    """Ray chooses devices itself, and the CPU's platform divides its cores and memory."""
    replicas, chosen = config.data_parallel_size, config.device_ids
    if replicas == 1 or config.distributed_executor_backend == "ray":
        return config
    if not (found := count_devices(config)):
        return config
    ranks = config.tensor_parallel_size * config.pipeline_parallel_size
    need = f"data_parallel_size={replicas} needs {replicas * ranks} devices, {ranks} for each"
    if not chosen and replicas * ranks > found:
        remedy = f" It may be at most {found // ranks}." if found >= ranks else ""
        raise StartupError(f"{need}, and this machine has {found}.{remedy}")
    if chosen and len(chosen) != replicas * ranks:
        raise StartupError(f"{need}, and device_ids names {len(chosen)}.")
    chosen = chosen or tuple(range(replicas * ranks))
    if max(chosen) >= found:
        raise StartupError(
            f"device_ids names device {max(chosen)}, and this machine has {found}, counted from 0."
        )
    own = chosen[replica * ranks : (replica + 1) * ranks]
    share = min(count / chosen.count(device) for device, count in Counter(own).items())
    return replace(
        config, device_ids=own, gpu_memory_utilization=config.gpu_memory_utilization * share
    )
