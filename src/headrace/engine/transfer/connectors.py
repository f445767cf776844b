"""From settings to the connectors of one engine."""

from collections.abc import Callable
from pathlib import Path

import psutil

from headrace.config.engine import EngineConfig
from headrace.config.transfer import read_secret, read_transfer, transfer_setting
from headrace.engine.transfer.host import HostTier
from headrace.engine.transfer.identity import identify
from headrace.engine.transfer.peers import Peers
from headrace.engine.transfer.service import Service
from headrace.engine.transfer.site import Site
from headrace.errors import StartupError
from headrace.models.sizing import describe_bytes
from headrace.protocol.transfer import Connector
from headrace.scheduling.scheduler import Scheduler

GIB = 1 << 30


def connect(
    config: EngineConfig,
    folder: Path,
    site: Site,
    scheduler: Scheduler,
    wake: Callable[[], None],
) -> Service | None:
    """Returns the one that answers peers, which the engine must attend to."""
    capacity = site.ready.capacity
    if capacity.whole_prompts or not capacity.resumes_at_pages:
        raise StartupError(
            f"{transfer_setting(config)} needs a model whose prefixes can be cached, and this "
            "one's cannot. Leave it out."
        )
    connectors: list[Connector] = []  # the nearest first
    if config.kv_offloading_size:
        size, free = int(config.kv_offloading_size * GIB), psutil.virtual_memory().available
        if size > free and config.distributed_executor_backend != "ray":
            raise StartupError(
                f"kv_offloading_size asks for {describe_bytes(size)} of host memory, and "
                f"{describe_bytes(free)} is free. Lower it."
            )
        connectors.append(HostTier(site.mover, capacity, size))
    service = None
    if settings := read_transfer(config):
        if site.mover.format.pools:
            raise StartupError("kv_transfer_config does not work with pooling. Leave it out.")
        if settings.encode_peers and not site.ready.takes_images:
            raise StartupError("kv_transfer_config has encode_peers for a model with no images.")
        credentials = settings, read_secret(), identify(config, folder, site), site
        if settings.consumes:
            connectors.append(Peers(*credentials))
        if settings.produces:
            connectors.append(service := Service(*credentials, wake))
    scheduler.connect(connectors)
    return service
