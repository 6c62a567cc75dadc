"""A Ray cluster of several nodes on this machine's loopback address, which reports to nobody."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # By default any other busy process starves the workers.
}
_STORE_BYTES = 200 * 2**20


@contextmanager
def local_cluster(nodes: int = 2, cpus: int = 1, gpus: int = 0) -> Iterator[Any]:
    """Connect to a new cluster, and give the `ray` module. Node i has the resource `node{i}`.

    Each node has its own scheduler, workers and object store, and these CPUs and GPUs, which Ray
    only counts. No public call of Ray's adds a node without leaving files in the home folder.
    """
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, _SETTINGS))
        import ray
        from ray._private import node, parameter, ray_constants

        stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # Even with the dashboard and usage statistics off, that process asks cloud metadata
        # services where it is. Tasks do not need it.
        stack.enter_context(mock.patch.object(node.Node, "start_api_server", lambda *_, **__: None))
        folder = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)
        )
        each = {"num_cpus": cpus, "num_gpus": gpus, "object_store_memory": _STORE_BYTES}
        stack.callback(ray.shutdown)
        ray.init(
            address="local",
            resources={"node0": 100},
            include_dashboard=False,
            logging_level="error",
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
            **each,
        )
        for number in range(1, nodes):
            settings = parameter.RayParams(
                gcs_address=ray.get_runtime_context().gcs_address,
                node_ip_address="127.0.0.1",
                resources={f"node{number}": 100},
                include_log_monitor=False,
                temp_dir=folder,
                node_manager_port=0,
                min_worker_port=0,
                max_worker_port=0,
                dashboard_agent_listen_port=0,
                **each,
            )
            added = node.Node(settings, head=False, shutdown_at_exit=False, spawn_reaper=False)
            stack.callback(added.kill_all_processes, False, allow_graceful=True, wait=True)
        yield ray
