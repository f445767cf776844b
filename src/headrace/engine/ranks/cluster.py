"""Starts workers on a Ray cluster.

Ray only places them: a task in each bundle of a placement group starts the same process as on one
machine, and connects it to the engine. No step passes through Ray.
"""

import hmac
import logging
import os
import secrets
import socket
import time
from contextlib import suppress
from functools import partial
from typing import Any

from headrace.config.engine import EngineConfig
from headrace.engine.child import describe_exit
from headrace.engine.ranks.crew import WORKER, Crew, Worker
from headrace.engine.ranks.outpost import TOKEN_BYTES, keep_worker, tune
from headrace.errors import StartupError
from headrace.platforms import OWN_NAMES, device_name
from headrace.platforms.devices import refuse_too_few

PLACING_SECONDS = 60
STARTING_SECONDS = 600  # a node may have an environment to install
POLL_SECONDS = 0.2
GREETING_SECONDS = 5


def start_on_cluster(config: EngineConfig) -> Crew:
    if config.device_ids:
        raise StartupError("device_ids cannot be used with ray, which chooses the devices.")
    if config.device not in OWN_NAMES:
        raise StartupError(f"device={config.device!r} cannot be used with ray. Choose cpu or gpu.")
    ray = _connect()
    resources = ray.cluster_resources()
    on_gpus = "GPU" in resources if config.device == "auto" else device_name(config) == "gpu"
    kind, each = ("GPU", 1) if on_gpus else ("CPU", int(os.environ.get("OMP_NUM_THREADS") or 1))
    refuse_too_few(config, int(resources.get(kind, 0)) // each, "the Ray cluster has")

    ranks = config.tensor_parallel_size * config.pipeline_parallel_size
    group = ray.util.placement_group([{kind: each}] * ranks, strategy="PACK")
    crew = Crew([], ray.util.get_node_ip_address(), exclusive=on_gpus)
    crew.endings.append(partial(ray.util.remove_placement_group, group))
    try:
        if not group.wait(PLACING_SECONDS):
            free = int(ray.available_resources().get(kind, 0))
            raise StartupError(
                f"Ray could not reserve {ranks * each} {kind}s within {PLACING_SECONDS} s, and "
                f"has {free} free. Stop other jobs, or add nodes."
            )
        needs = {"num_gpus": 1, "num_cpus": 0} if on_gpus else {"num_cpus": each}
        _place(ray, group, needs, crew)
    except BaseException:
        crew.close()
        raise
    return crew


def _connect() -> Any:
    try:
        import ray
    except ImportError:
        raise StartupError(
            "distributed_executor_backend='ray' needs Ray. "
            "In Headrace's folder, run: pip install '.[ray]'"
        ) from None
    if not ray.is_initialized():
        try:
            ray.init(os.environ.get("RAY_ADDRESS", "auto"), logging_level=logging.WARNING)
        except ConnectionError:
            raise StartupError(
                "No Ray cluster was found. Start one with `ray start --head`, or set RAY_ADDRESS."
            ) from None
    return ray


def _place(ray: Any, group: Any, needs: dict[str, int], crew: Crew) -> None:
    """Add a worker to `crew` for each bundle. Those of one node get neighbouring ranks."""
    keep = ray.remote(max_retries=0, max_calls=1, **needs)(keep_worker)
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
    bundles = sorted(nodes, key=nodes.get)
    tokens = [secrets.token_bytes(TOKEN_BYTES) for _ in bundles]
    within = partial(ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy, group)
    with socket.create_server((crew.address, 0)) as listener:
        tasks = [
            keep.options(scheduling_strategy=within(bundle)).remote(
                WORKER, listener.getsockname(), token
            )
            for bundle, token in zip(bundles, tokens, strict=True)
        ]
        connections = _accept(ray, listener, tokens, tasks)
    for rank, (bundle, task) in enumerate(zip(bundles, tasks, strict=True)):
        fate = partial(_fate, ray, rank, task)
        crew.workers.append(Worker(connections[rank], addresses[nodes[bundle]], None, fate))
        crew.endings.insert(0, crew.workers[-1].dismiss)


def _accept(
    ray: Any, listener: socket.socket, tokens: list[bytes], tasks: list[Any]
) -> dict[int, socket.socket]:
    """A connection for each rank, known by its token. Any other is dropped."""
    connections: dict[int, socket.socket] = {}
    listener.settimeout(POLL_SECONDS)
    deadline = time.monotonic() + STARTING_SECONDS
    while len(connections) < len(tokens):
        for task in ray.wait(tasks, timeout=0)[0]:
            raise StartupError(_fate(ray, tasks.index(task), task))
        if time.monotonic() > deadline:
            raise StartupError(f"Ray did not start every rank within {STARTING_SECONDS} s.")
        with suppress(OSError):  # nobody came, or somebody said nothing
            connection = listener.accept()[0]
            connection.settimeout(GREETING_SECONDS)
            with connection.makefile("rb") as stream:  # a worker says no more until it is asked
                greeting = stream.read(TOKEN_BYTES)
            for rank, token in enumerate(tokens):
                if hmac.compare_digest(greeting, token):
                    connections.setdefault(rank, tune(connection))
    return connections


def _fate(ray: Any, rank: int, task: Any) -> str:
    try:
        return describe_exit(f"The process of rank {rank}", ray.get(task, timeout=GREETING_SECONDS))
    except Exception as error:
        cause = str(error).strip().rpartition("\n")[2]
        return f"Rank {rank} was lost, perhaps with its node ({type(error).__name__}: {cause})"
