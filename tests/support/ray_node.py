"""Adds a node of one CPU to the Ray at the given address, on loopback, until stdin closes.

`ray start --address` adds no node to a Ray that is kept on loopback, so this uses Ray's private classes.
"""

import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    params = RayParams(
        gcs_address=sys.argv[1],
        node_ip_address="127.0.0.1",
        num_cpus=1,
        num_gpus=0,
        resources={"TPU": 0},  # To describe a TPU, Ray would ask a cloud's metadata address.
        object_store_memory=100 << 20,
        include_log_monitor=False,
        dashboard_agent_listen_port=0,
    )
    node = Node(params, head=False)
    print("ready", flush=True)
    sys.stdin.read()
