"""Finds the cache folder, and locks, publishes, checks and deletes its files. No reader ever sees half of a file."""

import errno
import fcntl
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal

import platformdirs

from hotloop.core.errors import reason
from hotloop.core.leftovers import on_sudden_exit

LABEL_BYTES = 512
UNUSED_DAYS = 30
_DAY = 24 * 3600


def cache_folder() -> Path:
    """Returns `HOTLOOP_CACHE_DIR`, or else the user's cache folder for hotloop."""
    return Path(os.environ.get("HOTLOOP_CACHE_DIR") or platformdirs.user_cache_dir("hotloop")).expanduser().absolute()


def is_private(status: os.stat_result) -> bool:
    """Returns whether only this user or root can have written a file. This matters, as cached kernels are code."""
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022


@contextmanager
def open_private(path: Path) -> Iterator[BinaryIO]:
    """Opens a cache file for reading. Raises `OSError` if it is absent, or if another user may have written it."""
    with path.open("rb", buffering=0) as file:
        if not is_private(os.fstat(file.fileno())):
            raise PermissionError(errno.EPERM, "another user may have written it", str(path))
        yield file


def state_of(status: os.stat_result) -> bytes:
    """Returns a digest that changes when the file does, even if a tool puts its modification time back."""
    state = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return hashlib.sha256(repr(state).encode()).digest()[:16]


def file_state(path: Path) -> bytes:
    """Returns `state_of` the file at a path, or nothing if it cannot be reached."""
    with suppress(OSError):
        return state_of(path.stat())
    return b""


def cannot_store(what: str, folder: Path, error: OSError, consequence: str) -> str:
    """Returns the message for a cache that cannot be written."""
    remedy = "set HOTLOOP_CACHE_DIR to a writable folder with room"
    return f"cannot store {what} in {folder} ({reason(error)}), so {consequence}; {remedy}"


def make_private(folder: Path) -> None:
    """Creates a folder in the cache, and the cache folder itself, for this user alone."""
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)


def make_label(text: str) -> bytes:
    """Encodes the label in a file's header, which tells people what the file is. A long one keeps its end."""
    return text.encode(errors="replace")[-LABEL_BYTES:].ljust(LABEL_BYTES, b"\0")


def read_label(file: BinaryIO, signature: bytes, offset: int) -> str:
    """Returns the label at that offset, or an empty string unless the file starts with that signature."""
    header = file.read(offset + LABEL_BYTES)
    return header[offset:].rstrip(b"\0").decode(errors="replace") if header.startswith(signature) else ""


def try_lock(file: BinaryIO) -> bool:
    """Locks an open file against other threads and processes until it is closed, unless one of them has."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def locked(path: Path, timeout: Literal[0] | None = None) -> Iterator[None]:
    """Holds the lock on building `path`, against other threads and processes. It ends with its process.

    With a timeout of 0, this raises `TimeoutError` rather than wait.
    """
    make_private(path.parent)
    lock = path.with_suffix(".lock")
    while True:
        with os.fdopen(os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b", buffering=0) as file:
            if timeout is None:
                fcntl.flock(file, fcntl.LOCK_EX)
            elif not try_lock(file):
                raise TimeoutError(errno.ETIMEDOUT, "another process is building it", str(path))
            if _is_at(file, lock):  # Otherwise the process that last held it has deleted it, so it excludes nobody.
                try:
                    with on_sudden_exit(lock.unlink):
                        yield
                finally:
                    with suppress(OSError):
                        lock.unlink()
                return


def _is_at(file: BinaryIO, path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    return False


@contextmanager
def publishing(path: Path) -> Iterator[BinaryIO]:
    """Yields an owner-only file that becomes `path` if the block succeeds. The caller holds `locked(path)`."""
    # The name is fixed, so the next writer reclaims whatever a killed one left.
    partial = path.with_suffix(".partial")
    partial.unlink(missing_ok=True)
    try:
        with (
            on_sudden_exit(partial.unlink),
            os.fdopen(os.open(partial, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file,
        ):
            if not is_private(os.fstat(file.fileno())):
                raise OSError(errno.EPERM, "its file system cannot keep a file private")
            yield file
        partial.replace(path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise


def publish(path: Path, data: bytes, timeout: Literal[0] | None = None) -> None:
    """Writes a whole cache file atomically, under its lock. Raises `OSError` if it cannot."""
    with locked(path, timeout), publishing(path) as file:
        file.write(data)


def note_use(file: BinaryIO) -> bool:
    """Keeps a file's modification time within a day of its last use. Returns whether that took a change."""
    if time.time() - os.fstat(file.fileno()).st_mtime < _DAY:
        return False
    with suppress(OSError):
        os.utime(file.fileno())
        return True
    return False


def is_long_unused(status: os.stat_result) -> bool:
    """Returns whether a file's last use, as `note_use` records it, was over `UNUSED_DAYS` ago."""
    return time.time() - status.st_mtime > UNUSED_DAYS * _DAY


def sweep(folder: Path, names: str, is_useless: Callable[[Path], bool]) -> None:
    """Deletes the useless files whose names match that pattern, and the locks and partial files of dead builders."""
    with suppress(OSError):
        for path in [path for path in folder.iterdir() if re.fullmatch(names, path.name)]:
            with suppress(OSError):
                is_leftover = path.suffix in (".lock", ".partial")
                if is_leftover or is_useless(path):
                    with locked(path, timeout=0):  # which deletes the lock as it ends
                        # A builder may have replaced the file just before.
                        if path.suffix != ".lock" and (is_leftover or is_useless(path)):
                            path.unlink()
