"""The settings that move cached work off a device."""

from headrace.config.engine import EngineConfig
from headrace.errors import StartupError


def transfer_setting(config: EngineConfig) -> str | None:
    """The name of a setting that calls for connectors, if there is one."""
    return "kv_offloading_size" if config.kv_offloading_size else None


def check_transfer(config: EngineConfig) -> None:
    """Refuse what can be refused before the model is loaded."""
    if not (name := transfer_setting(config)):
        return
    if not config.enable_prefix_caching:
        raise StartupError(f"{name} needs enable_prefix_caching. Turn that on, or leave it out.")
    ranks = config.tensor_parallel_size * config.pipeline_parallel_size
    if ranks > 1 or config.distributed_executor_backend:
        raise StartupError(
            f"{name} does not work with tensor_parallel_size, pipeline_parallel_size or "
            "distributed_executor_backend. Leave one of them out."
        )
