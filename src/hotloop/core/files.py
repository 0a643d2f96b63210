"""Cache files: where they live, and how they are published so that no reader meets half of one."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("HOTLOOP_CACHE_DIR") or platformdirs.user_cache_dir("hotloop")).expanduser().absolute()


def is_private(status: os.stat_result) -> bool:
    """Whether only this user or root can have written a file. Cached kernels are code, so nothing else will do."""
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds the lock on building `path`, against other threads and processes. It ends with its process."""
    from filelock import FileLock

    path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with FileLock(path.with_suffix(".lock"), mode=0o600):
        yield


@contextmanager
def publishing(path: Path) -> Iterator[BinaryIO]:
    """Yields an owner-only file that becomes `path` if the block succeeds. The caller holds `locked(path)`."""
    # The name is fixed, so the next writer reclaims whatever a killed one left.
    partial = path.with_suffix(".partial")
    partial.unlink(missing_ok=True)
    try:
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            if not is_private(os.fstat(file.fileno())):
                raise OSError(errno.EPERM, "its file system cannot keep a file private")
            yield file
        partial.replace(path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise
