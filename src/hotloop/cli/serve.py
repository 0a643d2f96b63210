"""`hotloop serve`."""

import asyncio
import gc
import os
import resource
import socket
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from hotloop.core.errors import InputError, brief, reason
from hotloop.core.report import warn
from hotloop.core.settings import EngineOptions, Limits, ServerOptions
from hotloop.engine.remote import RemoteEngine
from hotloop.engine.request import Intake


def serve(model: str, options: EngineOptions, server: ServerOptions, limits: Limits) -> None:
    with ExitStack() as resources:
        # Mistakes in these show before a model is loaded.
        listener = resources.enter_context(_listen(server.host, server.port))
        if server.chat_template and not server.chat_template.is_file():
            raise InputError(f"--chat-template needs a file, and {brief(str(server.chat_template), 300)} is none")
        engine = resources.enter_context(closing(RemoteEngine(model, options)))

        _allow_many_connections()

        # While the engine loads.
        from hotloop.engine.loader import open_folder
        from hotloop.server.http.desk import Desk
        from hotloop.server.http.guard import is_loopback
        from hotloop.server.http.lifecycle import WebServer
        from hotloop.server.model import ServedModel

        ready = engine.wait_until_ready()
        folder, names = open_folder(Path(os.fsdecode(ready.folder))), list(server.served_model_name)
        if not names or names[0] == "*":
            names.insert(0, model)
        intake = Intake.read(folder, ready.capacity)
        served = ServedModel(
            names, folder, intake, ready.fingerprint, limits, server.chat_template, ready.grammar_fault
        )
        resources.callback(served.close)
        served.check_template()
        desk = resources.enter_context(closing(Desk(engine, served)))
        if not server.api_key and not is_loopback(listener.getsockname()[0]):
            warn("anyone who can reach this machine can use the server; set --api-key")
        web = WebServer(desk, server, listener)
        gc.freeze()  # or each full collection would walk through FastAPI
        asyncio.run(web.run_until_stopped())


def _allow_many_connections() -> None:
    """The usual 1,024 open files would run out long before the queue is full."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in 10_240, hard:  # macOS refuses its own hard limit
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _listen(host: str, port: int) -> socket.socket:
    """Clients that come while the model loads wait in its backlog."""
    try:
        addresses = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, *_, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=4096)
    except (OSError, UnicodeError) as error:
        cause = os.strerror(error.errno) if type(error) is OSError and error.errno else reason(error)
        raise InputError(f"cannot listen on {brief(host)}, port {port}: {cause}; change --host or --port") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener
