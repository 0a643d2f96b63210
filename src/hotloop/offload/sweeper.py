"""Removes expired blocks and unreadable files from the KV folder, for every model.

It takes no lock to erase a block, so it also reaches files that engines are using. They compute again what they miss.
"""

import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from hotloop.core.errors import reason
from hotloop.core.logging import warn
from hotloop.kv.expiry import has_expired
from hotloop.offload.disk_store import kv_files, remove_if_idle
from hotloop.offload.page_file import is_unencrypted, open_existing

SWEEP_SECONDS = 3600


def sweep(folder: Path) -> None:
    """Erases expired blocks from each KV file in a folder, and deletes the files that are of no use."""
    with suppress(OSError):  # an engine that needs the folder reports what is wrong with it
        for path in kv_files(folder):
            if path.is_file() and not path.is_symlink():
                with suppress(OSError), path.open("rb") as file:
                    clean = _wipe if is_unencrypted(file) else _expire
                    clean(path, file)


def _wipe(path: Path, file: BinaryIO) -> None:
    """Deletes an unencrypted file even if an old engine is using it, so that what it goes on to write is lost too."""
    try:
        # Another engine that is starting may have replaced it already.
        if os.path.samestat(path.lstat(), os.fstat(file.fileno())):
            with suppress(PermissionError):  # a read-only file can still be deleted
                os.truncate(path, 0)
            path.unlink()
    except FileNotFoundError:
        pass
    except OSError as error:
        warn(f"cannot delete {path} ({reason(error)}), which holds unencrypted KV; delete it yourself")


def _expire(path: Path, file: BinaryIO) -> None:
    status = os.fstat(file.fileno())
    is_old = has_expired(status.st_mtime)
    if not open_existing(file):
        if status.st_size or is_old:  # a new, empty file belongs to an engine that is about to lock it
            remove_if_idle(path)
        return
    with path.open("r+b", buffering=0) as writable:
        if pages := open_existing(writable):
            if (needed := pages.erase_expired()) is not None:
                pages.cut(needed)
                os.utime(writable.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))  # sweeping is not a use
            if needed == 0 or (is_old and not pages.listed()):
                remove_if_idle(path)


class Sweeper:
    """Sweeps a folder at intervals on a thread of its own, so that blocks expire even while the engine is idle."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._closed = folder, threading.Event()
        self._thread = threading.Thread(target=self._work, name="hotloop-kv-sweeper", daemon=True)
        self._thread.start()

    def _work(self) -> None:
        while not self._closed.wait(SWEEP_SECONDS):
            sweep(self._folder)

    def close(self) -> None:
        self._closed.set()
        if self._thread is not threading.current_thread():  # the garbage collector can close an engine from any thread
            self._thread.join()
