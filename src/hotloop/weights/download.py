"""Downloads files into the Hugging Face cache, shows their progress, and removes what is left of unfinished ones.

The hub's client writes `blobs/ETAG.RANDOM.incomplete` while it holds `.locks/REPOSITORY/ETAG.lock`. It never resumes
such a file, and deletes it only if an exception passes through the thread that is writing it.
"""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from hotloop.core.files import try_lock
from hotloop.core.leftovers import on_sudden_exit
from hotloop.core.logging import progress


def repository_folder(repository: str) -> Path:
    """Returns a repository's cache folder by the documented layout, since the hub's client is slow to import."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE) / ("models--" + repository.replace("/", "--"))


def download(repository: str, names: Sequence[str], revision: str, description: str) -> Path:
    """Returns the snapshot. The first file decides the commit, since a mirror's listing can be of another one."""
    from huggingface_hub import hf_hub_download

    first, *others = names = list(dict.fromkeys(names))
    pool, cancelled, remove = ThreadPoolExecutor(8), threading.Event(), partial(_remove_own, repository)
    with on_sudden_exit(remove), ExitStack() as stack:
        stack.callback(remove)
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)  # Ctrl-C must not wait for whole files.
        stack.callback(cancelled.set)
        plans = pool.map(lambda name: hf_hub_download(repository, name, revision=revision, dry_run=True), names)
        total = sum(plan.file_size or 0 for plan in plans if plan.will_download)
        advance = stack.enter_context(progress(f"downloading {description}", total, in_bytes=True))
        fetch = partial(hf_hub_download, repository, tqdm_class=_counter(advance, cancelled))
        snapshot = Path(fetch(first, revision=revision)).parents[first.count("/")]
        list(pool.map(lambda name: fetch(name, revision=snapshot.name), others))
    return snapshot


def _counter(advance: Callable[[int], None], cancelled: threading.Event) -> Any:
    """Returns a class to stand in for the client's bars, which shows nothing and passes their counts on."""
    from huggingface_hub.utils.tqdm import tqdm

    class Counter(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            if cancelled.is_set():
                raise CancelledError
            advance(int(n or 0))

        def update_transfer(self, *arguments: Any, **options: Any) -> None:
            """Ignores the bytes that Xet receives. Without this method, they would count a second time."""

        set_transfer_postfix_str = update_transfer

    return Counter


def _remove_own(repository: str) -> None:
    """Deletes the unfinished files that this process has open. The others belong to other processes' downloads."""
    if not (unfinished := _blobs(repository, "*.incomplete")):
        return
    opened = []
    for descriptor in Path("/dev/fd").iterdir():
        with suppress(OSError):
            opened.append(os.fstat(int(descriptor.name)))
    for path in unfinished:
        with suppress(OSError):
            if any(map(partial(os.path.samestat, path.stat()), opened)):
                path.unlink()


def remove_abandoned(repository: str) -> None:
    """Deletes the unfinished files of processes that were killed, which are those whose lock nobody holds."""
    root = repository_folder(repository)
    for path in _blobs(repository, "*.????????.incomplete"):  # Older clients write `ETAG.incomplete`, and resume it.
        lock = root.parent / ".locks" / root.name / f"{path.name.rsplit('.', 2)[0]}.lock"
        with suppress(OSError), lock.open("ab", buffering=0) as file:
            if try_lock(file):
                path.unlink()


def _blobs(repository: str, pattern: str) -> list[Path]:
    with suppress(OSError):
        return list(repository_folder(repository).glob(f"blobs/{pattern}"))
    return []
