"""Sets up a desk before an engine that is loading."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from hotloop.config import RequestLimits
from hotloop.engine.client import EngineCoreClient
from hotloop.engine.request import InputProcessor
from hotloop.loader.checkpoint import open_folder
from hotloop.server.model import ServedModel
from hotloop.server.state import ServerState


@contextmanager
def open_server_state(
    engine: EngineCoreClient, names: Sequence[str], limits: RequestLimits, template: Path | None
) -> Iterator[ServerState]:
    """Waits until the engine is ready."""
    ready = engine.wait_until_ready()
    folder = open_folder(Path(os.fsdecode(ready.folder)))
    input_processor = InputProcessor.read(folder, ready.capacity, ready.generation_config)
    with closing(
        ServedModel(names, folder, input_processor, ready.fingerprint, limits, template, ready.grammar_fault)
    ) as model:
        model.check_template()
        with closing(ServerState(engine, model)) as state:
            yield state
