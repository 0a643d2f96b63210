"""`hotloop serve` starts the HTTP server, with one engine or with replicas."""

import os
import resource
import socket
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hotloop.cli.flags import add_engine_arguments, add_options, from_flags
from hotloop.cluster.options import ClusterOptions
from hotloop.config import EngineOptions, RequestLimits, ServerOptions, keys_from_environment
from hotloop.core.errors import InputError, brief, reason


def add_arguments(parser: ArgumentParser) -> None:
    add_options(parser, "server", ServerOptions)
    add_engine_arguments(parser)
    add_options(parser, "request limits", RequestLimits)
    add_options(parser, "replicas, with the ray extra", ClusterOptions)


def main(flags: Namespace) -> None:
    model, flags.api_key = flags.model, flags.api_key or keys_from_environment()
    options, server = from_flags(EngineOptions, flags), from_flags(ServerOptions, flags)
    limits, cluster = from_flags(RequestLimits, flags), from_flags(ClusterOptions, flags)
    # A wrong port, template or certificate shows before a model is loaded.
    with _listen(server.host, server.port) as listener:
        if server.chat_template and not server.chat_template.is_file():
            raise InputError(f"--chat-template needs a file, and {brief(str(server.chat_template), 300)} is none")
        if server.ssl_certfile:
            _check_certificate(server.ssl_certfile, server.ssl_keyfile)
        if not server.served_model_name or server.served_model_name[0] == "*":
            server = replace(server, served_model_name=[model, *server.served_model_name])
        _allow_many_connections()
        if cluster.replicas:
            from hotloop.cluster.launch import serve_replicas

            serve_replicas(model, options, server, limits, cluster, listener)
        else:
            from hotloop.server.run import serve_engine  # late, to keep --help quick

            serve_engine(model, options, server, limits, listener)


def _check_certificate(certificate: Path, key: Path | None) -> None:
    import ssl

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise InputError(f"--ssl-certfile and --ssl-keyfile need unencrypted PEM files: {reason(error)}") from error


def _allow_many_connections() -> None:
    """Raises the limit on open files, since the usual 1,024 would run out long before the queue is full."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in 10_240, hard:  # macOS refuses its own hard limit
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _listen(host: str, port: int) -> socket.socket:
    """Opens the listening socket. Clients that come while the model loads wait in its backlog."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, *_, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=4096)
    except (OSError, UnicodeError) as error:
        cause = os.strerror(error.errno) if type(error) is OSError and error.errno else reason(error)
        raise InputError(f"cannot listen on {brief(host)}, port {port}: {cause}; change --host or --port") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener
