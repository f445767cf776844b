"""The application's two deployments, what they reserve, and how they scale."""

import math
import os
from typing import Any

from ray import serve
from ray.serve.config import AutoscalingConfig, RequestRouterConfig

from headrace.config.checking import refuse_unknown
from headrace.config.engine import EngineConfig
from headrace.config.server import ServerConfig
from headrace.errors import StartupError
from headrace.serving.cluster.ingress import Ingress
from headrace.serving.cluster.model import Model

ROUTERS = {
    "prefix": "headrace.serving.cluster.router.AffinityRouter",
    "round-robin": "headrace.serving.cluster.router.RoundRobinRouter",
}
CPU_SLOTS, GPU_SLOTS = 64, 256  # for want of max_num_seqs: no device has been seen yet
STREAMS_PER_INGRESS = 128


def bind(engine: EngineConfig, server: ServerConfig, autoscaling: dict[str, Any]) -> Any:
    slots = engine.max_num_seqs or (CPU_SLOTS if engine.device == "cpu" else GPU_SLOTS)
    slots *= engine.data_parallel_size
    scale = _scale(autoscaling, target=max(1, slots // 2))
    # One runs and one waits for each slot. The rest wait outside, for whichever has room first.
    admitted = 2 * max(slots, math.ceil(scale.target_ongoing_requests))
    model = serve.deployment(
        Model,
        ray_actor_options=_resources(engine),
        max_ongoing_requests=admitted,
        autoscaling_config=scale,
        request_router_config=RequestRouterConfig(
            request_router_class=ROUTERS[engine.data_parallel_routing]
        ),
        graceful_shutdown_timeout_s=server.shutdown_timeout,
    )
    ingresses = math.ceil(scale.max_replicas * admitted / STREAMS_PER_INGRESS)
    ingress = serve.deployment(
        Ingress,
        ray_actor_options={"num_cpus": 0},  # so that it never takes the place of a model
        max_ongoing_requests=8 * STREAMS_PER_INGRESS,
        autoscaling_config=_scale({"max_replicas": ingresses}, STREAMS_PER_INGRESS),
        graceful_shutdown_timeout_s=server.shutdown_timeout,
    )
    return ingress.bind(model.bind(engine, server), server.api_key)


def _scale(given: dict[str, Any], target: int) -> Any:
    refuse_unknown(given, AutoscalingConfig.model_fields, "autoscaling_config key")
    usual = {"max_replicas": given.get("min_replicas") or 1, "target_ongoing_requests": target}
    try:
        return AutoscalingConfig(**usual | given)
    except ValueError as error:
        raise StartupError(f"autoscaling_config is not valid: {error}") from None


def _resources(engine: EngineConfig) -> dict[str, int]:
    if engine.distributed_executor_backend == "ray":
        return {"num_cpus": 0}  # each engine reserves its ranks' devices, on any nodes
    ranks = engine.tensor_parallel_size * engine.pipeline_parallel_size * engine.data_parallel_size
    if engine.device == "cpu":
        return {"num_cpus": ranks * int(os.environ.get("OMP_NUM_THREADS") or 1)}
    return {"num_cpus": 1, "num_gpus": ranks}
