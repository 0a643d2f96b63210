"""Keeps Ray to this machine. Every use of its private interface for that purpose is here."""

from pathlib import Path
from typing import Any

import ray.serve._private.replica
from ray._private.node import Node
from ray._private.parameter import RayParams

_OBJECT_STORE_BYTES = 1 << 29  # only bodies above 100 kB pass through it; by default Ray takes 30% of memory


class _QuietNode(Node):
    def start_api_server(self, **_: Any) -> None:
        """Even with the dashboard and usage reporting off, that process asks the clouds' metadata addresses."""


def start_node(folder: Path, cpus: int, gpus: int | None = None, head_address: str | None = None) -> Node:
    """A head, unless it is given the address of one. Without a count of `gpus`, Ray looks for them."""
    params = RayParams(
        gcs_address=head_address,
        node_ip_address="127.0.0.1",
        num_cpus=cpus,
        num_gpus=gpus,
        resources={"TPU": 0},  # to describe one, Ray would ask a metadata address
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
        dashboard_agent_listen_port=0,
        temp_dir=str(folder),
        # Ray's own names for these can exceed what a socket's path may hold.
        plasma_store_socket_name=str(folder / "store"),
        raylet_socket_name=str(folder / "raylet"),
    )
    # With a reaper, Ray's processes die with this one.
    return _QuietNode(params, head=head_address is None, shutdown_at_exit=False, spawn_reaper=True)


def keep_replica_port_on_loopback() -> None:
    """Once a replica is built, Serve opens a port on every interface, for a transport that hotloop does not use."""
    module: Any = ray.serve._private.replica
    add_port = module.add_port_to_grpc_server
    module.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")
