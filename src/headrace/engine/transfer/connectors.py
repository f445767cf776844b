"""From settings to the connectors of one engine."""

from headrace.config.engine import EngineConfig
from headrace.engine.transfer.host import HostTier
from headrace.errors import StartupError
from headrace.protocol.transfer import Connector
from headrace.runner.runner import Runner

GIB = 1 << 30


def connect(config: EngineConfig, runner: Runner) -> list[Connector]:
    """In the order in which they are asked."""
    capacity, blocks = runner.capacity, runner.blocks
    assert blocks and config.kv_offloading_size
    if capacity.whole_prompts or not capacity.resumes_at_pages:
        raise StartupError(
            "kv_offloading_size needs a model whose prefixes can be cached, and this one's "
            "cannot. Leave it out."
        )
    return [HostTier(blocks, capacity, int(config.kv_offloading_size * GIB))]
