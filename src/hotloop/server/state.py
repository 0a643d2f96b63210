"""The parts that all requests to one engine share, and how they are set up."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from hotloop.config import EngineOptions, RequestLimits, ServerOptions
from hotloop.engine.client import EngineCoreClient
from hotloop.frontend.frontend import Frontend
from hotloop.server.admission import Admission
from hotloop.server.metrics import Metrics
from hotloop.server.model import ServedModel


class ServerState(NamedTuple):
    """One engine, with the model that it serves, its admission control and its metrics."""

    engine: EngineCoreClient
    model: ServedModel
    admission: Admission
    metrics: Metrics


@contextmanager
def open_server_state(
    engine: EngineCoreClient, options: EngineOptions, server: ServerOptions, limits: RequestLimits
) -> Iterator[ServerState]:
    """Waits until the engine has loaded its model, and then sets up the rest."""
    ready = engine.wait_until_ready()
    with closing(Frontend.of_remote(ready, options, limits)) as frontend:
        model = ServedModel(server.served_model_name, frontend, ready.fingerprint, limits.max_stored_mb)
        model.check_template()
        with closing(Admission(engine, model)) as admission:
            yield ServerState(engine, model, admission, Metrics(engine, model.name, server.shares_metrics))
