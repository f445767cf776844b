"""A Ray cluster of several nodes on this machine, which stays on loopback."""

import tempfile
from contextlib import contextmanager

import pytest

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray replaces 127.0.0.1 with an outward address
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "OMP_NUM_THREADS": "1",
}


@contextmanager
def ray_cluster(*cpus: int):
    """A node for each number of CPUs. Processes started meanwhile find it by RAY_ADDRESS."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        for name, value in (ENVIRONMENT | {"RAY_TMPDIR": folder}).items():
            patch.setenv(name, value)
        from ray._private import ray_constants
        from ray._private.node import Node
        from ray.cluster_utils import Cluster

        # Ray may have been imported before its variable was set.
        patch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
        # Even with the dashboard and usage statistics off, this process would start, and would ask
        # the cloud providers' metadata addresses where it is.
        patch.setattr(Node, "start_api_server", lambda *args, **options: None)
        cluster = Cluster(shutdown_at_exit=False, enable_token_auth=False)
        try:
            for count in cpus:
                quiet = {"include_dashboard": False, "include_log_monitor": False}
                cluster.add_node(
                    num_cpus=count, node_ip_address="127.0.0.1", no_monitor=True, **quiet
                )
            patch.setenv("RAY_ADDRESS", cluster.address)
            yield cluster
        finally:
            cluster.shutdown()
