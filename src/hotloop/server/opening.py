"""Sets up a desk before an engine that is loading."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from hotloop.config import Limits
from hotloop.engine.client import RemoteEngine
from hotloop.engine.request import Intake
from hotloop.loader.checkpoint import open_folder
from hotloop.server.model import ServedModel
from hotloop.server.state import Desk


@contextmanager
def open_desk(engine: RemoteEngine, names: Sequence[str], limits: Limits, template: Path | None) -> Iterator[Desk]:
    """Waits until the engine is ready."""
    ready = engine.wait_until_ready()
    folder = open_folder(Path(os.fsdecode(ready.folder)))
    intake = Intake.read(folder, ready.capacity, ready.generation_config)
    with closing(ServedModel(names, folder, intake, ready.fingerprint, limits, template, ready.grammar_fault)) as model:
        model.check_template()
        with closing(Desk(engine, model)) as desk:
            yield desk
