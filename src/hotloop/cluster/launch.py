"""`hotloop serve --replicas`, from starting Ray to leaving it."""

import asyncio
import gc
import os
import secrets
import signal
import socket
import time
from contextlib import ExitStack, closing, redirect_stdout
from dataclasses import replace
from pathlib import Path

from hotloop.cluster.options import ClusterOptions
from hotloop.cluster.placement import Share, may_use_gpus, share_for
from hotloop.cluster.session import Supervisor, check_address, prepare_environment
from hotloop.cluster.wire import Setup
from hotloop.config import EngineOptions, RequestLimits, ServerOptions
from hotloop.core.errors import DeviceError, HotloopError
from hotloop.core.json_config import read_text
from hotloop.core.logging import notice, warn
from hotloop.device.cpu.host import Host

_RESOURCE_SECONDS = 3  # Ray's count of what is free lags behind


def serve_replicas(
    model: str,
    options: EngineOptions,
    server: ServerOptions,
    limits: RequestLimits,
    cluster: ClusterOptions,
    listener: socket.socket,
) -> None:
    address, name = cluster.ray_address, f"hotloop-{secrets.token_hex(4)}"
    prepare_environment(local=address is None)
    template = read_text(server.chat_template) if server.chat_template else None
    if options.speculative not in ("none", "ngram"):
        options = replace(options, speculative=_from_anywhere(options.speculative))
    supervisor = _start_keeper(options, cluster, name)

    def check_ray() -> None:
        if address is None and not supervisor.is_running:
            raise HotloopError("the local Ray has stopped")

    with closing(supervisor), ExitStack() as resources:
        # While Ray starts, and now that its settings are in place.
        import ray

        from hotloop.cluster import application
        from hotloop.cluster.router import Router
        from hotloop.server.lifecycle import WebServer

        joined, logs = supervisor.wait_for_node() if address is None else (address, "Ray's logs")
        # Ray prints pages of its logs whenever a process dies, anywhere in the cluster.
        resources.enter_context(redirect_stdout(resources.enter_context(Path(os.devnull).open("w"))))
        application.connect(joined)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Ray has put its own there. The keeper cleans up.
        resources.callback(ray.shutdown)
        share = _wait_for_share(options, cluster)
        setup = Setup(_from_anywhere(model), share.options, limits, list(server.served_model_name), template)
        resources.callback(lambda: application.remove(name) if address or supervisor.is_running else None)
        application.deploy(name, setup, share, cluster)
        application.wait_until_running(name, cluster.least, logs, check_ray)
        notice(f"replicas: {cluster.least}, each with {share}, as the Ray Serve application {name}; see {logs}")
        door = Router(name, setup, cluster.routing == "round-robin", check_ray)
        web = WebServer(door.make_app(), door, door.drain, door.metrics.answers, server, listener)
        gc.freeze()
        asyncio.run(web.run_until_stopped())


def _from_anywhere(model: str) -> str:
    """Replicas run in other folders. They look for anything that is not here on their own nodes, or on the hub."""
    try:
        return str(Path(model).absolute()) if model and Path(model).exists() else model
    except OSError:
        return model


def _start_keeper(options: EngineOptions, cluster: ClusterOptions, name: str) -> Supervisor:
    with_gpus = may_use_gpus(options)
    if cluster.ray_address is not None:
        check_address(cluster.ray_address)
        return Supervisor("joined", cluster.ray_address, name)
    return Supervisor("local", str(Host().default_threads()), "" if with_gpus else "0")


def _wait_for_share(options: EngineOptions, cluster: ClusterOptions) -> Share:
    from hotloop.cluster.application import free_resources

    deadline = time.monotonic() + _RESOURCE_SECONDS
    while True:
        try:
            share = share_for(options, cluster.least, cluster.most, nodes := free_resources())
            break
        except DeviceError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
    if share.room(nodes) < cluster.most:
        warn(f"{share.shortage(cluster.most, nodes)}; the others can start only if Ray gets more")
    return share
