"""Sets up a desk before an engine that is loading."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from hotloop.config import RequestLimits
from hotloop.engine.client import EngineCoreClient
from hotloop.frontend.frontend import Frontend
from hotloop.server.model import ServedModel
from hotloop.server.state import ServerState
from hotloop.weights.cache.fingerprint import with_template


@contextmanager
def open_server_state(
    engine: EngineCoreClient, names: Sequence[str], limits: RequestLimits, template: Path | None
) -> Iterator[ServerState]:
    """Waits until the engine is ready."""
    ready = engine.wait_until_ready()
    with closing(Frontend.of_remote(ready, limits, template)) as frontend:
        source = frontend.renderer.template.source()
        model = ServedModel(
            names, frontend, with_template(ready.fingerprint, source) if template else ready.fingerprint
        )
        model.check_template()
        with closing(ServerState(engine, model)) as state:
            yield state
